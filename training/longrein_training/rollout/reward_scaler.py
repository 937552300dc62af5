"""Scaling rewards by the spread of their discounted returns, so that their unit does not matter."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from longrein_base.arrays import Array
from longrein_training.anywhere import anywhere, namespace, when
from longrein_training.obs.statistics import RunningMeanStd
from longrein_training.rollout.episodes import discounted_returns
from longrein_training.state import restore_attributes, save_attributes

if TYPE_CHECKING:
    from longrein_training.rollout.collector import Rollout

_CHECKPOINTED = ("return_rms", "discounted_return")


class RewardScaler:
    def __init__(self, envs: int, gamma: float) -> None:
        self._gamma, self.return_rms = gamma, RunningMeanStd.create(1)
        self.discounted_return = np.zeros(envs)  # Of the episodes under way.

    def scale(self, rollout: "Rollout") -> "Rollout":
        arrays = rollout.reward, rollout.episode_start, rollout.verdict.is_record
        reward, self.return_rms, self.discounted_return = _scaled(
            *arrays, self.return_rms, self.discounted_return, gamma=self._gamma
        )
        return rollout._replace(reward=reward)

    def save(self) -> dict[str, Array]:
        return save_attributes(self, _CHECKPOINTED)

    def restore(self, saved: Mapping[str, Array]) -> None:
        restore_attributes(self, _CHECKPOINTED, saved)


@anywhere
def _scaled(
    reward: Array, episode_start: Array, is_record: Array, return_rms: RunningMeanStd, so_far: Array, *, gamma: float
) -> tuple[Array, RunningMeanStd, Array]:
    """Scale the rewards. A record may be a blow-up, or never come again, so it scales only its own rollout."""
    returns = discounted_returns(so_far, reward, episode_start, gamma)
    updated = return_rms.update(returns[..., None])

    def without_records() -> tuple[RunningMeanStd, Array]:
        return return_rms, discounted_returns(so_far, reward * ~is_record, episode_start, gamma)[-1]

    return scale_rewards(reward, updated), *when(is_record.any(), without_records, (updated, returns[-1]))


def scale_rewards(rewards: Array, return_rms: RunningMeanStd) -> Array:
    """Divide rewards by the standard deviation of the discounted return, or by a third of its mean if that is more."""
    xp = namespace(return_rms)
    scale = xp.maximum(xp.sqrt(return_rms.variance[0]), abs(return_rms.mean[0]) / 3)
    return (rewards / xp.where(scale, scale, 1)).astype(np.float32)
