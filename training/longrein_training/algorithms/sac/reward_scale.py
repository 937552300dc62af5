"""Scales rewards for each kind of critic, so that their unit does not matter."""

import math
from typing import NamedTuple

import numpy as np

from longrein_base.arrays import Array
from longrein_training.algorithms.sac.critics import MAX_VALUE
from longrein_training.obs.statistics import RunningMeanStd
from longrein_training.rollout.episodes import discounted_returns

_SMALLEST, _LARGEST = 0.02, 20


class ScalarRewardScale(NamedTuple):
    """Brings the rewards' root mean square into the range in which the critics and the temperature learn well."""

    reward_rms: RunningMeanStd

    @staticmethod
    def create(envs: int) -> "ScalarRewardScale":
        return ScalarRewardScale(RunningMeanStd.create(1))

    def update(self, rewards: Array, terminated: Array, gamma: float) -> "ScalarRewardScale":
        return self.including(rewards)

    def including(self, rewards: Array) -> "ScalarRewardScale":
        if not rewards.size:
            return self
        return ScalarRewardScale(self.reward_rms.update(rewards[..., None].astype(np.float64)))

    @property
    def divisor(self) -> float:
        size = math.sqrt(self.reward_rms.variance[0] + self.reward_rms.mean[0] ** 2)
        return size / min(max(size, _SMALLEST), _LARGEST) or 1


class AtomRewardScale(NamedTuple):
    """Scales rewards so that every return lies within a distributional critic's atoms."""

    return_rms: RunningMeanStd
    discounted_return: Array  # [env], since the last true end.
    largest_return: float  # In absolute value.

    @staticmethod
    def create(envs: int) -> "AtomRewardScale":
        return AtomRewardScale(RunningMeanStd.create(1), np.zeros(envs), 0.0)

    def update(self, rewards: Array, terminated: Array, gamma: float) -> "AtomRewardScale":
        """Update the scale from steps [time, env]. A return runs on through a time limit, as the critic's values do."""
        after_true_end = np.vstack([np.zeros_like(terminated[0]), terminated[:-1]])
        returns = discounted_returns(self.discounted_return, rewards, after_true_end, gamma)
        largest = max(self.largest_return, float(np.abs(returns).max()))
        return AtomRewardScale(self.return_rms.update(returns[..., None]), returns[-1] * ~terminated[-1], largest)

    def including(self, rewards: Array) -> "AtomRewardScale":
        """Widen the scale for single rewards whose returns are not known, such as those released from quarantine."""
        return self._replace(largest_return=float(np.abs(rewards).max(initial=self.largest_return)))

    @property
    def divisor(self) -> float:
        return max(float(np.sqrt(self.return_rms.variance[0])), self.largest_return / MAX_VALUE) or 1


RewardScale = ScalarRewardScale | AtomRewardScale
REWARD_SCALES: dict[str, type[RewardScale]] = {"scalar": ScalarRewardScale, "distributional": AtomRewardScale}
