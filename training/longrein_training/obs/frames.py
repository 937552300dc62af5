"""The frames of images, each kept once and in its own type. In rollouts and buffers, an id stands for a frame."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from longrein_base.arrays import AnyArray, Array
from longrein_training.obs.layout import Layout
from longrein_training.settings.schema import Settings

_IDS = 2**24  # A row's float32 holds whole numbers up to here, and then the ids start again.
_BLOCK_BYTES = 2**24  # Frames are saved and restored in blocks, so that neither needs a second copy.
_NO_IDS = np.zeros(0)
Pixels = dict[int, Array]  # [frame, pixel] for each image, by its column in the newest step.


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

    def __init__(self, layout: Layout, kept: int, capacity: int) -> None:
        self._layout, self._kept, self.capacity = layout, kept, capacity
        # The system commits their pages as they are written.
        self._pixels = {at: np.zeros((capacity, image.size), image.image) for at, image in layout.images.items()}
        self.added = 0

    @classmethod
    def of_trial(cls, layout: Layout, settings: Settings) -> Self:
        algorithm = settings.algorithm
        # A step that ends an episode adds two frames.
        kept = algorithm.buffer_size + 2 * settings.num_envs * (layout.history + algorithm.n_step_lag + 1)
        return cls(layout, kept, kept + 2 * settings.iteration_steps)

    @classmethod
    def of_rollout(cls, layout: Layout, lent: Pixels, steps: int) -> Self:
        """Make a shard's store for one rollout of so many steps, which begins with the frames from `lend`."""
        count = max(map(len, lent.values()), default=0)
        store = cls(layout, count + 2 * steps, count + 2 * steps)
        for column, pixels in lent.items():
            store._pixels[column][:count] = pixels
        store.added = count
        return store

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
        counts, steps = self.added + np.arange(len(obs)), obs.take(self._layout.step_starts, 1)
        for column, ring in self._pixels.items():
            start = self._layout.step_starts[column]
            ring[counts % self.capacity] = obs[:, start : start + ring.shape[1]]
            steps[:, column] = counts % _IDS
        self.added += len(obs)
        return steps

    def since(self, count: int) -> Pixels:
        """Give the frames of a rollout's store, without the first so many."""
        return {column: ring[count : self.added] for column, ring in self._pixels.items()}

    def lend(self, rows: Array) -> tuple[Array, Array, Pixels]:
        """Give a shard the frames of its rows: the rows with ids that count from 0, the ids here, and the frames."""
        if not self._pixels:
            return rows, _NO_IDS, {}
        rows, is_image = rows.copy(), self._layout.is_image
        ids, rows[:, is_image] = np.unique(rows[:, is_image], return_inverse=True)
        return rows, ids, {column: self.frames.look_up(column, ids) for column in self._pixels}

    def take_back(self, lent_ids: Sequence[Array], new: Sequence[Pixels], done: Array, rows: Iterable[Array]) -> None:
        """Store the new frames of each shard's rollout, and change the shards' ids in `rows` [..., env, width] to ours.

        They are stored in the order of time, as if one process had added them.
        """
        is_added = np.stack([np.ones_like(done), done], 1)  # [time, (next observation, new episode's first), env]
        counts = self.added + is_added.cumsum().reshape(is_added.shape) - 1
        our_ids = []
        by_shard = np.split(counts, len(new), -1), np.split(is_added, len(new), -1)
        for lent, frames, shard_counts, is_shards in zip(lent_ids, new, *by_shard, strict=True):
            added = shard_counts[is_shards]
            for column, ring in self._pixels.items():
                ring[added % self.capacity] = frames[column]
            our_ids.append(np.concatenate([lent, added % _IDS]))
        self.added += int(is_added.sum())

        offsets = np.cumsum([0, *map(len, our_ids[:-1])]).repeat(done.shape[1] // len(new))[:, None]
        for array in rows:
            is_image = self._layout.is_image[: array.shape[-1]]
            array[..., is_image] = np.concatenate(our_ids)[array[..., is_image].astype(np.int64) + offsets]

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

    def save(self) -> dict[str, Array]:
        """Give the frames that are still needed, named by column and first count."""
        blocks, added = {}, self.added
        for column, ring in self._pixels.items():
            count, most = max(added - self._kept, 0), max(1, _BLOCK_BYTES // ring[0].nbytes)
            while count < added:
                block = ring[count % self.capacity :][: min(most, added - count)]
                blocks[f"{column}/{count}"] = block
                count += len(block)
        return blocks

    def restore(self, saved: Mapping[str, Array], added: int) -> None:
        self.added = added
        for name, block in saved.items():
            column, first = map(int, name.split("/"))
            self._pixels[column][(first + np.arange(len(block))) % self.capacity] = block
