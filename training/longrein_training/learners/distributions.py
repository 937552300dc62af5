"""PPO's action distributions. A sample is the network's output plus noise, and the head turns it into an action."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from longrein_policy.heads import ChoiceHead
from longrein_policy.layers import Array
from longrein_training.learners.networks import Weights


@dataclass(frozen=True)
class Gaussian:
    """Independent normal noise, with a learnt deviation that does not depend on the state."""

    width: int

    def first_weights(self, std: float) -> Weights:
        return {"log_std": np.full(self.width, np.log(std), np.float32)}

    def noise(self, rng: np.random.Generator, weights: Weights, shape: tuple[int, ...]) -> Array:
        return rng.standard_normal((*shape, self.width), np.float32) * np.exp(np.asarray(weights["log_std"]))

    def log_prob(self, weights: Weights, output: Any, sample: Any) -> jax.Array:
        """Without the constant, which cancels in a ratio."""
        return -(0.5 * jnp.square((sample - output) * jnp.exp(-weights["log_std"])) + weights["log_std"]).sum(-1)

    def entropy(self, weights: Weights, output: Any) -> jax.Array:
        return (weights["log_std"] + 0.5 * np.log(2 * np.pi * np.e)).sum()


@dataclass(frozen=True)
class Categorical:
    """Adding Gumbel noise to logits and taking the largest draws from their softmax."""

    head: ChoiceHead

    def first_weights(self, std: float) -> Weights:
        return {}

    def noise(self, rng: np.random.Generator, weights: Weights, shape: tuple[int, ...]) -> Array:
        return rng.gumbel(size=(*shape, self.head.width)).astype(np.float32)

    def log_prob(self, weights: Weights, output: Any, sample: Any) -> jax.Array:
        chosen = [jax.nn.one_hot(sample[..., b].argmax(-1), b.stop - b.start, dtype=bool) for b in self.head.blocks]
        return jnp.where(jnp.concatenate(chosen, -1), self._log_softmax(output), 0).sum(-1)

    def entropy(self, weights: Weights, output: Any) -> jax.Array:
        logs = self._log_softmax(output)
        return -(jnp.exp(logs) * logs).sum(-1).mean()

    def _log_softmax(self, output: Any) -> jax.Array:
        return jnp.concatenate([jax.nn.log_softmax(output[..., block]) for block in self.head.blocks], -1)
