"""PPO with Brax's objective, for which Playground's settings are tuned. `ppo.objective=brax` chooses it.

Actions are the tanh of a Gaussian. A minibatch holds unrolls, which are runs of consecutive steps, and each gradient
step estimates their advantages anew. Actor and critic have one loss, and one limit on its gradient.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from longrein_training.algorithms.ppo.algorithm import PPO, State
from longrein_training.algorithms.ppo.losses import gae, policy_loss, standardize, value_loss
from longrein_training.nn.distributions import TanhGaussian
from longrein_training.nn.initial import lecun_uniform
from longrein_training.nn.models import Actor, Memory, new_tanh_actor, new_value_function
from longrein_training.nn.modules import Params
from longrein_training.nn.optimizer import Adam, TrainState
from longrein_training.obs.view import Observations
from longrein_training.rollout.collector import Rollout
from longrein_training.rollout.minibatches import Batch, Metrics, Minibatches
from longrein_training.trial_spec import TrialSpec

_VALUE_WEIGHT = 0.5


class Unrolls(NamedTuple):
    """What the loss takes. Each array is [time, env, ...], or [step, unroll, ...] in a minibatch."""

    obs: Observations
    next_rows: Array
    actor_memory: Memory | None
    critic_memory: Memory | None
    raw_action: Array
    noise: Array  # That the action was drawn with. It serves again, to estimate the entropy.
    log_prob: Array
    importance: Array
    reward: Array
    terminated: Array
    done: Array
    weight: Array


class Networks(NamedTuple):
    """The actor and the critic, which take each gradient step together."""

    actor: TrainState
    critic: TrainState
    least_critic_lr: float = 0.0

    @property
    def params(self) -> Params:
        return {"actor": self.actor.params, "critic": self.critic.params}

    def apply_gradients(self, grads: Params, adam: Adam) -> "Networks":
        grads, _ = optax.clip_by_global_norm(adam.max_grad_norm).update(grads, optax.EmptyState())
        adam = adam._replace(max_grad_norm=None)
        actor = self.actor.apply_gradients(grads["actor"], adam)
        critic = self.critic.apply_gradients(grads["critic"], adam.at_least(self.least_critic_lr))
        return self._replace(actor=actor, critic=critic)


class BraxPPO(PPO):
    new_critic = staticmethod(partial(new_value_function, init=lecun_uniform))

    def __init__(self, trial: TrialSpec, rng: np.random.Generator) -> None:
        super().__init__(trial, rng)
        self.minibatches = Minibatches(trial, self.settings.minibatch, self.settings.epochs, self.settings.unroll)

    def new_actor(self, trial: TrialSpec, rng: np.random.Generator) -> tuple[Actor[TanhGaussian], Params]:
        return new_tanh_actor(trial, rng, self.settings.initial_std)

    def update(self, state: State, batch: Batch, lr: Array) -> tuple[State, Metrics]:
        rollout = batch.rollout
        unrolls, adam = self.unrolls(state, rollout), Adam(lr, self.settings.max_grad_norm)
        *_, critic_hidden_state = self.critic.values(
            state.critic.params, rollout.obs, rollout.next_obs, Memory(state.critic_hidden_state, rollout.episode_start)
        )
        networks = Networks(state.actor, state.critic, self.least_critic_lr)
        (actor, critic, _), metrics = self.minibatches.minimize(self.loss, networks, unrolls, batch.order, adam)
        return state._replace(actor=actor, critic=critic, critic_hidden_state=critic_hidden_state), metrics

    def unrolls(self, state: State, rollout: Rollout) -> Unrolls:
        log_prob, importance = self.starting_point(state.actor.params, rollout)
        return Unrolls(
            obs=rollout.obs,
            next_rows=rollout.next_rows,
            actor_memory=rollout.actor_memory,
            critic_memory=Memory(state.critic_hidden_state, rollout.episode_start),
            raw_action=rollout.raw_action,
            noise=TanhGaussian.noise_of(rollout.dist_params, rollout.raw_action),
            log_prob=log_prob,
            importance=importance,
            reward=rollout.reward * self.settings.reward_scale,
            terminated=rollout.terminated,
            done=rollout.done,
            weight=rollout.weight,
        )

    def loss(self, params: Params, unrolls: Unrolls) -> tuple[Array, Metrics]:
        values = self.values(params["critic"], unrolls)
        returns, advantage = self.targets(unrolls, jax.lax.stop_gradient(values))
        critic_loss = value_loss(values[:-1], returns, unrolls.weight)

        dist_params = self.actor(params["actor"], unrolls.obs, unrolls.actor_memory)
        log_prob = self.distribution.log_prob(params["actor"], dist_params, unrolls.raw_action)
        advantage = unrolls.weight * unrolls.importance * standardize(advantage, 0)
        actor_loss, kl = policy_loss(log_prob - unrolls.log_prob, advantage, self.settings.clip)
        entropy = TanhGaussian.sampled_entropy(dist_params, unrolls.noise)

        explained_variance = 1 - (returns - values[:-1]).var() / (returns.var() + 1e-8)
        metrics = {"actor_loss": actor_loss, "critic_loss": critic_loss, "entropy": entropy, "kl": kl}
        loss = actor_loss + _VALUE_WEIGHT * critic_loss - self.settings.entropy * entropy
        return loss, metrics | {"explained_variance": explained_variance}

    def values(self, params: Params, unrolls: Unrolls) -> Array:
        """Give the values [step + 1, unroll] of the observations, and then of the one after each unroll."""
        obs = unrolls.obs._replace(rows=jnp.concatenate([unrolls.obs.rows, unrolls.next_rows[-1:]]))
        if memory := unrolls.critic_memory:
            memory = memory._replace(episode_start=jnp.pad(memory.episode_start, ((0, 1), (0, 0))))
        return self.critic(params, obs, memory)[..., 0]

    def targets(self, unrolls: Unrolls, values: Array) -> tuple[Array, Array]:
        """Give the critic's targets, and the advantages, which look one step ahead to those targets.

        The step that a time limit cuts off counts for nothing, so the one before it bootstraps.
        """
        is_cut_off = unrolls.done & ~unrolls.terminated
        steps = unrolls._replace(weight=unrolls.weight * ~is_cut_off)
        estimate = partial(gae, steps, values[:-1], gamma=self.gamma)
        returns = values[:-1] + estimate(values[1:], gae_lambda=self.settings.gae_lambda)
        return returns, estimate(jnp.concatenate([returns[1:], values[-1:]]), gae_lambda=0)
