"""The frames of images, each kept once and in its own type. In rollouts and buffers, an id stands for a frame."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from longrein_base.arrays import AnyArray, Array
from longrein_training.obs.layout import Layout
from longrein_training.settings.schema import Settings

_IDS = 2**24  # A row's float32 holds whole numbers up to here, and then the ids start again.
_BLOCK_BYTES = 2**24  # Frames are saved and restored in blocks, so that neither needs a second copy.


class Frames(NamedTuple):
    """A ring of frames, in which the host or a compiled function can look up ids."""

    pixels: dict[int, Any]  # [index, pixel] for each image, by its column in the newest step.
    newest_id: Any
    newest_index: Any

    def look_up(self, image: int, ids: AnyArray) -> AnyArray:
        """Give [..., pixel] for the ids [...] of one image."""
        ring, ages = self.pixels[image], (self.newest_id - ids.astype(np.int32)) % _IDS
        return ring.take((self.newest_index - ages) % len(ring), 0, mode="clip")


NO_FRAMES = Frames({}, None, None)


class FrameStore:
    """Keeps the latest frames, for as long as a history or a replay buffer needs them. It may have no image to keep."""

    def __init__(self, layout: Layout, settings: Settings) -> None:
        self._layout, algorithm = layout, settings.algorithm
        # A step that ends an episode adds two frames.
        self._kept = algorithm.buffer_size + 2 * settings.num_envs * (layout.history + algorithm.n_step_lag + 1)
        self.capacity = self._kept + 2 * settings.iteration_steps
        # The system commits their pages as they are written.
        self._pixels = {at: np.zeros((self.capacity, image.size), image.image) for at, image in layout.images.items()}
        sizes = layout.sizes[: layout.step_width]
        self._starts = np.cumsum(sizes) - sizes  # Of each column, in an observation as the environment gives it.
        self.added = 0

    @property
    def is_used(self) -> bool:
        return bool(self._pixels)

    @property
    def frames(self) -> Frames:
        if not self._pixels:
            return NO_FRAMES
        return Frames(self._pixels, np.int32((self.added - 1) % _IDS), np.int32((self.added - 1) % self.capacity))

    def add(self, obs: Array) -> Array:
        """Store the images of observations [env, features], and give the observations with ids in their place."""
        if not self._pixels:
            return obs
        counts, steps = self.added + np.arange(len(obs)), obs.take(self._starts, 1)
        for column, ring in self._pixels.items():
            start = self._starts[column]
            ring[counts % self.capacity] = obs[:, start : start + ring.shape[1]]
            steps[:, column] = counts % _IDS
        self.added += len(obs)
        return steps

    def has_lost(self, rows: Array) -> Array:
        """Tell which rows hold a frame that is gone. An episode has one frame more than steps, so a buffer's may."""
        ages = (self.added - 1 - rows[..., self._layout.is_image].astype(np.int64)) % _IDS
        return ages.max(-1) >= self._kept

    def gather(self, rows: Array) -> Frames:
        """Copy out the frames of these rows alone, for a device. The ids in `rows` are changed to match."""
        gathered, counts = {}, np.zeros(rows.shape, np.float32)
        for image in self._pixels:
            columns = self._layout.origins == image
            ids = rows[..., columns]
            gathered[image] = self.frames.look_up(image, ids).reshape(ids.size, -1)
            counts[..., columns] = np.arange(ids.size).reshape(ids.shape)
        rows[..., self._layout.is_image] = counts[..., self._layout.is_image]
        last = np.int32(_IDS - 1)  # Each id is then its own index.
        return Frames(gathered, last, last)

    def save(self, added: int) -> dict[str, Array]:
        """Give the frames that were still needed when that many had been added, named by column and first count."""
        blocks = {}
        for column, ring in self._pixels.items():
            count, most = max(added - self._kept, 0), max(1, _BLOCK_BYTES // ring[0].nbytes)
            while count < added:
                block = ring[count % self.capacity :][: min(most, added - count)]
                blocks[f"{column}/{count}"] = block
                count += len(block)
        return blocks

    def restore(self, saved: Mapping[str, Array]) -> None:
        for name, block in saved.items():
            column, first = map(int, name.split("/"))
            self._pixels[column][(first + np.arange(len(block))) % self.capacity] = block
