"""The row that training keeps for each observation: the environment's frame, then what is kept of earlier frames."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from longrein_policy.layers import Array
from longrein_training.envs.interface import AnyArray


@dataclass(frozen=True, eq=False)
class ObsLayout:
    frame_width: int
    history: int
    kept: Array  # The columns of a frame that later rows hold, in rising order.

    @property
    def past_width(self) -> int:
        return (self.history - 1) * len(self.kept)

    @property
    def width(self) -> int:
        return self.frame_width + self.past_width

    @cached_property
    def frame_columns(self) -> Array:
        """For each column of a row, the column of a frame that it came from."""
        return np.concatenate([np.arange(self.frame_width), np.tile(self.kept, self.history - 1)])

    def over_time(self, columns: Array) -> Array:
        """Where a row has these columns of every frame, oldest first, as a policy stacks them."""
        places = self.frame_width + np.searchsorted(self.kept, columns)
        return np.concatenate([*(places + age * len(self.kept) for age in range(self.history - 1)), columns])

    def row(self, frame: AnyArray, past: AnyArray, episode_start: AnyArray) -> AnyArray:
        """[env, width]. An episode's first frame stands for the earlier ones."""
        if self.history == 1:
            return frame
        xp = frame.__array_namespace__()
        first = frame[:, self.frame_columns[self.frame_width :]]
        return xp.concat([frame, xp.where(episode_start[:, None], first, past)], axis=1)

    def next_past(self, row: AnyArray) -> AnyArray:
        """[..., past_width], for the row after this one."""
        return row[..., self._shifted]

    @cached_property
    def _shifted(self) -> Array:
        return self.over_time(self.kept)[len(self.kept) :]
