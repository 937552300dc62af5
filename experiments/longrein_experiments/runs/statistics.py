"""Summaries over seeds, after Agarwal et al., "Deep RL at the Edge of the Statistical Precipice" (2021)."""

from collections.abc import Sequence

import numpy as np

from longrein_base.arrays import Array

_RESAMPLES = 2000
_POINTS = 200


def interquartile_mean(values: Array) -> Array:
    """Average the middle half along the last axis. Only whole values are dropped, so fewer than four all count."""
    drop = values.shape[-1] // 4
    return np.sort(values)[..., drop : values.shape[-1] - drop].mean(axis=-1)


def bootstrap_interval(values: Array) -> tuple[float, float] | None:
    """Estimate the 95% interval of the interquartile mean, with a fixed seed. A single value has none."""
    if len(values) < 2:
        return None
    resamples = np.random.default_rng(0).choice(np.sort(values), (_RESAMPLES, len(values)))
    low, high = np.quantile(interquartile_mean(resamples), [0.025, 0.975])
    return float(low), float(high)


def band(curves: Sequence[tuple[Array, Array]]) -> tuple[Array, Array, Array, Array]:
    """Give a grid of steps, and the curves' lowest value, interquartile mean and highest value at each.

    A curve is a pair of steps and values. It counts only between its own first and last step.
    """
    ends = [steps[end] for steps, _ in curves for end in (0, -1)]
    grid = np.union1d(np.linspace(min(ends), max(ends), _POINTS), ends)
    table = np.stack([np.interp(grid, *curve, left=np.nan, right=np.nan) for curve in curves], axis=-1)
    rows = [row[~np.isnan(row)] for row in table]
    low, middle, high = np.array([(row.min(), interquartile_mean(row), row.max()) for row in rows if len(row)]).T
    return grid[[len(row) > 0 for row in rows]], low, middle, high
