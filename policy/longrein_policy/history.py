"""Observation history: the network gets the last few frames side by side, oldest first.

A frame is the features of one observation. An episode's first frame fills every slot.
"""

import numpy as np

from longrein_base.arrays import Array

MAX_HISTORY = 100


def stack_episode(frames: Array, history: int) -> Array:
    """What the network gets at each step of one episode: [time, width] -> [time, history * width]."""
    times = np.arange(len(frames))[:, None] + np.arange(1 - history, 1)
    return frames[np.maximum(times, 0)].reshape(len(frames), history * frames.shape[1])


def stack_history(frame: Array, past: Array) -> tuple[Array, Array]:
    """The stacked frames, and the next `past`: the earlier frames, then a flag that is 0 at an episode's start."""
    width, earlier, has_begun = frame.shape[-1], past[..., :-1], past[..., -1:] != 0
    earlier = np.where(has_begun, earlier, np.tile(frame, earlier.shape[-1] // width))
    stacked = np.concatenate([earlier, frame], -1)
    return stacked, np.concatenate([stacked[..., width:], np.ones_like(past[..., -1:])], -1)
