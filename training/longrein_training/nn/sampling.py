"""Turns an actor's outputs and noise into a raw action. Workers use this, so it imports no JAX."""

import math

from longrein_base.arrays import AnyArray

LOG_STD_LIMITS = (-10.0, 2.0)
MIN_SOFTPLUS_STD = 0.001


def add_noise(dist_params: AnyArray, noise: AnyArray) -> AnyArray:
    return dist_params + noise


def add_scaled_noise(dist_params: AnyArray, noise: AnyArray) -> AnyArray:
    """Sample from outputs that are a mean, and then a log standard deviation."""
    size = noise.shape[-1]
    mean, log_std = dist_params[..., :size], dist_params[..., size:].clip(*LOG_STD_LIMITS)
    return mean + math.e**log_std * noise


def mean_and_softplus_std(dist_params: AnyArray) -> tuple[AnyArray, AnyArray]:
    """Read outputs that are a mean, and then a number whose softplus is the standard deviation."""
    size, xp = dist_params.shape[-1] // 2, dist_params.__array_namespace__()
    return dist_params[..., :size], xp.logaddexp(dist_params[..., size:], 0) + MIN_SOFTPLUS_STD


def add_softplus_noise(dist_params: AnyArray, noise: AnyArray) -> AnyArray:
    mean, std = mean_and_softplus_std(dist_params)
    return mean + std * noise
