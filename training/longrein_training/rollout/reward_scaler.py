"""Scaling rewards by the spread of their discounted returns, so that their unit does not matter."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from longrein_base.arrays import Array
from longrein_training.obs.statistics import RunningMeanStd
from longrein_training.state import restore_attributes, save_attributes

if TYPE_CHECKING:
    from longrein_training.rollout.collector import Rollout

_CHECKPOINTED = ("return_rms", "discounted_return")


class RewardScaler:
    def __init__(self, envs: int, gamma: float) -> None:
        self._gamma, self.return_rms = gamma, RunningMeanStd.create(1)
        self.discounted_return = np.zeros(envs)  # Of the episodes under way.

    def scale(self, rollout: "Rollout") -> "Rollout":
        """Scale the rewards. A record may be a blow-up, or never come again, so it scales only its own rollout."""
        reward, is_record = rollout.reward, rollout.verdict.is_record
        returns = discounted_returns(self.discounted_return, reward, rollout.episode_start, self._gamma)
        return_rms = self.return_rms.update(returns[..., None])
        if is_record.any():
            returns = discounted_returns(
                self.discounted_return, reward * ~is_record, rollout.episode_start, self._gamma
            )
        else:
            self.return_rms = return_rms
        self.discounted_return = returns[-1]
        return rollout._replace(reward=scale_rewards(reward, return_rms))

    def save(self) -> dict[str, Array]:
        return save_attributes(self, _CHECKPOINTED)

    def restore(self, saved: Mapping[str, Array]) -> None:
        restore_attributes(self, _CHECKPOINTED, saved)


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
