"""The row that training keeps for each observation: the environment's frame, then what is kept of earlier frames."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from longrein_base.arrays import AnyArray, Array
from longrein_policy.inputs import Input


@dataclass(frozen=True, eq=False)
class ObsLayout:
    frame_width: int
    history: int
    kept: Array  # The columns of a frame that later rows hold, in rising order.
    images: Mapping[int, Input]  # By their column of a frame, which holds a number: see rollout/frames.py.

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

    @cached_property
    def is_image(self) -> Array:
        """For each column of a row."""
        return np.isin(self.frame_columns, list(self.images))

    @cached_property
    def features(self) -> Array:
        """How many features each column of a row stands for."""
        return np.array([self.images[at].size if at in self.images else 1 for at in self.frame_columns.tolist()])

    def starts(self, columns: Array) -> Array:
        """Where each of these columns begins among the features that they stand for."""
        return np.cumsum(self.features[columns]) - self.features[columns]

    def with_pixels(self, values: AnyArray, columns: Array, pixels: Callable[[int, AnyArray], AnyArray]) -> AnyArray:
        """`values` are these columns of rows. `pixels` takes an image's column and its values, and replaces them."""
        parts: list[AnyArray] = []
        start = 0
        for place in np.flatnonzero(self.is_image[columns]).tolist():
            parts += [values[..., start:place], pixels(int(columns[place]), values[..., place])]
            start = place + 1
        return values.__array_namespace__().concat([*parts, values[..., start:]], axis=-1) if parts else values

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
