"""Action distributions. `dist_params` is the actor's output, and the policy's head maps a `raw_action` to the action.

Noise is drawn ahead of a rollout. `sample` only combines the two, so it works on the host and on the device.
"""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from longrein_base.arrays import Array
from longrein_policy.heads import ChoiceHead, Head
from longrein_training.nn.modules import Params
from longrein_training.nn.sampling import (
    LOG_STD_LIMITS,
    add_noise,
    add_scaled_noise,
    add_softplus_noise,
    mean_and_softplus_std,
)


@dataclass(frozen=True)
class Gaussian:
    """A Gaussian whose mean the actor gives. Its standard deviation is a parameter, the same for any observation."""

    size: int
    sample = staticmethod(add_noise)

    def init_params(self, std: float) -> Params:
        return {"log_std": np.full(self.size, np.log(std), np.float32)}

    def noise(self, rng: Any, params: Params, shape: tuple[int, ...]) -> Array:
        draws = rng.standard_normal((*shape, self.size), np.float32)
        xp = draws.__array_namespace__()
        return draws * xp.exp(xp.asarray(params["log_std"]))

    def log_prob(self, params: Params, mean: jax.Array, raw_action: jax.Array) -> jax.Array:
        """Give the log density without its constant, which cancels in a ratio."""
        log_std = params["log_std"]
        return -(0.5 * jnp.square((raw_action - mean) * jnp.exp(-log_std)) + log_std).sum(-1)

    def entropy(self, params: Params, mean: jax.Array) -> jax.Array:
        return (params["log_std"] + 0.5 * np.log(2 * np.pi * np.e)).sum()


@dataclass(frozen=True)
class Categorical:
    """Choices by the actor's logits. A raw action adds Gumbel noise, so its largest is a draw from their softmax."""

    head: ChoiceHead
    sample = staticmethod(add_noise)

    def init_params(self, std: float) -> Params:
        return {}

    def noise(self, rng: Any, params: Params, shape: tuple[int, ...]) -> Array:
        return rng.gumbel(size=(*shape, self.head.width)).astype(np.float32)

    def log_prob(self, params: Params, logits: jax.Array, raw_action: jax.Array) -> jax.Array:
        blocks = [raw_action[..., block] for block in self.head.blocks]
        chosen = [jax.nn.one_hot(block.argmax(-1), block.shape[-1], dtype=bool) for block in blocks]
        return jnp.where(jnp.concatenate(chosen, -1), self._log_softmax(logits), 0).sum(-1)

    def entropy(self, params: Params, logits: jax.Array) -> jax.Array:
        log_probs = self._log_softmax(logits)
        return -(jnp.exp(log_probs) * log_probs).sum(-1).mean()

    def _log_softmax(self, logits: jax.Array) -> jax.Array:
        return jnp.concatenate([jax.nn.log_softmax(logits[..., block]) for block in self.head.blocks], -1)


Distribution = Gaussian | Categorical


def distribution_for(head: Head) -> Distribution:
    return Categorical(head) if isinstance(head, ChoiceHead) else Gaussian(head.width)


@dataclass(frozen=True)
class TanhGaussian:
    """The tanh of a Gaussian, as Brax has it. The actor gives its mean, and then its deviation before a softplus."""

    size: int
    sample = staticmethod(add_softplus_noise)

    def noise(self, rng: Any, params: Params, shape: tuple[int, ...]) -> Array:
        return rng.standard_normal((*shape, self.size), np.float32)

    def log_prob(self, params: Params, dist_params: jax.Array, raw_action: jax.Array) -> jax.Array:
        """Give the log density without its constant and the tanh's Jacobian, which cancel in a ratio."""
        mean, std = mean_and_softplus_std(dist_params)
        return -(0.5 * jnp.square((raw_action - mean) / std) + jnp.log(std)).sum(-1)

    @staticmethod
    def noise_of(dist_params: jax.Array, raw_action: jax.Array) -> jax.Array:
        mean, std = mean_and_softplus_std(dist_params)
        return (raw_action - mean) / std

    @staticmethod
    def sampled_entropy(dist_params: jax.Array, noise: jax.Array) -> jax.Array:
        """Estimate the entropy after the tanh. Unlike a Gaussian's, it is highest at a finite deviation."""
        mean, std = mean_and_softplus_std(dist_params)
        of_gaussian = jnp.log(std) + 0.5 * math.log(2 * math.pi * math.e)
        return (of_gaussian + _log_tanh_slope(mean + std * noise)).sum(-1).mean()


class SquashedGaussian:
    """The tanh of a Gaussian. The actor gives its mean, and then its log standard deviation."""

    sample = staticmethod(add_scaled_noise)

    def action_and_log_prob(self, dist_params: jax.Array, noise: jax.Array) -> tuple[jax.Array, jax.Array]:
        mean, log_std = jnp.split(dist_params, 2, -1)
        log_std = log_std.clip(*LOG_STD_LIMITS)
        raw_action = mean + jnp.exp(log_std) * noise
        gaussian_log_prob = -0.5 * (jnp.square(noise) + math.log(2 * math.pi)) - log_std
        return jnp.tanh(raw_action), (gaussian_log_prob - _log_tanh_slope(raw_action)).sum(-1, keepdims=True)


def _log_tanh_slope(raw_action: jax.Array) -> jax.Array:
    """Give log(1 - tanh²), without cancellation."""
    return 2 * (math.log(2) - raw_action - jax.nn.softplus(-2 * raw_action))
