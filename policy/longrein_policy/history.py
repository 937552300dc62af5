"""Stack a history: the network gets the features of the last few observations side by side, oldest first.

An episode's first observation fills every slot.
"""

import numpy as np

from longrein_base.arrays import Array

MAX_HISTORY = 100


def stack_episode(features: Array, history: int) -> Array:
    """Stack the history at each step of one episode: [time, width] -> [time, history * width]."""
    times = np.arange(len(features))[:, None] + np.arange(1 - history, 1)
    return features[np.maximum(times, 0)].reshape(len(features), history * features.shape[1])


def stack_history(features: Array, past: Array) -> tuple[Array, Array]:
    """Append one observation's features to the history, and return the stack and the next `past`.

    `past` holds the earlier observations' features, then a flag that is 0 at an episode's start.
    """
    width = features.shape[-1]
    earlier, has_begun = past[..., :-1], past[..., -1:] != 0
    if np.count_nonzero(has_begun) < has_begun.size:
        earlier = np.where(has_begun, earlier, np.tile(features, earlier.shape[-1] // width))
    stacked = np.concatenate([earlier, features], -1)
    return stacked, np.concatenate([stacked[..., width:], np.ones(has_begun.shape, past.dtype)], -1)
