"""Keeps a trial's metrics as rows over its steps."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from longrein_base.arrays import Array
from longrein_training.metrics import MetricNames, Total, Totals, add_totals, column_of, means
from longrein_training.state import Subtree, flatten

Row = dict[str, float]
_FINEST_GAP = 256  # Steps between rows at the start. Later the gap is 1/256 of the steps so far.


class History:
    def __init__(self, objective: str = "") -> None:
        """Start an empty history. It always keeps the `objective`, however many other metrics are reported."""
        self.rows: list[Row] = []
        self._since_row: Totals = {}
        self._objective = objective
        self._metric_names = MetricNames.of_columns([], objective)

    @property
    def names(self) -> set[str]:
        return set(self._since_row).union(*self.rows)

    @property
    def has_dropped_metrics(self) -> bool:
        return self._metric_names.overflowed

    def admit(self, reported: Totals) -> Totals:
        """Give the environments' metrics by their columns' names, without those that are beyond the limits."""
        return {column_of(name): total for name, total in self._metric_names.admit(reported).items()}

    def add(self, totals: Totals) -> None:
        """Add one iteration's metrics. The next row holds their means."""
        self._since_row = add_totals(self._since_row, totals)

    def end_row(self, latest: Row) -> None:
        """Append a row with the means since the last one, and the `latest` columns, which are not averaged."""
        self.rows.append(latest | means(self._since_row))
        self._since_row = {}

    def save(self) -> dict[str, Array]:
        since_row = {name: np.array(total, np.float64) for name, total in self._since_row.items()}
        return flatten({"history": to_columns(self.rows), "since_row": since_row})

    def restore(self, saved: Mapping[str, Array]) -> None:
        columns = {name: values.tolist() for name, values in Subtree(saved, "history").items()}
        self.rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        since_row = Subtree(saved, "since_row").items()
        self._since_row = {name: Total(float(total), int(samples)) for name, (total, samples) in since_row}
        self._metric_names = MetricNames.of_columns(self.names, self._objective)


def is_row_due(steps_before: int, steps: int) -> bool:
    """Tell whether an iteration ends a row. Rows thin out, so that saving them costs about the same at any length."""

    def position(steps: int) -> int:
        gaps = steps / _FINEST_GAP
        return int(gaps if gaps < _FINEST_GAP else _FINEST_GAP * (1 + math.log(gaps / _FINEST_GAP)))

    return position(steps) > position(steps_before)


def to_columns(rows: Sequence[Row]) -> dict[str, Array]:
    """Turn rows into a column for each name, which is NaN in the rows that lack it."""
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: np.array([row.get(name, math.nan) for row in rows], np.float64) for name in names}
