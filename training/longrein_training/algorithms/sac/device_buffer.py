"""Keeps the replay buffer on a device, for a learner or environments that are there."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from longrein_base.arrays import Array
from longrein_training.algorithms.sac.buffer import ReplayBuffer

_MOST_OF_A_DEVICE = 1 / 8  # The largest share of a device's memory, which other trials may need too.


class DeviceReplayBuffer(ReplayBuffer):
    """Gives the same samples and checkpoint as a buffer on the host. Only indices are copied to the device."""

    def __init__(self, capacity: int, row_width: int) -> None:
        self.rows: Any = jnp.zeros((capacity, row_width), jnp.float32)
        self.added = 0

    def _write(self, places: Array, columns: tuple[Array, ...]) -> None:
        self.rows = _scatter(self.rows, places, columns)


def replay_buffer(capacity: int, row_width: int, envs_on_device: bool, has_images: bool = False) -> ReplayBuffer:
    """Make a replay buffer. It stays on the host if it would crowd the device, or if it refers to images there."""
    device_bytes = (jax.devices()[0].memory_stats() or {}).get("bytes_limit", math.inf)  # A CPU gives no statistics.
    fits = 4 * capacity * row_width <= _MOST_OF_A_DEVICE * device_bytes
    on_device = fits and not has_images and (envs_on_device or jax.default_backend() != "cpu")
    return (DeviceReplayBuffer if on_device else ReplayBuffer)(capacity, row_width)


@partial(jax.jit, donate_argnums=0)
def _scatter(rows: jax.Array, places: jax.Array, columns: tuple[jax.Array, ...]) -> jax.Array:
    new_rows = jnp.concatenate(columns, -1, dtype=rows.dtype).reshape(len(places), -1)
    return rows.at[places].set(new_rows, mode="drop")
