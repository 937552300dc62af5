"""How an observation is stored: as one flat row, for speed.

A row holds the newest step's groups side by side, and then what the networks read of the earlier steps. An image takes
one column, which holds the id of its frame in a `FrameStore`.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from longrein_base.arrays import AnyArray, Array
from longrein_policy.inputs import Input
from longrein_training.anywhere import is_on_device, namespace


class Selection(NamedTuple):
    """The part of an observation that one network reads."""

    groups: tuple[Input, ...]
    with_noise: bool = False  # Whether it reads the noisy copy of each group that has one.
    with_history: bool = False
    first_features: int | None = None


class Layout:
    def __init__(
        self, groups: Sequence[Input], noisy: Sequence[Input], history: int, selections: Sequence[Selection]
    ) -> None:
        """Lay out a row. An environment gives the `noisy` groups a second time, with noise, after all `groups`."""
        self.groups, self.noisy, self.history = tuple(groups), tuple(noisy), history
        stored = self.groups + self.noisy
        widths = [1 if group.image else group.width for group in stored]
        self._columns = [np.arange(end - width, end) for end, width in zip(accumulate(widths), widths, strict=True)]
        self.step_width = sum(widths)
        self.images = {int(at[0]): group for group, at in zip(stored, self._columns, strict=True) if group.image}

        self._kept = np.unique(np.concatenate([self._in_step(one) for one in selections if one.with_history]))
        self.past_width = (history - 1) * len(self._kept)
        self.width = self.step_width + self.past_width
        # As int32, since JAX confuses the types of an int64 array that programs with and without float64 share.
        self._next_past = self._over_time(self._kept)[len(self._kept) :].astype(np.int32)

        # Each of these has an entry for every column of a row.
        self.origins = np.concatenate([np.arange(self.step_width), np.tile(self._kept, history - 1)])
        self.ages = np.repeat([0, *range(history - 1, 0, -1)], [self.step_width] + [len(self._kept)] * (history - 1))
        self.is_image = np.isin(self.origins, list(self.images))
        self.is_one_hot = np.repeat([bool(group.categories) for group in stored], widths)[self.origins]
        self.sizes = np.repeat([group.size if group.image else 1 for group in stored], widths)[self.origins]

        # Where each column of the newest step starts, in an observation as the environment gives it.
        self.step_starts = (np.cumsum(self.sizes) - self.sizes)[: self.step_width]
        # The bytes of all frames that one row names.
        self.frame_bytes = sum(self.images[origin].nbytes for origin in self.origins[self.is_image].tolist())

    def columns(self, selection: Selection) -> Array:
        """Give the columns of a row that a selection reads, with the oldest step first, as a policy stacks them."""
        columns = self._in_step(selection)
        return self._over_time(columns) if selection.with_history else columns

    def row(self, newest: AnyArray, past: AnyArray, episode_start: AnyArray) -> AnyArray:
        """Join the newest step and the earlier ones to rows [env, width]. An episode's first step fills its history."""
        if self.history == 1:
            return newest
        return self._with_newest_repeated(newest.__array_namespace__().concat([newest, past], axis=1), episode_start)

    def following(self, rows: Array, newest: Array, episode_start: Array) -> Array:
        """Give the rows to act on after these, where a new episode may have begun."""
        return self.row(newest, self.next_past(rows), episode_start) if self.history > 1 else newest

    def fill_history(self, rows: Array, done: Array) -> None:
        """Write the earlier steps into rows [time, env, width], of which the first is whole."""
        for earlier, later, episode_start in zip(rows, rows[1:], done, strict=False):
            later[:, self.step_width :] = self.next_past(earlier)
            self._with_newest_repeated(later, episode_start)

    def next_past(self, rows: AnyArray) -> AnyArray:
        """Give the earlier steps [..., past_width] of the rows that follow these."""
        return rows.take(self._next_past, -1)

    def next_rows(self, rows: AnyArray, next_steps: AnyArray) -> AnyArray:
        """Give the rows that follow these within their episodes."""
        if self.history == 1:
            return next_steps
        return rows.__array_namespace__().concat([next_steps, self.next_past(rows)], axis=-1)

    def _with_newest_repeated(self, rows: AnyArray, episode_start: AnyArray) -> AnyArray:
        """Fill the history of each row that starts an episode. NumPy's rows change in place, which is twice as fast."""
        if is_on_device(rows):
            return namespace(rows).where(episode_start[:, None], rows[:, self.origins.astype(np.int32)], rows)
        rows[episode_start] = rows[episode_start].take(self.origins, 1)
        return rows

    def _in_step(self, selection: Selection) -> Array:
        offered = self.groups + self.noisy if selection.with_noise else self.groups
        by_name = {group.name: columns for group, columns in zip(offered, self._columns, strict=False)}
        return np.concatenate([by_name[group.name] for group in selection.groups])[: selection.first_features]

    def _over_time(self, columns: Array) -> Array:
        oldest = self.step_width + np.searchsorted(self._kept, columns)
        earlier = [oldest + age * len(self._kept) for age in range(self.history - 1)]
        return np.concatenate([*earlier, columns])
