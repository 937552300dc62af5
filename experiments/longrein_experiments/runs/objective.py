"""Compares policies, trials and configurations by the setting `objective`."""

import difflib
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

DEFAULT = "return_mean"
EVAL_PREFIX = "eval/"


@dataclass(frozen=True)
class Objective:
    """Names the column to optimise. A score is a value of it, and a merit is a score signed so that more is better."""

    text: str = DEFAULT  # A column, with a minus sign in front to minimise it.

    @property
    def column(self) -> str:
        return self.text.removeprefix("-")

    @property
    def minimises(self) -> bool:
        return self.text.startswith("-")

    @property
    def is_evaluated(self) -> bool:
        return self.column.startswith(EVAL_PREFIX)

    def merit(self, score: float | None) -> float:
        if score is None:
            return -math.inf
        return -score if self.minimises else score

    def in_row(self, row: Mapping[str, float]) -> float | None:
        score = row.get(self.column, math.nan)
        return score if math.isfinite(score) else None

    def last(self, rows: Sequence[Mapping[str, float]]) -> float | None:
        return next((score for row in reversed(rows) if (score := self.in_row(row)) is not None), None)

    def describe_missing(self, columns: Collection[str]) -> str:
        last_part = self.column.rpartition("/")[2]
        misplaced = sorted(name for name in columns if name.rpartition("/")[2] == last_part)
        nearest = dict.fromkeys(misplaced + difflib.get_close_matches(self.column, columns, n=3, cutoff=0.4))
        hint = f"The nearest: {', '.join(list(nearest)[:3])}" if nearest else f"There are {', '.join(sorted(columns))}"
        return f"The setting 'objective' names the column {self.column!r}, which the run does not have. {hint}."
