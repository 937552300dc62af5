"""Action distributions. `dist_params` is the actor's output, and the policy's head maps a `raw_action` to the action.

Noise is drawn ahead of a rollout, in NumPy. `sample` only combines the two, so it works on the host and on the device.
"""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from longrein_base.arrays import Array
from longrein_policy.heads import ChoiceHead, Head
from longrein_training.nn.modules import Params
from longrein_training.nn.sampling import LOG_STD_LIMITS, add_noise, add_scaled_noise


@dataclass(frozen=True)
class Gaussian:
    """A Gaussian whose mean the actor gives. Its standard deviation is a parameter, the same for any observation."""

    size: int
    sample = staticmethod(add_noise)

    def init_params(self, std: float) -> Params:
        return {"log_std": np.full(self.size, np.log(std), np.float32)}

    def noise(self, rng: np.random.Generator, params: Params, shape: tuple[int, ...]) -> Array:
        return rng.standard_normal((*shape, self.size), np.float32) * np.exp(np.asarray(params["log_std"]))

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

    def noise(self, rng: np.random.Generator, params: Params, shape: tuple[int, ...]) -> Array:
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


class SquashedGaussian:
    """The tanh of a Gaussian. The actor gives its mean, and then its log standard deviation."""

    sample = staticmethod(add_scaled_noise)

    def action_and_log_prob(self, dist_params: jax.Array, noise: jax.Array) -> tuple[jax.Array, jax.Array]:
        mean, log_std = jnp.split(dist_params, 2, -1)
        log_std = log_std.clip(*LOG_STD_LIMITS)
        raw_action = mean + jnp.exp(log_std) * noise
        gaussian_log_prob = -0.5 * (jnp.square(noise) + math.log(2 * math.pi)) - log_std
        # This is log(1 - tanh²), without cancellation.
        log_det_jacobian = 2 * (math.log(2) - raw_action - jax.nn.softplus(-2 * raw_action))
        return jnp.tanh(raw_action), (gaussian_log_prob - log_det_jacobian).sum(-1, keepdims=True)
