"""Running means and variances, which withstand outliers in any unit."""

from typing import NamedTuple

import numpy as np

from longrein_base.arrays import Array

CLIP = 10.0  # Standard deviations from the mean, at which a network's input is clipped.
FAR = 100  # Standard deviations from the mean, beyond which a value is an outlier.
_ENOUGH_SAMPLES = 256  # For a batch to show a change of scale.
_ROUNDING = 2e-7  # Of float32, relative to a number's size.


class RunningMeanStd(NamedTuple):
    samples: Array  # [width] float64, like the others.
    mean: Array
    variance: Array

    @staticmethod
    def create(width: int) -> "RunningMeanStd":
        return RunningMeanStd(np.zeros(width), np.zeros(width), np.ones(width))

    def update(self, batch: Array) -> "RunningMeanStd":
        """Take in a batch [..., width] by Chan's parallel update. A batch on a device is summed there."""
        return self.merge(*_moments(batch))

    @property
    def std(self) -> Array:
        """Give the standard deviation, which is 0 for a feature that has varied by no more than rounding.

        Around zero, that is the rounding of the widest feature, as where a joint is locked and the others move.
        """
        std = np.sqrt(self.variance) * (self.samples > 0)
        return std * (std > _ROUNDING * np.maximum(np.abs(self.mean), min(std.max(), 1)))

    def update_without_outliers(self, batch: Array, is_suspect: Array | bool = False) -> "RunningMeanStd":
        """Update as if each outlier lay at the clip, where the networks see it, or in a suspect row at the mean."""
        with np.errstate(over="ignore", invalid="ignore"):
            size, mean, variance = _moments(batch)
            # The moments alone clear nearly every feature: it can hold no outlier, or none that would matter.
            is_clear = variance + (mean - self.mean) ** 2 <= max(FAR**2 / size, 4) * self.variance
        if (unclear := np.flatnonzero(~is_clear | (self.samples == 0))).size:
            values = np.asarray(batch).reshape(size, -1)[:, unclear].astype(np.float64)
            clip = np.where(np.reshape(is_suspect, (-1, 1)), 0, CLIP)
            _, mean[unclear], variance[unclear] = _moments(self._clip_outliers(values, unclear, clip))
        return self.merge(size, mean, variance)

    def _clip_outliers(self, values: Array, features: Array, clip: Array) -> Array:
        """Clip the outliers. What most of a large batch does is none, nor what a constant feature does first."""
        std, has_history = self.std[features], self.samples[features] > 0
        mean = np.where(has_history, self.mean[features], np.median(values, 0))
        distance = np.abs(values - mean)
        # The first batch has nothing else to go by, so more of it counts as usual.
        spread = np.quantile(distance, 0.5 if has_history.any() else 0.9, 0, method="lower")
        scale = np.maximum(std, spread * ((std == 0) | (len(values) >= _ENOUGH_SAMPLES)))
        is_outlier = (scale > 0) & (distance > FAR * scale)
        return np.where(is_outlier, values.clip(mean - clip * scale, mean + clip * scale), values)

    def where(self, is_chosen: Array, other: "RunningMeanStd") -> "RunningMeanStd":
        return RunningMeanStd(*(np.where(is_chosen, ours, theirs) for ours, theirs in zip(self, other, strict=True)))

    def merge(self, batch_size: int, batch_mean: Array, batch_variance: Array) -> "RunningMeanStd":
        samples = self.samples + batch_size
        weight, delta = batch_size / samples, batch_mean - self.mean
        variance = (1 - weight) * (self.variance + weight * delta**2) + weight * batch_variance
        return RunningMeanStd(samples, self.mean + weight * delta, variance)


def _moments(batch: Array) -> tuple[int, Array, Array]:
    """Give the number of rows, their mean and their variance."""
    axes = tuple(range(batch.ndim - 1))
    origin = batch[(0,) * len(axes)]  # Around one of its own rows, float32 keeps a large constant exact.
    centred = batch - origin
    mean = np.asarray(origin, np.float64) + np.asarray(centred.mean(axes), np.float64)
    return batch.size // batch.shape[-1], mean, np.array(centred.var(axes), np.float64)
