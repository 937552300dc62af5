"""Proximal policy optimisation (Schulman et al., 2017): collect, advantages, loss, update."""

import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

from longrein_policy.heads import ChoiceHead
from longrein_policy.layers import Array
from longrein_policy.policy import Policy
from longrein_training.devices import Devices
from longrein_training.envs.interface import Rollout
from longrein_training.envs.monitor import Monitor
from longrein_training.learners.acting import Collector
from longrein_training.learners.adam import Trained
from longrein_training.learners.compiling import compiled
from longrein_training.learners.distributions import Categorical, Gaussian
from longrein_training.learners.export import actor_policy
from longrein_training.learners.moments import Moments, scaled_rewards
from longrein_training.learners.networks import Network, Weights, fresh_network
from longrein_training.learners.senses import Senses
from longrein_training.plan import Plan
from longrein_training.state import flatten, unflatten

Metrics = dict[str, Any]


class State(NamedTuple):
    actor: Trained
    critic: Trained
    actor_memory: Array  # [env, size]
    critic_memory: Array  # [env, size]
    observations: Moments
    returns: Moments
    discounted_return: Array  # [env] of the episodes under way.


class Samples(NamedTuple):
    """Each is [time, env, ...]; in a minibatch without memory, [sample, ...]."""

    actor_seen: Any
    critic_seen: Any
    starts: Any
    sample: Any
    log_prob: Any
    advantage: Any
    target: Any


class Learnt(NamedTuple):
    """What the compiled update changes."""

    actor: Trained
    critic: Trained
    critic_memory: Any  # [env, size]


def advantages(rollout: Rollout, value: Any, reached_value: Any, gamma: float, gae_lambda: float) -> jax.Array:
    """Generalised advantages. A time limit bootstraps from the observation that it cut off; a true end does not."""
    surprise = rollout.reward + gamma * jnp.where(rollout.terminated, 0, reached_value) - value

    def earlier(later: jax.Array, row: tuple[Any, Any]) -> tuple[jax.Array, jax.Array]:
        surprise, ended = row
        advantage = surprise + gamma * gae_lambda * jnp.where(ended, 0, later)
        return advantage, advantage

    return jax.lax.scan(earlier, jnp.zeros_like(surprise[0]), (surprise, rollout.ended), reverse=True)[1]


class PPO:
    def __init__(self, plan: Plan, envs: Monitor, rng: np.random.Generator) -> None:
        self.plan, self.envs, self.senses = plan, envs, Senses(plan)
        self.settings, shape, head = plan.settings.ppo, plan.settings.network, plan.head
        self.distribution = Categorical(head) if isinstance(head, ChoiceHead) else Gaussian(head.width)
        self.critic = fresh_network(rng, shape, len(self.senses.critic_columns), 1, critic=True, orthogonal=True)
        fresh = fresh_network(rng, shape, len(self.senses.actor_columns), head.width, critic=False, orthogonal=True)
        self.actor = Network(plan.start.layers) if plan.start else fresh
        self.recurrent = bool(self.actor.memory_size or self.critic.memory_size)
        self.collector = Collector(envs, self.senses, self.actor, head, operator.add)
        self.devices = Devices(plan.settings.resources.devices, envs.count)
        self.state = State(
            Trained.start(self.actor.first_weights | self.distribution.first_weights(self.settings.initial_std)),
            Trained.start(self.critic.first_weights),
            np.zeros((envs.count, self.actor.memory_size), np.float32),
            np.zeros((envs.count, self.critic.memory_size), np.float32),
            self.senses.first_moments,
            Moments.empty(1),
            np.zeros(envs.count),
        )
        self._compiled_update = compiled(self.update, self.settings.minibatch, self.critic.first_weights)

    def iterate(self, rng: np.random.Generator, lr: float) -> Metrics:
        before = self.state
        noises = self.distribution.noise(rng, before.actor.weights, (self.settings.rollout, self.envs.count))
        rollout, actor_memory = self.collector.collect(
            before.actor.weights, before.observations, before.actor_memory, noises
        )
        observations = self.senses.learn(before.observations, rollout.features)
        reward, returns, discounted_return = self.scale_rewards(rollout)
        learnt = Learnt(before.actor, before.critic, before.critic_memory)
        given = before.actor_memory, rollout._replace(reward=reward), self.senses.scale(observations)
        (actor, critic, critic_memory), metrics = jax.device_get(
            self._compiled_update(learnt, *given, self.minibatches(rng), np.float32(lr))
        )
        self.state = State(actor, critic, actor_memory, critic_memory, observations, returns, discounted_return)
        return metrics

    def scale_rewards(self, rollout: Rollout) -> tuple[Array, Moments, Array]:
        returns, running = self.state.returns, self.state.discounted_return
        if not self.settings.normalize_rewards:
            return rollout.reward.astype(np.float32), returns, running
        history = []
        for reward, start in zip(rollout.reward, rollout.starts, strict=True):
            running = reward + self.plan.settings.gamma * running * ~start
            history.append(running)
        returns = returns.including(np.array(history)[..., None])
        return scaled_rewards(rollout.reward, returns), returns, running

    def minibatches(self, rng: np.random.Generator) -> Array:
        """[gradient step, size] of samples, or with memory of environments. A remainder sits out that epoch."""
        samples = self.settings.rollout * self.envs.count
        units = self.envs.count if self.recurrent else samples
        count = min(max(samples // self.settings.minibatch, 1), units)
        epochs = [rng.permutation(units)[: units - units % count] for _ in range(self.settings.epochs)]
        return np.array(epochs, np.int32).reshape(-1, units // count)

    def update(
        self, before: Learnt, actor_memory: Any, rollout: Rollout, scale: Any, order: Any, lr: Any
    ) -> tuple[Learnt, Metrics]:
        actor, critic, critic_memory = before
        rollout = self.devices.split(rollout, axis=1)
        features, reached = (self.senses.normalized(x, scale) for x in (rollout.features, rollout.reached))
        seen, reached = (x[..., self.senses.critic_columns] for x in (features, reached))
        value, memories = self.critic(critic.weights, seen, critic_memory, rollout.starts)
        reached_value, _ = self.critic(critic.weights, reached[None], memories, jnp.zeros_like(rollout.starts)[None])
        value, reached_value = value[..., 0], reached_value[0, ..., 0]
        advantage = advantages(rollout, value, reached_value, self.plan.settings.gamma, self.settings.gae_lambda)
        log_prob = self.distribution.log_prob(actor.weights, rollout.output, rollout.sample)
        actor_seen = features[..., self.senses.actor_columns]
        samples = Samples(actor_seen, seen, rollout.starts, rollout.sample, log_prob, advantage, value + advantage)
        samples = self.devices.whole(samples)  # Minibatches then are the same on any number of devices.
        (flat_actor, unflatten_actor), (flat_critic, unflatten_critic) = actor.flattened(), critic.flattened()

        def step(trained: tuple[Trained, Trained], chosen: jax.Array) -> tuple[tuple[Trained, Trained], Metrics]:
            if self.recurrent:
                batch = self.devices.split(jax.tree.map(lambda x: x[:, chosen], samples), axis=1)
            else:
                batch = self.devices.split(jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[chosen], samples))
            weights = unflatten_actor(trained[0]).weights, unflatten_critic(trained[1]).weights
            memory = (actor_memory[chosen], critic_memory[chosen]) if self.recurrent else (None, None)
            gradients, metrics = jax.grad(self.loss, has_aux=True)(weights, memory, batch)
            limit = optax.clip_by_global_norm(self.settings.max_grad_norm)
            actor, critic = (
                part.descend(limit.update(ravel_pytree(gradient)[0], ())[0], lr, epsilon=1e-5)
                for part, gradient in zip(trained, gradients, strict=True)
            )
            return self.devices.whole((actor, critic)), metrics

        (actor, critic), metrics = jax.lax.scan(step, (flat_actor, flat_critic), order)
        metrics = jax.tree.map(jnp.mean, metrics)
        metrics["explained_variance"] = 1 - advantage.var() / (samples.target.var() + 1e-8)
        return Learnt(unflatten_actor(actor), unflatten_critic(critic), memories[-1]), metrics

    def loss(self, weights: tuple[Weights, Weights], memory: tuple[Any, Any], batch: Samples) -> tuple[Any, Metrics]:
        """`weights` and `memory` are the actor's, then the critic's. The two share nothing."""
        output, _ = self.actor(weights[0], batch.actor_seen, memory[0], batch.starts)
        # The limit keeps a stray sample from overflowing.
        log_ratio = jnp.minimum(self.distribution.log_prob(weights[0], output, batch.sample) - batch.log_prob, 20)
        ratio, clip = jnp.exp(log_ratio), self.settings.clip
        advantage = (batch.advantage - batch.advantage.mean()) / (batch.advantage.std() + 1e-8)
        actor_loss = -jnp.minimum(ratio * advantage, ratio.clip(1 - clip, 1 + clip) * advantage).mean()
        entropy = self.distribution.entropy(weights[0], output)

        value, _ = self.critic(weights[1], batch.critic_seen, memory[1], batch.starts)
        critic_loss = 0.5 * jnp.square(value[..., 0] - batch.target).mean()

        kl = (ratio - 1 - log_ratio).mean()
        metrics = {"actor_loss": actor_loss, "critic_loss": critic_loss, "entropy": entropy, "kl": kl}
        return actor_loss - self.settings.entropy * entropy + critic_loss, metrics

    def policy(self) -> Policy:
        return actor_policy(self.plan, self.actor, self.state.actor.weights, self.senses, self.state.observations)

    def save(self) -> dict[str, Array]:
        return flatten(self.state)

    def restore(self, saved: Mapping[str, Array]) -> None:
        self.state = unflatten(self.state, saved)
