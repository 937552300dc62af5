"""Soft actor-critic (Haarnoja et al., 2018), with twin critics and a temperature that tunes itself.

All the gradient steps that a rollout earns run in one compiled call.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from longrein_policy.layers import Array, Dense
from longrein_policy.policy import Policy
from longrein_training.envs.monitor import Monitor
from longrein_training.learners.acting import Collector
from longrein_training.learners.adam import Trained
from longrein_training.learners.compiling import compiled
from longrein_training.learners.export import actor_policy
from longrein_training.learners.moments import Moments
from longrein_training.learners.networks import Network, Weights, fresh_network
from longrein_training.learners.replay import MOST_UPDATES_A_CALL, Replay, Transitions
from longrein_training.learners.senses import Senses
from longrein_training.plan import Plan
from longrein_training.state import Branch, flatten, unflatten

Metrics = dict[str, Any]
_LOG_STD_LIMITS = (-10.0, 2.0)
_METRICS = ("actor_loss", "critic_loss", "entropy", "temperature")


class Networks(NamedTuple):
    actor: Trained
    critics: Trained  # Weights by "a" and "b", then by name.
    targets: Weights
    temperature: Trained


class State(NamedTuple):
    networks: Networks
    observations: Moments
    owed_updates: Array  # The fraction of a gradient step that is left over.


def sampled(output: Any, noise: Any) -> Any:
    """Before the tanh. The actor's output is the mean, then the log deviation."""
    width = noise.shape[-1]
    return output[..., :width] + math.e ** output[..., width:].clip(*_LOG_STD_LIMITS) * noise


class SAC:
    def __init__(self, plan: Plan, envs: Monitor, rng: np.random.Generator) -> None:
        self.plan, self.envs, self.senses = plan, envs, Senses(plan)
        self.settings, shape, width = plan.settings.sac, plan.settings.network, plan.head.width
        inputs = len(self.senses.critic_columns) + width
        self.critic, twin = (fresh_network(rng, shape, inputs, 1, critic=True, orthogonal=False) for _ in range(2))
        fresh = fresh_network(rng, shape, len(self.senses.actor_columns), width, critic=False, orthogonal=False)
        self.mean = Network(plan.start.layers) if plan.start else fresh
        # The actor is the mean's network, with as many outputs again for the log deviations.
        *trunk, last = self.mean.layers
        assert isinstance(last, Dense)
        first_log_std = np.full(width, -1.5 if plan.start else 0)
        self.actor = Network(
            (*trunk, Dense(np.hstack([last.weight, 0 * last.weight]), np.r_[last.bias, first_log_std]))
        )
        critics = {"a": self.critic.first_weights, "b": twin.first_weights}
        temperature = Trained.start({"log": np.log(np.array(self.settings.initial_temperature, np.float32))})
        networks = Networks(Trained.start(self.actor.first_weights), Trained.start(critics), critics, temperature)
        self.state = State(networks, self.senses.first_moments, np.zeros(()))
        self.collector = Collector(envs, self.senses, self.actor, plan.head, sampled)
        self.replay = Replay(self.settings.buffer, plan.transition_width)
        self._compiled_update = compiled(self.update, self.settings.batch, self.critic.first_weights)

    def iterate(self, rng: np.random.Generator, lr: float) -> Metrics:
        networks, observations, owed = self.state
        already = max(self.envs.steps, self.settings.warmup)
        observations = self.senses.learn(observations, self.collect(rng))
        owed = owed + self.settings.updates_per_step * max(self.envs.steps - already, 0)
        due, scale = int(owed), self.senses.scale(observations)
        # One shape for every call, so that it compiles once; `count` says how many of the batches to use.
        most = min(math.ceil(self.settings.updates_per_step * self.plan.settings.iteration_steps), MOST_UPDATES_A_CALL)
        metrics = dict.fromkeys(_METRICS, np.nan)
        for done in range(0, due, most):
            rows = self.replay.sample(rng, (most, self.settings.batch))
            noise = rng.standard_normal((most, 2, self.settings.batch, self.plan.head.width), np.float32)
            count = min(most, due - done)
            networks, metrics = self._compiled_update(networks, rows, scale, noise, count, np.float32(lr))
        self.state = State(networks, observations, owed - due)
        return metrics

    def collect(self, rng: np.random.Generator) -> Array:
        """Adds a rollout to the buffer, and gives the features that it saw."""
        weights, shape = (
            self.state.networks.actor.weights,
            (self.settings.rollout, self.envs.count, self.plan.head.width),
        )
        if self.envs.steps < self.settings.warmup and not self.plan.start:  # With no weights, a sample is its noise.
            weights, noises = jax.tree.map(np.zeros_like, weights), np.arctanh(rng.uniform(-1, 1, shape))
        else:
            noises = rng.standard_normal(shape)
        no_memory = np.zeros((self.envs.count, 0), np.float32)
        seen, _ = self.collector.collect(weights, self.state.observations, no_memory, noises.astype(np.float32))
        ends = seen.reward[..., None], seen.terminated[..., None]
        self.replay.add(Transitions(seen.features, seen.reached, np.tanh(np.asarray(seen.sample)), *ends))
        return np.asarray(seen.features)

    def act(self, weights: Weights, features: Any, noise: Any) -> tuple[jax.Array, jax.Array]:
        """Actions in -1..1, and their log probabilities [batch, 1]."""
        mean, log_std = jnp.split(self.actor(weights, features[:, self.senses.actor_columns])[0], 2, -1)
        log_std = log_std.clip(*_LOG_STD_LIMITS)
        sample = mean + jnp.exp(log_std) * noise
        log_slope = 2 * (math.log(2) - sample - jax.nn.softplus(-2 * sample))  # log(1 - tanh²), without cancellation.
        log_prob = -0.5 * (jnp.square(noise) + math.log(2 * math.pi)) - log_std - log_slope
        return jnp.tanh(sample), log_prob.sum(-1, keepdims=True)

    def values(self, critics: Weights, features: Any, action: Any) -> list[jax.Array]:
        x = jnp.concatenate([features[:, self.senses.critic_columns], action], -1)
        return [self.critic(weights, x)[0] for weights in critics.values()]

    def critic_target(self, networks: Networks, batch: Transitions, noise: Any) -> jax.Array:
        """A time limit bootstraps from the observation that it cut off; a true end does not."""
        action, log_prob = self.act(networks.actor.weights, batch.reached, noise)
        value = jnp.minimum(*self.values(networks.targets, batch.reached, action))
        soft_value = value - jnp.exp(networks.temperature.weights["log"]) * log_prob
        return batch.reward + self.plan.settings.gamma * (1 - batch.terminated) * soft_value

    def critic_loss(self, critics: Weights, batch: Transitions, target: Any) -> jax.Array:
        first, second = self.values(critics, batch.features, batch.action)
        return 0.5 * (jnp.square(first - target) + jnp.square(second - target)).mean()

    def actor_loss(
        self, weights: Weights, networks: Networks, features: Any, noise: Any
    ) -> tuple[jax.Array, jax.Array]:
        action, log_prob = self.act(weights, features, noise)
        value = jnp.minimum(*self.values(networks.critics.weights, features, action))
        return (jnp.exp(networks.temperature.weights["log"]) * log_prob - value).mean(), -log_prob.mean()

    def update(
        self, networks: Networks, rows: Any, scale: Any, noises: Any, count: Any, lr: Any
    ) -> tuple[Networks, Metrics]:
        def step(index: Any, carry: tuple[Networks, Metrics]) -> tuple[Networks, Metrics]:
            networks, metrics = carry
            batch, noise = Transitions.of(rows[index], self.plan.spec.width), noises[index]
            features, reached = (self.senses.normalized(x, scale) for x in (batch.features, batch.reached))
            batch = batch._replace(features=features, reached=reached)

            def improve_actor() -> tuple[Trained, Trained, Metrics]:
                (loss, entropy), gradient = jax.value_and_grad(self.actor_loss, has_aux=True)(
                    networks.actor.weights, networks, batch.features, noise[1]
                )
                # The temperature falls while the entropy is above its goal, which is minus the action's width.
                temperature = networks.temperature.descend({"log": entropy + self.plan.head.width}, lr)
                return networks.actor.descend(gradient, lr), temperature, {"actor_loss": loss, "entropy": entropy}

            # The actor learns from the critics as they were before this step, so XLA can update both side by side.
            if self.settings.actor_every == 1:
                actor, temperature, actor_metrics = improve_actor()
            else:
                same = (networks.actor, networks.temperature, {key: metrics[key] for key in ("actor_loss", "entropy")})
                is_due = networks.critics.updates % self.settings.actor_every == 0
                actor, temperature, actor_metrics = jax.lax.cond(is_due, improve_actor, lambda: same)
            target = self.critic_target(networks, batch, noise[0])
            loss, gradient = jax.value_and_grad(self.critic_loss)(networks.critics.weights, batch, target)
            critics = networks.critics.descend(gradient, lr)
            targets = optax.incremental_update(critics.weights, networks.targets, self.settings.tau)
            metrics = {**actor_metrics, "critic_loss": loss, "temperature": jnp.exp(temperature.weights["log"])}
            return Networks(actor, critics, targets, temperature), metrics

        return jax.lax.fori_loop(0, count, step, (networks, dict.fromkeys(_METRICS, jnp.float32(jnp.nan))))

    def policy(self) -> Policy:
        weights = jax.device_get(self.state.networks.actor.weights)
        means = {name: weights[name][..., : first.shape[-1]] for name, first in self.mean.first_weights.items()}
        return actor_policy(self.plan, self.mean, means, self.senses, self.state.observations)

    def save(self) -> dict[str, Array]:
        return flatten(self.state) | flatten(self.replay.save(), "replay/")

    def restore(self, saved: Mapping[str, Array]) -> None:
        self.state = unflatten(self.state, saved)
        self.replay.restore(Branch(saved, "replay"))
