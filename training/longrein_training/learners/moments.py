"""Running means and variances, for observations and returns."""

from typing import NamedTuple

import numpy as np

from longrein_policy.layers import Array


class Moments(NamedTuple):
    samples: Array  # [width] float64, like the others.
    mean: Array
    variance: Array

    @staticmethod
    def empty(width: int) -> "Moments":
        return Moments(np.zeros(width), np.zeros(width), np.ones(width))

    def including(self, batch: Array) -> "Moments":
        """Chan's parallel update, with `batch` [..., width]. A batch on a device is summed there."""
        axes, count = tuple(range(batch.ndim - 1)), batch.size // len(self.mean)
        origin = batch[(0,) * len(axes)]  # Around one of its own rows, float32 keeps a large constant exact.
        centred = batch - origin
        origin, mean, spread = (np.asarray(x, np.float64) for x in (origin, centred.mean(axes), centred.var(axes)))
        samples = self.samples + count
        share, shift = count / samples, origin + mean - self.mean
        variance = (1 - share) * (self.variance + share * shift**2) + share * spread
        return Moments(samples, self.mean + share * shift, variance)


def scaled_rewards(rewards: Array, returns: Moments) -> Array:
    """By the spread of the discounted returns."""
    # Without the mean's share, rewards with a large constant part would all be clipped to the same value.
    scale = max(np.sqrt(returns.variance[0]), abs(returns.mean[0]) / 3, 1e-8)
    return (rewards / scale).clip(-10, 10).astype(np.float32)
