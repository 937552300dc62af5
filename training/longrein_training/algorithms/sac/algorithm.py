"""SAC: add a rollout to the replay buffer, then take the gradient steps that it has earned in one compiled call."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from longrein_policy.layers import Dense, Layer
from longrein_policy.policy import Policy
from longrein_training.algorithms.sac import losses
from longrein_training.algorithms.sac.buffer import MAX_UPDATES_PER_CALL, Quarantine, ReplayBuffer, Transitions
from longrein_training.algorithms.sac.critics import CRITICS, Twins
from longrein_training.algorithms.sac.device_buffer import replay_buffer
from longrein_training.algorithms.sac.held_noise import HeldNoise
from longrein_training.algorithms.sac.n_step import Steps, n_step_transitions, one_step_transitions
from longrein_training.algorithms.sac.replayed_images import gather_frames, most_batches
from longrein_training.algorithms.sac.reward_scale import REWARD_SCALES, RewardScale
from longrein_training.algorithms.sac.settings import SACSettings
from longrein_training.devices import compile_update
from longrein_training.nn.distributions import SquashedGaussian
from longrein_training.nn.export import export_policy
from longrein_training.nn.images import Images
from longrein_training.nn.initial import actor_layers, critic_layers
from longrein_training.nn.modules import Params
from longrein_training.nn.normalizers import ObsNormalizer, RunningMeanStd
from longrein_training.nn.optimizer import TrainState
from longrein_training.nn.policy_layers import from_policy_layers
from longrein_training.rollout.collector import Collector
from longrein_training.rollout.monitor import Monitor
from longrein_training.trial_spec import TrialSpec

Metrics = dict[str, jax.Array]
_METRICS = ("actor_loss", "critic_loss", "entropy", "temperature")
_INHERITED_LOG_STD = -1.5  # An actor from `init_from` starts with little noise.


class UpdateCarry(NamedTuple):
    """What the compiled update changes."""

    actor: TrainState
    critics: TrainState  # Parameters below "q1" and "q2".
    target_params: Params
    temperature: TrainState  # One parameter, "log".


class State(NamedTuple):
    carry: UpdateCarry
    obs_rms: RunningMeanStd
    pending_updates: float  # The fraction of a gradient step that is left over.
    replay: ReplayBuffer
    waiting: Steps | None  # The last `n_step - 1` steps, whose transitions the next rollout completes.
    reward_scale: RewardScale | None
    held_noise: HeldNoise | None
    quarantine: Quarantine


class Features(NamedTuple):
    """An observation as each network takes it."""

    actor: jax.Array
    critic: jax.Array


class Batch(NamedTuple):
    obs: Features
    next_obs: Features
    action: jax.Array
    reward: jax.Array
    terminated: jax.Array


class Batches(NamedTuple):
    """For one call of the compiled update. The buffer holds raw values, which get the latest scales."""

    rows: Any  # [batches, batch, row width]
    noise: Any  # [batches, (for the critics, for the actor), batch, action size]
    reward_scale: Any
    images: Images  # Its shift is [batches, (of obs, of next_obs), batch, 2].


class SAC:
    def __init__(self, trial: TrialSpec, envs: Monitor, rng: np.random.Generator) -> None:
        self.trial, self.envs = trial, envs
        self.settings, self.gamma = trial.settings.section(SACSettings), trial.settings.gamma
        self.action_size = trial.head.width
        self.obs_normalizer = ObsNormalizer(trial)
        self.distribution = SquashedGaussian()
        self.critic_kind = CRITICS[self.settings.critic]
        critic_sizes = self.action_size, self.critic_kind.size
        self.critic, q1_params = from_policy_layers(critic_layers(rng, trial, *critic_sizes, orthogonal=False))
        _, q2_params = from_policy_layers(critic_layers(rng, trial, *critic_sizes, orthogonal=False))
        log_std = _INHERITED_LOG_STD if trial.init_policy else 0
        if self.settings.initial_std:
            log_std = math.log(self.settings.initial_std)
        layers = _with_log_std(actor_layers(rng, trial, orthogonal=False), log_std)
        self.actor, actor_params = from_policy_layers(layers)
        critic_params = {"q1": q1_params, "q2": q2_params}
        carry = UpdateCarry(
            TrainState.create(actor_params),
            TrainState.create(critic_params),
            critic_params,
            TrainState.create({"log": np.log(np.float32(self.settings.initial_temperature))}),
        )
        replay = replay_buffer(self.settings.buffer, trial.transition_width, envs.on_device, bool(envs.images))
        held_noise = HeldNoise.create(envs.count, self.action_size) if self.settings.hold_noise > 1 else None
        quarantine = Quarantine(trial.transition_width)
        self.state = State(carry, self.obs_normalizer.init_rms, 0.0, replay, None, None, held_noise, quarantine)
        self.start_stage()
        self.collector = Collector(trial, envs, self.obs_normalizer, self.actor, self.distribution.sample)
        self.compiled_update = compile_update(self.update, self.settings.batch, q1_params)

    def start_stage(self) -> None:
        lag, envs = self.settings.n_step_lag, self.envs.count
        is_unscaled = self.settings.critic == "scalar" and self.trial.settings.legacy.unscaled_scalar_critic
        self.state.replay.clear()
        self.state = self.state._replace(
            waiting=Steps.placeholders(lag, envs, self.trial.layout.width, self.action_size) if lag else None,
            reward_scale=None if is_unscaled else REWARD_SCALES[self.settings.critic].create(envs),
            quarantine=Quarantine(self.trial.transition_width),
        )

    def iterate(self, rng: np.random.Generator, lr: float) -> dict[str, jax.Array | float]:
        carry, obs_rms, pending_updates, replay, waiting, reward_scale, _, quarantine = self.state
        learning_from = max(self.envs.steps, self.settings.warmup)

        steps, held_noise = self.collect(rng)
        verdict = self.envs.verdict
        prizes = quarantine.exchange(one_step_transitions(steps), verdict)
        replay.add_rows(prizes)
        steps = steps._replace(reward=steps.reward * ~verdict.is_pending, diverged=steps.diverged | verdict.is_pending)
        transitions, keep, waiting = n_step_transitions(waiting, steps, self.gamma)
        replay.add(transitions, keep)
        obs_rms = self.obs_normalizer.update(obs_rms, steps.obs, self.envs)
        if reward_scale:
            reward_scale = reward_scale.update(steps.reward, steps.terminated, self.gamma).including(prizes[:, -2])

        pending_updates += self.settings.updates_per_step * max(self.envs.steps - learning_from, 0)
        updates = int(pending_updates) if len(replay) else 0
        pending_updates -= updates
        self.state = State(carry, obs_rms, pending_updates, replay, waiting, reward_scale, held_noise, quarantine)

        # Every call gets as many batches, so that it compiles once; `count` says how many to use.
        batches = math.ceil(self.settings.updates_per_step * self.trial.settings.iteration_steps)
        batches = min(batches, MAX_UPDATES_PER_CALL)
        if self.envs.images:
            batches = min(batches, most_batches(self.trial.layout, self.settings.batch))
        metrics: dict[str, jax.Array | float] = dict.fromkeys(_METRICS, math.nan)
        for first in range(0, updates, batches):
            count = min(batches, updates - first)
            carry, metrics = self.compiled_update(carry, self.sample(rng, batches), count, np.float32(lr))
            self.state = self.state._replace(carry=carry)
        return metrics

    def sample(self, rng: np.random.Generator, batches: int) -> Batches:
        state, size = self.state, self.settings.batch
        rows = state.replay.sample(rng, (batches, size))
        noise = rng.standard_normal((batches, 2, size, self.action_size), np.float32)
        images = Images({}, self.obs_normalizer.stats(state.obs_rms))
        if self.envs.images:
            images = images._replace(frames=gather_frames(rng, rows, self.trial.layout, self.envs.images))
            if most := self.settings.image_shift:
                images = images._replace(shift=rng.uniform(-most, most, (batches, 2, size, 2)).astype(np.float32))
        return Batches(rows, noise, np.float32(state.reward_scale.divisor if state.reward_scale else 1), images)

    def collect(self, rng: np.random.Generator) -> tuple[Steps, HeldNoise | None]:
        params, shape = self.state.carry.actor.params, (self.settings.rollout, self.envs.count, self.action_size)
        held_noise = self.state.held_noise
        if self.envs.steps < self.settings.warmup and not (self.trial.init_policy or self.settings.initial_std):
            # An actor whose parameters are zero passes its noise on, so these are uniform actions.
            params = jax.tree.map(lambda array: np.zeros(array.shape, array.dtype), params)
            noise = np.arctanh(rng.uniform(-1, 1, shape))
        else:
            noise = rng.standard_normal(shape)
            if held_noise:
                noise, held_noise = held_noise.hold(rng, noise, self.settings.hold_noise)
        hidden_state = self.actor.init_hidden_state(self.envs.count)
        rollout, _ = self.collector.collect(params, self.state.obs_rms, hidden_state, noise.astype(np.float32))
        action = rollout.raw_action.__array_namespace__().tanh(rollout.raw_action)
        flags = rollout.terminated, rollout.episode_start, rollout.diverged
        return Steps(rollout.obs, rollout.next_obs, action, rollout.reward, *flags), held_noise

    def update(self, carry: UpdateCarry, batches: Batches, count: int, lr: jax.Array) -> tuple[UpdateCarry, Metrics]:
        """A gradient step on each of the first `count` batches. The metrics are those of the last."""

        def gradient_step(index: jax.Array, previous: tuple[UpdateCarry, Metrics]) -> tuple[UpdateCarry, Metrics]:
            carry, metrics = previous
            rows, noise, reward_scale, images = batches
            raw = Transitions.from_rows(rows[index], self.trial.layout.width)
            shifts = (None, None) if images.shift is None else images.shift[index]
            obs, next_obs = (
                self.features(x, images._replace(shift=shift)) for x, shift in zip(raw[:2], shifts, strict=True)
            )
            batch = Batch(obs, next_obs, raw.action, raw.reward / reward_scale, raw.terminated)
            critic_noise, actor_noise = noise[index]

            # Both updates read the networks as they were before this step, so XLA can run them side by side.
            critics, target_params, critic_metrics = self.update_critics(carry, batch, critic_noise, lr)
            if self.settings.actor_every == 1:
                actor, temperature, actor_metrics = self.update_actor(carry, batch, actor_noise, lr)
            else:
                actor, temperature, actor_metrics = jax.lax.cond(
                    carry.critics.step % self.settings.actor_every == 0,
                    lambda: self.update_actor(carry, batch, actor_noise, lr),
                    lambda: (
                        carry.actor,
                        carry.temperature,
                        {name: metrics[name] for name in ("actor_loss", "entropy")},
                    ),
                )
            metrics = {**actor_metrics, **critic_metrics, "temperature": jnp.exp(temperature.params["log"])}
            return UpdateCarry(actor, critics, target_params, temperature), metrics

        return jax.lax.fori_loop(0, count, gradient_step, (carry, dict.fromkeys(_METRICS, np.float32(np.nan))))

    def update_critics(
        self, carry: UpdateCarry, batch: Batch, noise: jax.Array, lr: jax.Array
    ) -> tuple[TrainState, Params, Metrics]:
        """Also moves the target critics toward the new ones, by Polyak averaging."""
        temperature = jnp.exp(carry.temperature.params["log"])
        next_action, next_log_prob = self.act(carry.actor.params, batch.next_obs, noise)
        next_outputs = self.critic_outputs(carry.target_params, batch.next_obs, next_action)
        discount = self.gamma * (1 - batch.terminated)
        target = self.critic_kind.target(batch.reward, discount, next_outputs, -(temperature * next_log_prob))

        def loss_fn(params: Params) -> jax.Array:
            return self.critic_kind.loss(self.critic_outputs(params, batch.obs, batch.action), target)

        loss, grads = jax.value_and_grad(loss_fn)(carry.critics.params)
        critics = carry.critics.apply_gradients(grads, lr)
        target_params = optax.incremental_update(critics.params, carry.target_params, self.settings.tau)
        return critics, target_params, {"critic_loss": loss}

    def update_actor(
        self, carry: UpdateCarry, batch: Batch, noise: jax.Array, lr: jax.Array
    ) -> tuple[TrainState, TrainState, Metrics]:
        """Also tunes the temperature, toward the target entropy."""
        log_temperature = carry.temperature.params["log"]

        def loss_fn(params: Params) -> tuple[jax.Array, jax.Array]:
            action, log_prob = self.act(params, batch.obs, noise)
            q_values = self.critic_kind.q_values(self.critic_outputs(carry.critics.params, batch.obs, action))
            return losses.actor_loss(q_values, log_prob, jnp.exp(log_temperature)), -log_prob.mean()

        (loss, entropy), grads = jax.value_and_grad(loss_fn, has_aux=True)(carry.actor.params)
        actor = carry.actor.apply_gradients(grads, lr)
        target_entropy = self.settings.target_entropy * self.action_size
        temperature_grad = jax.grad(losses.temperature_loss)(log_temperature, entropy, target_entropy)
        temperature = carry.temperature.apply_gradients({"log": temperature_grad}, lr)
        return actor, temperature, {"actor_loss": loss, "entropy": entropy}

    def features(self, obs: jax.Array, images: Images) -> Features:
        norm_obs = self.obs_normalizer.normalize(obs, images.obs_stats)
        columns = self.trial.actor_columns, self.trial.critic_columns
        return Features(*(images.features(self.obs_normalizer, norm_obs[:, chosen], chosen) for chosen in columns))

    def act(self, params: Params, obs: Features, noise: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Actions in -1..1, and their log probabilities [batch, 1]."""
        dist_params, _ = self.actor.apply({"params": params}, obs.actor)
        return self.distribution.action_and_log_prob(dist_params, noise)

    def critic_outputs(self, params: Params, obs: Features, action: jax.Array) -> Twins:
        q1, _ = self.critic.apply({"params": params["q1"]}, obs.critic, action=action)
        q2, _ = self.critic.apply({"params": params["q2"]}, obs.critic, action=action)
        return q1, q2

    def policy(self) -> Policy:
        params = self.state.carry.actor.params
        return export_policy(self.trial, self.actor, params, self.obs_normalizer, self.state.obs_rms)


def _with_log_std(layers: tuple[Layer, ...], log_std: float) -> tuple[Layer, ...]:
    """The layers give the action's mean. This adds as many outputs again, for its log standard deviation."""
    *trunk, last = layers
    assert isinstance(last, Dense)
    weight = np.hstack([last.weight, np.zeros_like(last.weight)])
    bias = np.concatenate([last.bias, np.full_like(last.bias, log_std)])
    return (*trunk, Dense(weight, bias))
