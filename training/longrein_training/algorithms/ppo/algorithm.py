"""PPO: collect a rollout, estimate advantages, then take epochs of gradient steps on the clipped loss."""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from longrein_training.algorithms.ppo.losses import gae, importance_weight, policy_loss, standardize, value_loss
from longrein_training.algorithms.ppo.settings import PPOSettings
from longrein_training.algorithms.protocol import Algorithm
from longrein_training.nn.distributions import distribution_for
from longrein_training.nn.models import Actor, Memory, new_actor, new_value_function
from longrein_training.nn.modules import Params
from longrein_training.nn.optimizer import Adam, TrainState
from longrein_training.obs.view import Observations
from longrein_training.rollout.collector import Collector, Rollout
from longrein_training.rollout.minibatches import Batch, Metrics, Minibatches
from longrein_training.rollout.reward_scaler import RewardScaler
from longrein_training.trial_spec import TrialSpec

# An actor from `init_from` needs a low rate. At that rate a new critic would stay wrong, and mislead the actor.
_FINE_TUNING_CRITIC_LR = 1e-3


class State(NamedTuple):
    actor: TrainState
    critic: TrainState
    critic_hidden_state: Array  # [env, size]
    advantage_variance: Array  # A moving average over the rollouts.


class Samples(NamedTuple):
    """What the losses take. Each array is [time, env, ...], or a minibatch of that."""

    obs: Observations
    actor_memory: Memory
    critic_memory: Memory
    raw_action: Array
    log_prob: Array  # Under the actor at the start of the update.
    importance: Array  # How much likelier that makes the action than the actor that took it.
    advantage: Array
    returns: Array
    weight: Array


class PPO(Algorithm[State, Batch]):
    checkpointed = ("reward_scaler",)
    new_critic = staticmethod(new_value_function)

    def __init__(self, trial: TrialSpec, rng: np.random.Generator) -> None:
        self.settings = trial.settings.section(PPOSettings)
        self.gamma = trial.settings.gamma
        self.least_critic_lr = _FINE_TUNING_CRITIC_LR if trial.init_policy else 0.0
        self.critic, critic_params = self.new_critic(trial, rng)
        self.actor, actor_params = self.new_actor(trial, rng)
        self.distribution = self.actor.distribution
        self.initial_state = State(
            actor=TrainState.create(actor_params, self.actor.ties),
            critic=TrainState.create(critic_params, self.critic.ties),
            critic_hidden_state=self.critic.initial_hidden_state(trial.settings.num_envs),
            advantage_variance=jnp.zeros(()),
        )
        self.reward_scaler = RewardScaler(trial.settings.num_envs, self.gamma)
        self.minibatches = Minibatches(trial, self.settings.minibatch, self.settings.epochs)

    def new_actor(self, trial: TrialSpec, rng: np.random.Generator) -> tuple[Actor[Any], Params]:
        actor, params = new_actor(trial, rng, distribution_for(trial.head))
        return actor, params | actor.distribution.init_params(self.settings.initial_std)

    def collect(self, state: State, envs: Collector, rng: np.random.Generator) -> list[Batch]:
        draws = envs.generator(rng)
        noise = self.distribution.noise(draws, state.actor.params, envs.shape)
        rollout = envs.collect(state.actor.params, noise)
        if self.settings.normalize_rewards:
            rollout = self.reward_scaler.scale(rollout)
        return [self.minibatches.shuffle(rollout, draws)]

    def update(self, state: State, batch: Batch, lr: Array) -> tuple[State, Metrics]:
        rollout = batch.rollout
        critic_memory = Memory(state.critic_hidden_state, rollout.episode_start)
        value, next_value, critic_hidden_state = self.critic.values(
            state.critic.params, rollout.obs, rollout.next_obs, critic_memory
        )
        advantage = gae(rollout, value, next_value, self.gamma, self.settings.gae_lambda)
        log_prob, importance = self.starting_point(state.actor.params, rollout)
        samples = Samples(
            obs=rollout.obs,
            actor_memory=rollout.actor_memory,
            critic_memory=critic_memory,
            raw_action=rollout.raw_action,
            log_prob=log_prob,
            importance=importance,
            advantage=advantage,
            returns=value + advantage,
            weight=rollout.weight,
        )

        advantage_variance = 0.9 * state.advantage_variance + 0.1 * advantage.var()
        actor_loss = partial(self.actor_loss, advantage_variance=advantage_variance)
        adam = Adam(lr, self.settings.max_grad_norm, epsilon=1e-5)
        minimize = self.minibatches.minimize
        actor, actor_metrics = minimize(actor_loss, state.actor, samples, batch.order, adam)
        critic_adam = adam.at_least(self.least_critic_lr)
        critic, critic_metrics = minimize(self.critic_loss, state.critic, samples, batch.order, critic_adam)

        explained_variance = 1 - advantage.var() / (samples.returns.var() + 1e-8)
        metrics = actor_metrics | critic_metrics | {"explained_variance": explained_variance}
        return State(actor, critic, critic_hidden_state, advantage_variance), metrics

    def starting_point(self, params: Params, rollout: Rollout) -> tuple[Array, Array]:
        """Give the log probabilities to clip against, and each action's importance weight.

        A rollout from an earlier actor is clipped against the current one (decoupled PPO, Hilton et al., 2021).
        """
        when_taken = self.distribution.log_prob(
            rollout.earlier_params or params, rollout.dist_params, rollout.raw_action
        )
        if rollout.earlier_params is None:
            return when_taken, jnp.ones_like(when_taken)
        dist_params = self.actor.follow(params, rollout.obs, rollout.actor_memory)
        log_prob = self.distribution.log_prob(params, dist_params, rollout.raw_action)
        return log_prob, importance_weight(log_prob - when_taken)

    def actor_loss(self, params: Params, samples: Samples, advantage_variance: Array) -> tuple[Array, Metrics]:
        dist_params = self.actor(params, samples.obs, samples.actor_memory)
        log_prob = self.distribution.log_prob(params, dist_params, samples.raw_action)
        advantage = samples.weight * samples.importance * standardize(samples.advantage, advantage_variance)
        loss, kl = policy_loss(log_prob - samples.log_prob, advantage, self.settings.clip)
        entropy = self.distribution.entropy(params, dist_params)
        metrics = {"actor_loss": loss, "entropy": entropy, "kl": kl}
        return loss - self.settings.entropy * entropy, metrics

    def critic_loss(self, params: Params, samples: Samples) -> tuple[Array, Metrics]:
        value = self.critic(params, samples.obs, samples.critic_memory)[..., 0]
        loss = value_loss(value, samples.returns, samples.weight)
        return loss, {"critic_loss": loss}
