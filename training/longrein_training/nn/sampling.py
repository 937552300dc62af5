"""Turns an actor's outputs and noise into a raw action. Workers use this, so it imports no JAX."""

import math

from longrein_base.arrays import AnyArray

LOG_STD_LIMITS = (-10.0, 2.0)


def add_noise(dist_params: AnyArray, noise: AnyArray) -> AnyArray:
    return dist_params + noise


def add_scaled_noise(dist_params: AnyArray, noise: AnyArray) -> AnyArray:
    """Sample from outputs that are a mean, and then a log standard deviation."""
    size = noise.shape[-1]
    mean, log_std = dist_params[..., :size], dist_params[..., size:].clip(*LOG_STD_LIMITS)
    return mean + math.e**log_std * noise
