"""Tells a simulation that blows up from a rare prize. Both give a record reward, but only a blow-up then diverges."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from longrein_base.arrays import Array

_RECORD = 10  # A record is this many times the largest reward of any healthy episode.
_PROOF_STEPS = 1000  # An episode that goes on this long without doubling its peak is healthy, though it has not ended.
_FLOAT32_SAFE = 1e15  # Its square still fits.


class Verdict(NamedTuple):
    """Says which of a rollout's steps have a record reward, and which are known to be a blow-up."""

    is_record: Array  # [time, env]
    is_pending: Array  # [time, env]: a record whose episode may yet diverge.
    is_void: Array  # [time, env]: the step diverged, or was part of a blow-up.
    is_suspect: Array  # [time, env]: it is pending, or its episode diverges.
    is_cleared: Array  # [env]: the pending records of earlier rollouts were prizes.
    is_condemned: Array  # [env]: they were a blow-up.


class BlowUps:
    """Judges rewards. A reward's size decides only whether to wait for its episode's end, and that end decides."""

    def __init__(self, envs: int, can_wait: bool) -> None:
        """Start judging. A learner that cannot wait gets a pending record, unless the task has blown up before."""
        self._can_wait, self._has_blown_up = can_wait, False
        self._peak = np.nan  # The largest reward of a healthy episode. Until the first has ended, a typical reward.
        self._episode_peaks = np.zeros(envs)
        self._steps_since_doubled = np.zeros(envs, np.int64)

    def start_from(self, reward: Array) -> None:
        """Take the typical size of the first rollout's rewards as the peak. Later calls change nothing."""
        if np.isnan(self._peak):
            self._peak = float(np.median(np.abs(reward)))

    def judge(
        self,
        reward: Array,
        done: Array,
        diverged: Array,
        envs: slice = slice(None),
        is_wild: Callable[[], Array | bool] = lambda: False,
    ) -> tuple[Array, Verdict]:
        """Give the rewards without those of blow-ups, and the verdict. Each array is [time, env].

        An environment may end a blow-up itself while it is still finite. `is_wild` tells that by the last observation.
        """
        size, episode_peaks = np.abs(reward), self._episode_peaks[envs]
        self.start_from(reward)
        is_record = size > _RECORD * self._peak
        had_record = episode_peaks > _RECORD * self._peak
        is_in_doubt = done.any() and (is_record.any() or had_record.any())
        ends_well, ends_badly = _fates(done, diverged | is_wild() if is_in_doubt else diverged)
        is_open, goes_on = ~(ends_well | ends_badly), ~done.any(0)
        self._has_blown_up |= bool((ends_badly & is_record).any() or (ends_badly[0] & had_record).any())

        open_peaks = np.maximum(np.where(is_open, size, 0).max(0), goes_on * episode_peaks)
        is_steady = goes_on & (open_peaks <= 2 * episode_peaks)
        self._steps_since_doubled[envs] = is_steady * (self._steps_since_doubled[envs] + len(reward))
        is_proven = self._steps_since_doubled[envs] >= _PROOF_STEPS
        healthy = [size[ends_well], episode_peaks[ends_well[0]], open_peaks[is_proven]]
        self._peak = float(np.concatenate(healthy).max(initial=self._peak))
        self._episode_peaks[envs] = open_peaks

        is_pending = is_open & (size > _RECORD * self._peak)
        is_void = diverged | (ends_badly & is_record)
        if self._has_blown_up and not self._can_wait:
            is_void |= is_pending
        if is_record.any():
            reward = np.where(is_pending, reward.clip(-_FLOAT32_SAFE, _FLOAT32_SAFE), reward) * ~is_void
        is_suspect, is_cleared = is_pending | ends_badly, ends_well[0] | is_proven
        return reward, Verdict(is_record & ~is_void, is_pending, is_void, is_suspect, is_cleared, ends_badly[0])

    def save(self) -> dict[str, Array]:
        return {
            "peak": np.array(self._peak),
            "has_blown_up": np.array(self._has_blown_up),
            "episode_peaks": self._episode_peaks,
            "steps_since_doubled": self._steps_since_doubled,
        }

    def restore(self, saved: Mapping[str, Array]) -> None:
        self._peak, self._has_blown_up = float(saved["peak"]), bool(saved["has_blown_up"])
        self._episode_peaks[:] = saved["episode_peaks"]
        self._steps_since_doubled[:] = saved["steps_since_doubled"]


def _fates(done: Array, diverged: Array) -> tuple[Array, Array]:
    """For each step, tell whether its episode ends healthily within the rollout, and whether it diverges there."""
    if not done.any():
        return done, done
    steps = len(done)
    next_end = np.minimum.accumulate(np.where(done, np.arange(steps)[:, None], steps)[::-1])[::-1]
    has_end = next_end < steps
    ends_badly = has_end & np.take_along_axis(diverged, np.minimum(next_end, steps - 1), 0)
    return has_end & ~ends_badly, ends_badly
