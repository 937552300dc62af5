"""SAC: add a rollout to the replay buffer, then take the gradient steps that it has earned."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from longrein_training.algorithms.protocol import Algorithm
from longrein_training.algorithms.sac.critics import CRITICS, Twins
from longrein_training.algorithms.sac.held_noise import HeldNoise
from longrein_training.algorithms.sac.losses import actor_loss, temperature_loss
from longrein_training.algorithms.sac.replay import Replay, ReplayBatch, ReplayBatches
from longrein_training.algorithms.sac.settings import SACSettings
from longrein_training.nn.models import new_q_function, new_squashed_actor
from longrein_training.nn.modules import Params
from longrein_training.nn.optimizer import Adam, TrainState
from longrein_training.obs.view import Observations
from longrein_training.rollout.collector import Collector, Rollout
from longrein_training.rollout.minibatches import Metrics
from longrein_training.trial_spec import TrialSpec

_INHERITED_STD = math.exp(-1.5)  # An actor from `init_from` starts with little noise.


class State(NamedTuple):
    actor: TrainState
    critics: TrainState  # Parameters below "q1" and "q2".
    target_params: Params
    temperature: TrainState  # One parameter, "log".


class SAC(Algorithm[State, ReplayBatches]):
    checkpointed = ("replay", "pending_updates", "held_noise")
    metric_names = ("actor_loss", "critic_loss", "entropy", "temperature")

    def __init__(self, trial: TrialSpec, rng: np.random.Generator) -> None:
        self.settings = settings = trial.settings.section(SACSettings)
        self.gamma = trial.settings.gamma
        self.action_size = trial.head.width
        self.critic_kind = CRITICS[settings.critic]
        self.critic, q1_params = new_q_function(trial, rng, self.critic_kind.size)
        _, q2_params = new_q_function(trial, rng, self.critic_kind.size)
        std = settings.initial_std or (_INHERITED_STD if trial.init_policy else None)
        self.warms_up_uniformly = std is None
        self.actor, actor_params = new_squashed_actor(trial, rng, math.log(std or 1))
        critic_params = {"q1": q1_params, "q2": q2_params}
        self.initial_state = State(
            actor=TrainState.create(actor_params, self.actor.ties),
            critics=TrainState.create(critic_params, self.critic.ties),
            target_params=critic_params,
            temperature=TrainState.create({"log": np.log(np.float32(settings.initial_temperature))}),
        )
        self.replay = Replay(trial)
        self.pending_updates = 0.0  # The fraction of a gradient step that is left over.
        is_held = settings.hold_noise > 1
        self.held_noise = HeldNoise.create(trial.settings.num_envs, self.action_size) if is_held else None

    def collect(self, state: State, envs: Collector, rng: np.random.Generator) -> Iterator[ReplayBatches]:
        learning_from = max(envs.steps, self.settings.warmup)
        self.replay.add(self.explore(state.actor.params, envs, rng))
        self.pending_updates += self.settings.updates_per_step * max(envs.steps - learning_from, 0)
        updates = int(self.pending_updates) if len(self.replay) else 0
        self.pending_updates -= updates
        return self.replay.sample(updates, envs, rng)

    def explore(self, params: Params, envs: Collector, rng: np.random.Generator) -> Rollout:
        shape = (*envs.shape, self.action_size)
        if self.warms_up_uniformly and envs.steps < self.settings.warmup:
            # An actor whose parameters are zero passes its noise on, so these are uniform actions.
            params = jax.tree.map(lambda array: np.zeros(array.shape, array.dtype), params)
            noise = np.arctanh(rng.uniform(-1, 1, shape))
        else:
            noise = rng.standard_normal(shape)
            if self.held_noise:
                noise, self.held_noise = self.held_noise.hold(rng, noise, self.settings.hold_noise)
        return envs.collect(params, noise.astype(np.float32))

    def update(self, state: State, batch: ReplayBatches, lr: Array) -> tuple[State, Metrics]:
        """Take a gradient step on each of the batches. The metrics are those of the last."""

        def step(index: Array, previous: tuple[State, Metrics]) -> tuple[State, Metrics]:
            return self.gradient_step(*previous, batch.at(index), Adam(lr))

        return jax.lax.fori_loop(0, batch.used, step, (state, dict.fromkeys(self.metric_names, np.float32(np.nan))))

    def gradient_step(self, state: State, metrics: Metrics, batch: ReplayBatch, adam: Adam) -> tuple[State, Metrics]:
        """Update the critics and the actor, both from the networks as they were before this step."""
        critics, critic_loss = self.update_critics(state, batch, adam)
        target_params = optax.incremental_update(critics.params, state.target_params, self.settings.tau)
        if self.settings.actor_every == 1:
            actor, temperature, actor_metrics = self.update_actor(state, batch, adam)
        else:
            unchanged = state.actor, state.temperature, {name: metrics[name] for name in ("actor_loss", "entropy")}
            is_due = state.critics.step % self.settings.actor_every == 0
            actor, temperature, actor_metrics = jax.lax.cond(
                is_due, lambda: self.update_actor(state, batch, adam), lambda: unchanged
            )
        metrics = actor_metrics | {"critic_loss": critic_loss, "temperature": jnp.exp(temperature.params["log"])}
        return State(actor, critics, target_params, temperature), metrics

    def update_critics(self, state: State, batch: ReplayBatch, adam: Adam) -> tuple[TrainState, Array]:
        temperature = jnp.exp(state.temperature.params["log"])
        next_action, next_log_prob = self.act(state.actor.params, batch.next_obs, batch.next_noise)
        next_outputs = self.critic_outputs(state.target_params, batch.next_obs, next_action)
        discount = self.gamma * (1 - batch.terminated)
        target = self.critic_kind.target(batch.reward, discount, next_outputs, -(temperature * next_log_prob))

        def loss_fn(params: Params) -> Array:
            return self.critic_kind.loss(self.critic_outputs(params, batch.obs, batch.action), target)

        loss, grads = jax.value_and_grad(loss_fn)(state.critics.params)
        return state.critics.apply_gradients(grads, adam), loss

    def update_actor(self, state: State, batch: ReplayBatch, adam: Adam) -> tuple[TrainState, TrainState, Metrics]:
        """Update the actor, and tune the temperature toward the target entropy."""
        log_temperature = state.temperature.params["log"]

        def loss_fn(params: Params) -> tuple[Array, Array]:
            action, log_prob = self.act(params, batch.obs, batch.noise)
            q_values = self.critic_kind.q_values(self.critic_outputs(state.critics.params, batch.obs, action))
            return actor_loss(q_values, log_prob, jnp.exp(log_temperature)), -log_prob.mean()

        (loss, entropy), grads = jax.value_and_grad(loss_fn, has_aux=True)(state.actor.params)
        actor = state.actor.apply_gradients(grads, adam)
        target_entropy = self.settings.target_entropy * self.action_size
        temperature_grad = jax.grad(temperature_loss)(log_temperature, entropy, target_entropy)
        temperature = state.temperature.apply_gradients({"log": temperature_grad}, adam)
        return actor, temperature, {"actor_loss": loss, "entropy": entropy}

    def act(self, params: Params, obs: Observations, noise: Array) -> tuple[Array, Array]:
        """Sample actions in -1..1, with their log probabilities [batch, 1]."""
        return self.actor.distribution.action_and_log_prob(self.actor(params, obs), noise)

    def critic_outputs(self, params: Params, obs: Observations, action: Array) -> Twins:
        return self.critic(params["q1"], obs, action=action), self.critic(params["q2"], obs, action=action)
