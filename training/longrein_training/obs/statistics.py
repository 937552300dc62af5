"""Running means and variances, which withstand outliers in any unit. They work on the host and on a device."""

import math
from typing import Any, NamedTuple

import numpy as np

from longrein_base.arrays import Array
from longrein_training.anywhere import is_on_device, namespace, when

CLIP = 10.0  # Standard deviations from the mean, at which a network's input is clipped.
FAR = 100  # Standard deviations from the mean, beyond which a value is an outlier.
_ENOUGH_SAMPLES = 256  # For a batch to show a change of scale.
_ROUNDING = 2e-7  # Of float32, relative to a number's size.
_JUDGED_ROWS = 1024  # So many of a batch's rows are sorted, to find what is usual in it.
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


class RunningMeanStd(NamedTuple):
    samples: Array  # [width] float64, like the others.
    mean: Array
    variance: Array

    @staticmethod
    def create(width: int) -> "RunningMeanStd":
        return RunningMeanStd(np.zeros(width), np.zeros(width), np.ones(width))

    def update(self, batch: Array) -> "RunningMeanStd":
        """Take in a batch [..., width] by Chan's parallel update."""
        return self.merge(*_moments(batch))

    @property
    def std(self) -> Array:
        """Give the standard deviation, which is 0 for a feature that has varied by no more than rounding.

        Around zero, that is the rounding of the widest feature, as where a joint is locked and the others move.
        """
        xp = namespace(self)
        std = xp.sqrt(self.variance) * (self.samples > 0)
        return std * (std > _ROUNDING * xp.maximum(abs(self.mean), xp.minimum(std.max(), 1)))

    def update_without_outliers(
        self, batch: Array, is_suspect: Array | None = None, counts: Array | None = None
    ) -> "RunningMeanStd":
        """Update as if each outlier lay at the clip, where the networks see it, or in a suspect row at the mean.

        Only the rows that `counts` marks are taken in, and by default all.
        """
        xp = namespace(batch)
        with np.errstate(over="ignore", invalid="ignore"):
            size, mean, variance = _moments(batch, counts)
            # The moments alone clear nearly every feature: it can hold no outlier, or none that would matter.
            is_clear = variance + (mean - self.mean) ** 2 <= xp.maximum(FAR**2 / size, 4) * self.variance
        is_unclear = ~is_clear | (self.samples == 0)

        def without_outliers() -> tuple[Array, Array]:
            is_taken = np.ones(len(mean), bool) if is_on_device(batch) else is_unclear  # Compiled shapes are fixed.
            clip = CLIP if is_suspect is None else xp.where(is_suspect[..., None], 0, CLIP)
            values = self._clip_outliers(batch[..., is_taken].astype(np.float64), is_taken, clip, counts)
            _, new_mean, new_variance = _moments(values, counts)
            place = is_taken.cumsum() - 1
            return xp.where(is_unclear, new_mean[place], mean), xp.where(is_unclear, new_variance[place], variance)

        return self.merge(size, *when(is_unclear.any(), without_outliers, (mean, variance)))

    def _clip_outliers(self, values: Array, features: Array, clip: Array | float, counts: Array | None) -> Array:
        """Clip the outliers. What most of a large batch does is none, nor what a constant feature does first."""
        xp, rows = namespace(values), _evenly_spread(values.shape[:-1])
        std, has_history = self.std[features], self.samples[features] > 0
        judged = values[rows] if counts is None else xp.where(counts[rows][:, None], values[rows], np.nan)
        mean = xp.where(has_history, self.mean[features], _median(judged))
        # The first batch has nothing else to go by, so more of it counts as usual.
        spread = _quantile(abs(judged - mean), xp.where(has_history.any(), 0.5, 0.9))
        scale = xp.maximum(std, spread * ((std == 0) | (len(judged) >= _ENOUGH_SAMPLES)))
        is_outlier = (scale > 0) & (abs(values - mean) > FAR * scale)
        return xp.where(is_outlier, values.clip(mean - clip * scale, mean + clip * scale), values)

    def where(self, is_chosen: Array, other: "RunningMeanStd") -> "RunningMeanStd":
        xp = namespace(is_chosen, self, other)
        return RunningMeanStd(*(xp.where(is_chosen, ours, theirs) for ours, theirs in zip(self, other, strict=True)))

    def merge(self, batch_size: Any, batch_mean: Array, batch_variance: Array) -> "RunningMeanStd":
        samples = self.samples + batch_size
        weight, delta = batch_size / samples, batch_mean - self.mean
        variance = (1 - weight) * (self.variance + weight * delta**2) + weight * batch_variance
        return RunningMeanStd(samples, self.mean + weight * delta, variance)


def _moments(batch: Array, counts: Array | None = None) -> tuple[Any, Array, Array]:
    """Give the number of rows that count, their mean and their variance."""
    axes = tuple(range(batch.ndim - 1))
    size: Any = batch.size // batch.shape[-1]
    first: Any = (0,) * len(axes)
    only: dict[str, Any] = {}
    if counts is not None:
        size, only = counts.sum(), {"where": counts[..., None]}
        first = namespace(counts).unravel_index(counts.argmax(), counts.shape)
    origin = batch[first]  # Around one of its own rows, float32 keeps a large constant exact.
    centred = batch - origin
    mean = origin.astype(np.float64) + centred.mean(axes, **only).astype(np.float64)
    return size, mean, centred.var(axes, **only).astype(np.float64)


def _evenly_spread(shape: tuple[int, ...]) -> tuple[Array, ...]:
    """Give the indices of all rows, or of some that follow no period, such as the number of environments."""
    size = math.prod(shape)
    if size <= _JUDGED_ROWS:
        return np.unravel_index(np.arange(size), shape)
    return np.unravel_index((np.arange(_JUDGED_ROWS) * _GOLDEN_RATIO % 1 * size).astype(int), shape)


def _quantile(values: Array, share: Any) -> Array:
    """Give each column's highest value that has at most this share of the others below it. NaN is left out."""
    xp = namespace(values)
    return xp.sort(values, axis=0)[xp.floor(share * (_known_rows(values) - 1)).astype(int)]


def _median(values: Array) -> Array:
    ordered, count = namespace(values).sort(values, axis=0), _known_rows(values)
    return (ordered[(count - 1) // 2] + ordered[count // 2]) / 2


def _known_rows(values: Array) -> Any:
    return (~namespace(values).isnan(values[:, 0])).sum()
