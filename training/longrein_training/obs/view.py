"""From stored observations to what a network takes. It works on NumPy's arrays and within a compiled function."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from longrein_base.arrays import AnyArray, Array
from longrein_policy.images import image_layout
from longrein_policy.inputs import Input, Normalizer
from longrein_training.obs.frames import NO_FRAMES, Frames
from longrein_training.obs.layout import Layout, Selection


class Observations(NamedTuple):
    """Stored observations, with all that a `View` needs to encode them."""

    rows: Any  # [..., width]
    stats: Any  # [(mean, standard deviation), width], from the normaliser.
    frames: Frames = NO_FRAMES
    shift: Any = None  # [batch, (down, right)]: how far each image is moved, as a share of its sides.

    def at(self, index: Any) -> "Observations":
        return self._replace(rows=self.rows[index])


class View:
    """What one network reads of an observation."""

    def __init__(self, layout: Layout, selection: Selection, clip: float | None = None) -> None:
        self.layout, self.groups, self.clip = layout, selection.groups, clip
        self.columns = layout.columns(selection)
        self.sizes = layout.sizes[self.columns]  # How many features each column stands for.
        self.starts = np.cumsum(self.sizes) - self.sizes
        self.width = int(self.sizes.sum())
        is_image = layout.is_image[self.columns]
        self.has_images = bool(is_image.any())
        breaks = (np.diff(self.columns) != 1) | is_image[1:] | is_image[:-1]
        self._runs = [
            slice(int(run[0]), int(run[-1]) + 1) for run in np.split(self.columns, np.flatnonzero(breaks) + 1)
        ]

    def encode(self, obs: Observations) -> Any:
        """Give the network's input [..., width]: the groups over their history, as pixels or numbers, standardised."""
        parts = []
        for run, values in self._parts(obs.rows, obs.frames, obs.shift):
            standard = (values - obs.stats[0, run]) / obs.stats[1, run]
            parts.append(standard.clip(-self.clip, self.clip) if self.clip else standard)
        return parts[0].__array_namespace__().concat(parts, axis=-1)

    def raw(self, rows: Array, frames: Frames) -> Array:
        """Give the same features before standardising, as a policy file takes them."""
        if not self.has_images:
            return rows.take(self.columns, -1)
        return np.concatenate([values for _, values in self._parts(rows, frames, None)], -1, dtype=np.float32)

    def normalizer(self, stats: Array) -> Normalizer:
        """Give the standardising of `encode` as a policy file holds it."""
        mean, std = np.repeat(stats[:, self.columns], self.sizes, 1)
        return Normalizer(mean, std, self.clip)

    def images(self) -> Iterator[tuple[Input, list[int]]]:
        """Give each image, with the features at which its frames start."""
        for column, image in self.layout.images.items():
            if starts := self.starts[self.layout.origins[self.columns] == column].tolist():
                yield image, starts

    def _parts(self, rows: AnyArray, frames: Frames, shift: AnyArray | None) -> Iterator[tuple[slice, AnyArray]]:
        """Give each run of neighbouring columns with its values. An image is a run of its own."""
        for run in self._runs:
            origin = int(self.layout.origins[run.start])
            if image := self.layout.images.get(origin):
                pixels = frames.look_up(origin, rows[..., run.start])
                yield run, pixels if shift is None else shifted(pixels, image.shape, shift)
            else:
                yield run, rows[..., run]


def shifted(pixels: AnyArray, stored_shape: tuple[int, ...], shift: AnyArray) -> AnyArray:
    """Move each frame of `pixels` [batch, pixel], and fill the gap with its edge (Kostrikov et al., 2020)."""
    (height, width, channels), channels_first = image_layout(stored_shape)
    # With the channels folded into the axes around these two, both layouts are one case.
    shape = (channels, height, width, 1) if channels_first else (1, height, width, channels)
    moves = (shift * np.array([height, width], np.float32)).round().astype(np.int32)
    rows = (np.arange(height) - moves[:, :1]).clip(0, height - 1)
    columns = (np.arange(width) - moves[:, 1:]).clip(0, width - 1)
    each = np.arange(len(pixels))[:, None]
    moved = pixels.reshape(-1, *shape)[each, :, rows][each, :, :, columns]  # Each index moves its axis to the front.
    return moved.transpose(0, 3, 2, 1, 4).reshape(pixels.shape)
