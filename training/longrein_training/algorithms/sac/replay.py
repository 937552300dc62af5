"""Stores rollouts in the replay buffer, and samples the batches that SAC learns from."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from longrein_base.arrays import Array
from longrein_training.algorithms.sac.buffer import MAX_UPDATES_PER_CALL, Quarantine, Transitions
from longrein_training.algorithms.sac.device_buffer import replay_buffer
from longrein_training.algorithms.sac.n_step import Steps, n_step_transitions, one_step_transitions
from longrein_training.algorithms.sac.reward_scale import REWARD_SCALES
from longrein_training.algorithms.sac.settings import SACSettings
from longrein_training.obs.frames import NO_FRAMES, Frames
from longrein_training.obs.view import Observations
from longrein_training.rollout.collector import Collector, Rollout
from longrein_training.state import restore_attributes, save_attributes
from longrein_training.trial_spec import TrialSpec

_FRAME_BYTES_PER_CALL = 2**25
_BESIDE_BUFFER = ("waiting", "reward_scale", "quarantine")


class ReplayBatch(NamedTuple):
    """Holds the transitions of one gradient step, with the noise for sampling an action at each observation."""

    obs: Observations
    next_obs: Observations
    action: jax.Array
    reward: jax.Array
    terminated: jax.Array
    noise: jax.Array
    next_noise: jax.Array


class ReplayBatches(NamedTuple):
    """Holds the batches of one update. Their number is fixed, so that the update is compiled only once."""

    used: Any  # How many of the batches are learnt from. The rest are padding.
    rows: Any  # [batches, batch, transition]. The buffer holds raw values, which get the latest scales.
    noise: Any  # [batches, (for next_obs, for obs), batch, action size]
    reward_divisor: Any
    obs_stats: Any
    frames: Frames
    shift: Any  # [batches, (of obs, of next_obs), batch, 2], or None.

    def at(self, index: jax.Array) -> ReplayBatch:
        raw = Transitions.from_rows(self.rows[index], self.obs_stats.shape[1])
        shift, next_shift = (None, None) if self.shift is None else self.shift[index]
        next_noise, noise = self.noise[index]
        obs = Observations(raw.obs, self.obs_stats, self.frames, shift)
        next_obs = Observations(raw.next_obs, self.obs_stats, self.frames, next_shift)
        return ReplayBatch(
            obs, next_obs, raw.action, raw.reward / self.reward_divisor, raw.terminated, noise, next_noise
        )


class Replay:
    def __init__(self, trial: TrialSpec) -> None:
        self._settings, self._gamma = trial.settings.section(SACSettings), trial.settings.gamma
        self._width, self._action_size = trial.obs.layout.width, trial.head.width
        layout, lag, envs = trial.obs.layout, self._settings.n_step_lag, trial.settings.num_envs
        self.buffer = replay_buffer(
            self._settings.buffer, trial.transition_width, trial.env.on_device, bool(layout.images)
        )
        # The last `n_step - 1` steps, whose transitions the next rollout completes.
        self.waiting = Steps.placeholders(lag, envs, self._width, self._action_size) if lag else None
        is_unscaled = self._settings.critic == "scalar" and trial.settings.legacy.unscaled_scalar_critic
        self.reward_scale = None if is_unscaled else REWARD_SCALES[self._settings.critic].create(envs)
        self.quarantine = Quarantine(trial.transition_width)

        per_iteration = math.ceil(self._settings.updates_per_step * trial.settings.iteration_steps)
        within_memory = _FRAME_BYTES_PER_CALL // max(2 * self._settings.batch * layout.frame_bytes, 1)
        self._per_update = max(1, min(per_iteration, within_memory, MAX_UPDATES_PER_CALL))

    def __len__(self) -> int:
        return len(self.buffer)

    def add(self, rollout: Rollout) -> None:
        rollout = rollout.with_outcomes_on_host()
        action, verdict = rollout.raw_action.__array_namespace__().tanh(rollout.raw_action), rollout.verdict
        flags = rollout.terminated, rollout.episode_start, verdict.is_void
        steps = Steps(rollout.obs.rows, rollout.next_rows, action, rollout.reward, *flags)
        prizes = self.quarantine.exchange(one_step_transitions(steps), verdict)
        self.buffer.add_rows(prizes)

        steps = steps._replace(reward=steps.reward * ~verdict.is_pending, diverged=steps.diverged | verdict.is_pending)
        transitions, keep, self.waiting = n_step_transitions(self.waiting, steps, self._gamma)
        self.buffer.add(transitions, keep)
        if self.reward_scale:
            scale = self.reward_scale.update(steps.reward, steps.terminated, self._gamma)
            self.reward_scale = scale.including(Transitions.from_rows(prizes, self._width).reward[:, 0])

    def sample(self, updates: int, envs: Collector, rng: np.random.Generator) -> Iterator[ReplayBatches]:
        """Draw one batch for each of `updates` gradient steps."""
        count, size, store = self._per_update, self._settings.batch, envs.sampler.frame_store
        divisor = np.float32(self.reward_scale.divisor if self.reward_scale else 1)
        for first in range(0, updates, count):
            rows = self.buffer.sample(rng, (count, size))
            noise = rng.standard_normal((count, 2, size, self._action_size), np.float32)
            frames, shift = NO_FRAMES, None
            if store.is_used:
                both_obs = rows[..., : 2 * self._width].reshape(count, size, 2, self._width, copy=False)
                is_lost = store.has_lost(both_obs).any(-1)
                if not is_lost.all():
                    rows[is_lost] = rng.choice(rows[~is_lost], is_lost.sum())
                frames = store.gather(both_obs)
                if most := self._settings.image_shift:
                    shift = rng.uniform(-most, most, (count, 2, size, 2)).astype(np.float32)
            yield ReplayBatches(min(count, updates - first), rows, noise, divisor, envs.normalizer.stats, frames, shift)

    def save(self) -> dict[str, Array]:
        return self.buffer.save() | save_attributes(self, _BESIDE_BUFFER)

    def restore(self, saved: Mapping[str, Array]) -> None:
        self.buffer.restore(saved)
        restore_attributes(self, _BESIDE_BUFFER, saved)
