"""The frames of sampled transitions, gathered on the host so that the whole store never goes to the device."""

import numpy as np

from longrein_base.arrays import Array
from longrein_training.obs_layout import ObsLayout
from longrein_training.rollout.frames import Frames, FrameStore

_BYTES_PER_CALL = 2**25


def most_batches(layout: ObsLayout, batch: int) -> int:
    """For one call of the compiled update."""
    images = (layout.images[column] for column in layout.frame_columns[layout.is_image].tolist())
    return max(1, _BYTES_PER_CALL // (2 * batch * sum(image.nbytes for image in images)))


def gather_frames(rng: np.random.Generator, rows: Array, layout: ObsLayout, store: FrameStore) -> Frames:
    """In `rows` [batches, batch, row width], each frame's number is replaced by its place in the result."""
    sources = np.tile(layout.frame_columns, 2)  # Of `obs` and `next_obs`, with which a row begins.
    is_lost = store.has_lost(rows[..., np.flatnonzero(np.tile(layout.is_image, 2))]).any(-1)
    if not is_lost.all():
        rows[is_lost] = rng.choice(rows[~is_lost], is_lost.sum())
    frames = {}
    for source, image in layout.images.items():
        columns = np.flatnonzero(sources == source)
        numbers = rows[..., columns]
        frames[source] = store.pixels(source, numbers).reshape(-1, image.size)
        rows[..., columns] = np.arange(numbers.size).reshape(numbers.shape)
    return frames
