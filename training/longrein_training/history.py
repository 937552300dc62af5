"""A trial's metrics over its steps."""

import math
from collections.abc import Mapping

import numpy as np

from longrein_policy.layers import Array

Row = dict[str, float]
_FINEST_GAP = 256  # Steps between rows at the start. Later the gap is 1/256 of the steps so far.


def is_row_due(steps_before: int, steps: int) -> bool:
    """Rows thin out as a run goes on, so that saving its history costs about the same at any length."""

    def position(steps: int) -> int:
        gaps = steps / _FINEST_GAP
        return int(gaps if gaps < _FINEST_GAP else _FINEST_GAP * (1 + math.log(gaps / _FINEST_GAP)))

    return position(steps) > position(steps_before)


def to_columns(rows: list[Row]) -> dict[str, Array]:
    return {name: np.array([row[name] for row in rows], np.float64) for name in (rows[0] if rows else ())}


def to_rows(columns: Mapping[str, Array]) -> list[Row]:
    values = (columns[name].tolist() for name in columns)
    return [dict(zip(columns, row, strict=True)) for row in zip(*values, strict=True)]
