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
        """Chan's parallel update, with `batch` [..., width]."""
        batch = batch.reshape(-1, len(self.mean)).astype(np.float64)
        samples = self.samples + len(batch)
        share, shift = len(batch) / samples, batch.mean(0) - self.mean
        variance = (1 - share) * (self.variance + share * shift**2) + share * batch.var(0)
        return Moments(samples, self.mean + share * shift, variance)
