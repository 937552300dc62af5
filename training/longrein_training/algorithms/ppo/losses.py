"""PPO's advantages and losses, as pure functions."""

from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array

_MAX_LOG_RATIO = 20  # Keeps a stray sample from overflowing.
_LEAST_STD = 0.3  # The lowest divisor for a minibatch's advantages, as a share of their usual deviation.
_MAX_IMPORTANCE = 2  # Keeps a few samples from deciding a gradient.


class Steps(Protocol):
    """Has the outcomes [time, env] of consecutive steps, as a `Rollout` does."""

    @property
    def reward(self) -> Any: ...
    @property
    def terminated(self) -> Any: ...
    @property
    def done(self) -> Any: ...
    @property
    def weight(self) -> Any: ...


def gae(rollout: Steps, value: Array, next_value: Array, gamma: float, gae_lambda: float) -> Array:
    """Estimate advantages [time, env] by generalised advantage estimation.

    A time limit bootstraps from the observation that it cut off, and a true end does not. A step of weight 0 adds
    nothing, so the one before it bootstraps too.
    """
    target = rollout.reward + gamma * jnp.where(rollout.terminated, 0, next_value)
    delta = rollout.weight * (target - value)

    def step_back(next_advantage: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        delta, done = step
        advantage = delta + gamma * gae_lambda * jnp.where(done, 0, next_advantage)
        return advantage, advantage

    _, advantages = jax.lax.scan(step_back, jnp.zeros_like(delta[0]), (delta, rollout.done), reverse=True)
    return advantages


def standardize(advantage: Array, usual_variance: Array | float) -> Array:
    """Standardise a minibatch's advantages. One that misses a rare prize is not scaled up to outweigh those with it."""
    std = jnp.maximum(advantage.std(), _LEAST_STD * jnp.sqrt(usual_variance))
    return (advantage - advantage.mean()) / (std + 1e-8)


def importance_weight(log_ratio: Array) -> Array:
    return jnp.minimum(jnp.exp(log_ratio), _MAX_IMPORTANCE)


def policy_loss(log_ratio: Array, advantage: Array, clip: float) -> tuple[Array, Array]:
    """Give the clipped surrogate loss, and an estimate of the KL divergence from the old policy."""
    log_ratio = jnp.minimum(log_ratio, _MAX_LOG_RATIO)
    ratio = jnp.exp(log_ratio)
    unclipped = ratio * advantage
    clipped = ratio.clip(1 - clip, 1 + clip) * advantage
    approx_kl = (ratio - 1 - log_ratio).mean()
    return -jnp.minimum(unclipped, clipped).mean(), approx_kl


def value_loss(value: Array, returns: Array, weight: Array) -> Array:
    return 0.5 * (weight * jnp.square(value - returns)).mean()
