"""Weights together with their optimiser's state, under names of our own."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

from longrein_training.learners.networks import Weights


class Trained(NamedTuple):
    weights: Weights
    first_moment: Weights
    second_moment: Weights
    updates: Any

    @staticmethod
    def start(weights: Weights) -> "Trained":
        zeros = jax.tree.map(np.zeros_like, weights)
        return Trained(weights, zeros, zeros, np.zeros((), np.int32))

    def flattened(self) -> tuple["Trained", Callable[["Trained"], "Trained"]]:
        """As single vectors, and the way back. For a small network, one kernel is faster than one for each array."""
        unravel = ravel_pytree(self.weights)[1]

        def each(convert: Callable[[Any], Any], old: Trained) -> Trained:
            return Trained(convert(old.weights), convert(old.first_moment), convert(old.second_moment), old.updates)

        return each(lambda tree: ravel_pytree(tree)[0], self), partial(each, unravel)

    def descend(self, gradient: Weights, lr: Any, epsilon: float = 1e-8) -> "Trained":
        before = optax.ScaleByAdamState(self.updates, self.first_moment, self.second_moment)
        direction, after = optax.scale_by_adam(eps=epsilon).update(gradient, before)
        weights = jax.tree.map(lambda weight, step: weight - lr * step, self.weights, direction)
        return Trained(weights, after.mu, after.nu, after.count)
