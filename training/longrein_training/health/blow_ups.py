"""Tells a simulation that blows up from a rare prize. Both give a record reward, but only a blow-up then diverges."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from longrein_base.arrays import Array
from longrein_training.anywhere import namespace, when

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


class Peaks(NamedTuple):
    """What rewards are judged by."""

    peak: Array  # The largest reward of a healthy episode. Until the first has ended, a typical reward, and first NaN.
    has_blown_up: Array
    episode_peaks: Array  # [env]
    steps_since_doubled: Array  # [env]

    def started(self, reward: Array) -> "Peaks":
        """Take the typical size of the first rollout's rewards as the peak. Later calls change nothing."""
        xp = namespace(reward)
        peak = when(xp.isnan(self.peak), lambda: xp.median(abs(reward)).astype(np.float64), self.peak)
        return self._replace(peak=peak)


def judge(
    peaks: Peaks, reward: Array, done: Array, diverged: Array, can_wait: bool, is_wild: Callable[[], Array]
) -> tuple[Peaks, Array, Verdict]:
    """Give the new peaks, the rewards without those of blow-ups, and the verdict. Each array is [time, env].

    A reward's size decides only whether to wait for its episode's end, and that end decides. A learner that cannot wait
    gets a pending record, unless the task has blown up before. An environment may end a blow-up itself while it is
    still finite, which `is_wild` tells by the last observation.
    """
    xp, size = namespace(reward), abs(reward)
    peak, has_blown_up, episode_peaks, steps_since_doubled = peaks.started(reward)
    is_record, had_record = size > _RECORD * peak, episode_peaks > _RECORD * peak
    is_in_doubt = done.any() & (is_record.any() | had_record.any())
    is_bad_end = when(is_in_doubt, lambda: diverged | is_wild(), diverged)
    ends_well, ends_badly = when(done.any(), lambda: _fates(done, is_bad_end), (done, done))
    is_open, goes_on = ~(ends_well | ends_badly), ~done.any(0)
    has_blown_up = has_blown_up | (ends_badly & is_record).any() | (ends_badly[0] & had_record).any()

    open_peaks = xp.maximum((size * is_open).max(0), goes_on * episode_peaks)
    is_steady = goes_on & (open_peaks <= 2 * episode_peaks)
    steps_since_doubled = is_steady * (steps_since_doubled + len(reward))
    is_proven = steps_since_doubled >= _PROOF_STEPS
    healthy = xp.maximum((size * ends_well).max(0), xp.maximum(episode_peaks * ends_well[0], open_peaks * is_proven))
    peak = xp.maximum(peak, healthy.max())

    is_pending = is_open & (size > _RECORD * peak)
    is_void = diverged | (ends_badly & is_record)
    if not can_wait:
        is_void = is_void | (is_pending & has_blown_up)

    def without_blow_ups() -> Array:
        return xp.where(is_pending, reward.clip(-_FLOAT32_SAFE, _FLOAT32_SAFE), reward) * ~is_void

    is_suspect, is_cleared = is_pending | ends_badly, ends_well[0] | is_proven
    return (
        Peaks(peak, has_blown_up, open_peaks, steps_since_doubled),
        when(is_record.any(), without_blow_ups, reward),
        Verdict(is_record & ~is_void, is_pending, is_void, is_suspect, is_cleared, ends_badly[0]),
    )


class BlowUps:
    """Keeps a trial's peaks."""

    def __init__(self, envs: int, can_wait: bool) -> None:
        self.can_wait = can_wait
        self.peaks = Peaks(np.array(np.nan), np.array(False), np.zeros(envs), np.zeros(envs, np.int64))

    def save(self) -> dict[str, Array]:
        return {name: np.asarray(array) for name, array in self.peaks._asdict().items()}

    def restore(self, saved: Mapping[str, Array]) -> None:
        """Restore the peaks. One saved number may stand for every environment."""
        like = self.peaks._asdict()
        self.peaks = Peaks(*(np.full(array.shape, saved[name], array.dtype) for name, array in like.items()))


def _fates(done: Array, diverged: Array) -> tuple[Array, Array]:
    """For each step, tell whether its episode ends healthily within the rollout, and whether it diverges there."""
    xp, steps = namespace(done), len(done)
    next_end = xp.minimum.accumulate(xp.where(done, xp.arange(steps)[:, None], steps)[::-1])[::-1]
    has_end = next_end < steps
    ends_badly = has_end & xp.take_along_axis(diverged, xp.minimum(next_end, steps - 1), 0)
    return has_end & ~ends_badly, ends_badly
