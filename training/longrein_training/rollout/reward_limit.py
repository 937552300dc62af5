"""Cutting a lone huge reward, which would set PPO's scale of rewards for good, or stay in SAC's buffer."""

from collections.abc import Mapping

import numpy as np

from longrein_policy.layers import Array

_ALWAYS_ALLOWED, _FAR, _CUT_TO = 1000, 100, 10
_TIMES_UNTIL_USUAL = 3
_PERIOD = 100  # Steps.


class RewardLimit:
    """A reward is cut if it is above 1,000 and 100 times the usual peak.

    That peak is the third largest of the peaks of each environment's periods of 100 steps, so a rare large reward,
    as for a goal, passes soon after its third time. A simulation gives huge rewards just before it diverges, so a peak
    counts only if its environment gets through the next period too.
    """

    def __init__(self, envs: int) -> None:
        self.first_cut: float | None = None  # For a warning.
        self._kept = np.full(_TIMES_UNTIL_USUAL, np.nan)
        self._peaks = np.zeros((2, envs))  # Of the last period and of this one.
        self._age = 0

    def __call__(self, reward: Array, diverged: Array) -> Array:
        """Both are [time, env]."""
        size = np.abs(reward)
        if np.isnan(self._kept[0]):
            self._kept[:] = np.median(size)
        np.maximum(self._peaks[1], size.max(0), out=self._peaks[1])
        self._peaks[:, diverged.any(0)] = 0
        if size.max() > _ALWAYS_ALLOWED:
            usual = max(self._kept[0], 1)
            is_cut = size > max(_FAR * usual, _ALWAYS_ALLOWED)
            if is_cut.any():
                self.first_cut = self.first_cut or float(reward[is_cut][0])
                reward = np.where(is_cut, np.sign(reward) * float(_CUT_TO * usual), reward)
        self._age += len(reward)
        if self._age >= _PERIOD:
            self._kept, self._age = self._largest(self._peaks[0]), 0
            self._peaks[0], self._peaks[1] = self._peaks[1], 0
        return reward

    @property
    def usual_peak(self) -> float:
        """NaN before the first reward."""
        return float(self._kept[0])

    def allow(self, usual_peak: float) -> None:
        """Take on another limit's usual peak, if it is higher."""
        self._kept = np.fmax(self._kept, usual_peak)

    def save(self) -> dict[str, Array]:
        return {"kept": self._kept, "peaks": self._peaks, "age": np.array(self._age)}

    def restore(self, saved: Mapping[str, Array]) -> None:
        self._kept, self._peaks, self._age = saved["kept"].copy(), saved["peaks"].copy(), int(saved["age"])

    def _largest(self, peaks: Array) -> Array:
        return np.sort(np.append(self._kept, peaks))[-_TIMES_UNTIL_USUAL:]
