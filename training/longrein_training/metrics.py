"""Gathers the numbers that environments report, and computes their means."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from longrein_base.arrays import Array

ENV_PREFIX = "env/"
REWARD_PREFIX = "reward/"
MAX_METRICS = 4096
MAX_NAME_LENGTH = 250
LIMIT_WARNING = (
    f"Only {MAX_METRICS:,} of an environment's metrics are kept, with names of up to {MAX_NAME_LENGTH} characters. "
    "The rest are left out, unless one is the objective."
)
_MAX_DEPTH = 3
_NUMBERS = (float, int, np.floating, np.integer, np.bool_)
_FLOATS = (float, np.floating)
_MAPPINGS = (dict, Mapping)  # Testing for dict first is quicker.
Value = TypeVar("Value")


class Total(NamedTuple):
    sum: float
    samples: int


Totals = dict[str, Total]


def column_of(metric: str) -> str:
    """Name the column of an environment's metric. Reward terms keep their own prefix."""
    return metric if metric.startswith(REWARD_PREFIX) else ENV_PREFIX + metric


def total_of(values: Array) -> Total:
    """Sum the values. NaN and infinity count as not reported."""
    total = float(values.sum())
    if math.isfinite(total):
        return Total(total, values.size)
    finite = values[np.isfinite(values)]
    return Total(float(finite.sum()), finite.size)


def as_totals(values: Mapping[str, float]) -> Totals:
    """Count each value as one sample. NaN stands for a metric that is missing, such as a loss in SAC's warm-up."""
    return {name: Total(0, 0) if math.isnan(value) else Total(value, 1) for name, value in values.items()}


def add_totals(*parts: Mapping[str, Total]) -> Totals:
    totals: Totals = {}
    for part in parts:
        for name, total in part.items():
            earlier = totals.get(name)
            totals[name] = Total(earlier.sum + total.sum, earlier.samples + total.samples) if earlier else total
    return totals


def means(totals: Mapping[str, Total]) -> dict[str, float]:
    return {name: total.sum / total.samples if total.samples else math.nan for name, total in totals.items()}


def success_in(metrics: Mapping[str, Value]) -> Value | None:
    return metrics.get("is_success", metrics.get("success"))


def episode_success(last_info: object) -> float:
    """Read an episode's success from the `info` of its last step, or give NaN if that does not tell."""
    if not isinstance(last_info, Mapping):
        return math.nan
    return _number(success_in({key: value for key, value in last_info.items() if not math.isnan(_number(value))}))


def _number(value: object) -> float:
    """Give the one number that a value is or that an array or tensor holds, or else NaN."""
    if getattr(value, "shape", None) in ((), (1,)) and hasattr(value, "item"):
        value = value.item()
    with suppress(OverflowError):  # A Python int has no bound.
        return float(value) if isinstance(value, _NUMBERS) else math.nan
    return math.nan


class MetricLog:
    """Gathers values step by step, as cheaply as possible. They are summed once for each rollout."""

    def __init__(self) -> None:
        self._values: defaultdict[object, list[Any]] = defaultdict(list)

    def add_info(self, info: object, depth: int = 1, prefix: str = "") -> None:
        """Add the numbers in one environment's `info`. Those in a nested dict are named OUTER/INNER."""
        if not isinstance(info, _MAPPINGS):  # Some environments give None.
            return
        for key, value in info.items():
            name = f"{prefix}{key}" if prefix else key
            if isinstance(value, _FLOATS):
                self._values[name].append(value)
            elif isinstance(value, dict):
                if depth < _MAX_DEPTH:
                    self.add_info(value, depth + 1, f"{name}/")
            elif not math.isnan(number := _number(value)):
                self._values[name].append(number)

    def add_batch(self, metrics: Mapping[str, Array], count: int) -> None:
        """Add `count` values for each name, or one for all. They are copied, as they may be views of the simulation."""
        for name, values in metrics.items():
            self._values[name].append(np.full(count, values, np.float64))

    def take(self) -> dict[str, Array]:
        """Give every value since the last call, by name."""
        taken, self._values = self._values, defaultdict(list)
        return {str(name): np.array(values, np.float64).ravel() for name, values in taken.items()}


def totals_of(values_by_name: Mapping[str, Array]) -> Totals:
    return {name: total_of(values) for name, values in values_by_name.items()}


class MetricNames:
    """Bounds the metrics of a trial or an evaluation: the names that came first are kept."""

    def __init__(self, known: Iterable[str] = ()) -> None:
        self._known = set(known)
        self.overflowed = False

    @classmethod
    def of_columns(cls, columns: Iterable[str], objective: str) -> Self:
        """Start with the metrics of a trial's columns and of its objective, which later names cannot crowd out."""
        wanted = [*columns, objective.removeprefix("-")]
        return cls(name.removeprefix(ENV_PREFIX) for name in wanted if name.startswith((ENV_PREFIX, REWARD_PREFIX)))

    def admit(self, reported: Mapping[str, Total]) -> Totals:
        """Give the totals that are within the limits, in order. An unprintable character in a name is escaped."""
        admitted: Totals = {}
        for name in sorted(reported):
            total = reported[name]
            if not name.isprintable():
                name = "".join(c if c.isprintable() else repr(c)[1:-1] for c in name)
            if name in self._known or (len(self._known) < MAX_METRICS and len(name) <= MAX_NAME_LENGTH):
                self._known.add(name)
                admitted[name] = total
            else:
                self.overflowed = True
        return admitted
