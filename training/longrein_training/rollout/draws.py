"""Random numbers for a rollout, drawn where it lies. A device's follow from one key of the iteration's generator."""

from collections.abc import Callable
from functools import cache
from typing import Any

import jax
import numpy as np

from longrein_base.arrays import Array
from longrein_training.devices import Devices


class DeviceGenerator:
    """Stands in for NumPy's generator, and draws on the device."""

    def __init__(self, rng: np.random.Generator, devices: Devices) -> None:
        self._rng, self._devices = rng, devices

    def standard_normal(self, size: tuple[int, ...], dtype: Any) -> jax.Array:
        """Draw an array [time, env, ...]."""
        return _compiled(jax.random.normal, self._devices.sharding(1))(self._key(), size, dtype)

    def permutations(self, shape: tuple[int, ...]) -> jax.Array:
        return _compiled(_sorted_bits, self._devices.sharding(None))(self._key(), shape, np.uint32)

    def _key(self) -> Array:
        return self._rng.integers(2**32, size=2, dtype=np.uint32)


Generator = np.random.Generator | DeviceGenerator


def permutations(rng: Generator, shape: tuple[int, ...]) -> Any:
    """Draw an array whose last axis holds permutations."""
    if isinstance(rng, DeviceGenerator):
        return rng.permutations(shape)
    return np.array([rng.permutation(shape[-1]) for _ in np.ndindex(shape[:-1])], np.int32).reshape(shape)


@cache
def _compiled(draw: Callable[..., jax.Array], sharding: Any) -> Callable[..., jax.Array]:
    """Compile a draw whose result lies so. To spread it over devices afterwards, JAX would go through the host."""
    return jax.jit(draw, static_argnums=(1, 2), out_shardings=sharding)


def _sorted_bits(key: Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    return jax.random.bits(key, shape, dtype).argsort()  # `jax.random.permutation` would sort again, for rare ties.
