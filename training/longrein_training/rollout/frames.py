"""Images, each kept once and in its own type. In rollouts, histories and buffers, a frame's number stands for it."""

from collections.abc import Mapping

import numpy as np

from longrein_base.arrays import Array
from longrein_training.envs.interface import Step
from longrein_training.trial_spec import TrialSpec

_NUMBERS = 2**24  # A row's float32 holds whole numbers up to here, and then they start again.
_BLOCK_BYTES = 2**24  # Saved and restored in blocks, so that neither needs a second copy.
Frames = dict[int, Array]  # [place, pixels] for each image, by its column of a frame.


class FrameStore:
    """A ring of the latest frames. The images of one observation share a number."""

    def __init__(self, trial: TrialSpec) -> None:
        self._layout, self._kept, self._capacity = trial.layout, trial.kept_frames, trial.frame_capacity
        # The system commits their pages as they are written.
        self.frames: Frames = {
            column: np.zeros((self._capacity, image.size), image.image) for column, image in self._layout.images.items()
        }
        self.added = 0
        self._starts = self._layout.starts(np.arange(self._layout.frame_width))  # In a source's row.

    def add(self, obs: Array) -> Array:
        """Observations [env, features] as a source gives them, with numbers in place of their images."""
        numbers, rows = self.added + np.arange(len(obs)), obs.take(self._starts, 1)
        for column, frames in self.frames.items():
            start = self._starts[column]
            frames[numbers % self._capacity] = obs[:, start : start + frames.shape[1]]
            rows[:, column] = numbers % _NUMBERS
        self.added += len(obs)
        return rows

    def add_step(self, step: Step) -> Step:
        next_obs = self.add(step.next_obs)
        obs = next_obs.copy()
        obs[step.done] = self.add(step.obs[step.done])
        return step._replace(next_obs=next_obs, obs=obs)

    def pixels(self, column: int, numbers: Array) -> Array:
        """[..., pixels] for the numbers in that column of rows."""
        return self.frames[self._layout.frame_columns[column]].take(self._places(numbers), 0)

    def has_lost(self, numbers: Array) -> Array:
        """Each episode has a frame more than steps, so a full replay buffer's oldest rows outlive their frames."""
        return self._ages(numbers) >= self._kept

    def with_places(self, rows: Array) -> Array:
        """With places in `frames` for numbers, as compiled code wants them."""
        rows = rows.copy()
        rows[..., self._layout.is_image] = self._places(rows[..., self._layout.is_image])
        return rows

    def save(self, added: int) -> dict[str, Array]:
        """The frames that were still needed when that many had been added, named by column and first number."""
        blocks = {}
        for column, frames in self.frames.items():
            number, most = max(added - self._kept, 0), max(1, _BLOCK_BYTES // frames[0].nbytes)
            while number < added:
                block = frames[number % self._capacity :][: min(most, added - number)]
                blocks[f"{column}/{number}"] = block
                number += len(block)
        return blocks

    def restore(self, saved: Mapping[str, Array]) -> None:
        for name, block in saved.items():
            column, first = map(int, name.split("/"))
            self.frames[column][(first + np.arange(len(block))) % self._capacity] = block

    def _ages(self, numbers: Array) -> Array:
        return (self.added - 1 - numbers.astype(np.int64)) % _NUMBERS

    def _places(self, numbers: Array) -> Array:
        return (self.added - 1 - self._ages(numbers)) % self._capacity
