"""Scaling rewards by the spread of their discounted returns, so that their unit does not matter."""

from typing import NamedTuple

import numpy as np

from longrein_base.arrays import Array
from longrein_training.nn.normalizers import RunningMeanStd


class RewardScaler(NamedTuple):
    return_rms: RunningMeanStd
    discounted_return: Array  # [env] of the episodes under way.

    @staticmethod
    def create(envs: int) -> "RewardScaler":
        return RewardScaler(RunningMeanStd.create(1), np.zeros(envs))

    def scale(
        self, rewards: Array, episode_start: Array, is_record: Array, gamma: float
    ) -> tuple[Array, "RewardScaler"]:
        """Give the scaled rewards [time, env], and the scaler for the next rollout.

        A record may be a blow-up, or never come again, so it sets the scale of its own rollout alone.
        """
        returns = discounted_returns(self.discounted_return, rewards, episode_start, gamma)
        updated = self.return_rms.update(returns[..., None])
        scaled = scale_rewards(rewards, updated)
        if not is_record.any():
            return scaled, RewardScaler(updated, returns[-1])
        returns = discounted_returns(self.discounted_return, rewards * ~is_record, episode_start, gamma)
        return scaled, RewardScaler(self.return_rms, returns[-1])


def discounted_returns(so_far: Array, rewards: Array, episode_start: Array, gamma: float) -> Array:
    """Sum each episode's discounted rewards up to each step, as [time, env]."""
    returns = []
    for reward, is_start in zip(rewards, episode_start, strict=True):
        so_far = reward + gamma * so_far * ~is_start
        returns.append(so_far)
    return np.array(returns)


def scale_rewards(rewards: Array, return_rms: RunningMeanStd) -> Array:
    """Divide rewards by the standard deviation of the discounted return, or by a third of its mean if that is more."""
    scale = max(np.sqrt(return_rms.variance[0]), abs(return_rms.mean[0]) / 3)
    return (rewards / (scale or 1)).astype(np.float32)
