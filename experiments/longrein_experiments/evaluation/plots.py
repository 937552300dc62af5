"""Arranges a grid's scores as coloured tables, in which each condition has a labelled cell."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from longrein_experiments.evaluation.conditions import value_text
from longrein_experiments.evaluation.scores import ConditionScore
from longrein_experiments.pages import MOST_CHARTS

_FALLS, _RETURN, _SUCCESS = _JUDGED = "Falls", "Return", "env/success_rate"  # Their bad end is known.
_MOST_POLICIES = 6


@dataclass(frozen=True)
class Cell:
    value: float | None = None
    depth: float = 0  # The colour's depth, from 0 to 1: how bad the value is, or else how high.
    start: float = 0  # The bar runs from zero to the value. Its start and end are shares of the cell's width.
    end: float = 0


@dataclass(frozen=True)
class Plot:
    title: str
    is_judged: bool
    cells: list[list[Cell]]  # [row, column]


@dataclass(frozen=True)
class Plots:
    down: str  # The arguments that change from row to row.
    across: str  # What changes from column to column, if there are several.
    rows: list[str]
    columns: list[str]
    policy: str  # The best policy's name, if there is room to show only that one.
    has_bars: bool
    plots: list[Plot]


def plots_of(scores: Sequence[ConditionScore], best_first: Sequence[str]) -> Plots:
    """Make a plot of each figure. The columns are the varied argument with the shortest labels, or else policies."""
    axes = {name: _in_order([score.condition[name] for score in scores]) for name in scores[0].condition}
    down = [name for name, labels in axes.items() if len(labels) > 1] or list(axes)[-1:]
    across = min(reversed(down), key=lambda name: max(map(len, axes[name]))) if down[1:] else None
    down = [name for name in down if name != across]
    policies = list(best_first[: 1 if across else _MOST_POLICIES])
    columns = list(axes[across]) if across else policies

    figures: dict[tuple[str, ...], dict[str, dict[str, float]]] = {}  # By row, column and title.
    for score in scores:
        if score.name in policies:
            row = tuple(value_text(score.condition[name]) for name in down)
            figures.setdefault(row, {})[value_text(score.condition[across]) if across else score.name] = _figures(score)
    rows = sorted(figures, key=lambda row: [axes[name][label] for name, label in zip(down, row, strict=True)])
    table = [[figures[row].get(column, {}) for column in columns] for row in rows]
    titles = dict.fromkeys(title for row in table for cell in row for title in cell)
    is_alone = not across and len(policies) == 1
    return Plots(
        down=", ".join(down),
        across=across or ("" if is_alone else "policy"),
        rows=[", ".join(row) for row in rows],
        columns=[""] if is_alone else columns,
        policy=policies[0] if across and best_first[1:] else "",
        has_bars=not across,
        plots=[_plot(title, table) for title in sorted(titles, key=lambda title: title not in _JUDGED)[:MOST_CHARTS]],
    )


def _in_order(values: Sequence[Any]) -> dict[str, int]:
    """Give each distinct value's label its place. Numbers and lists of them are sorted, and others stay as given."""
    parts = [part for value in values for part in (value if isinstance(value, list) else [value])]
    if all(isinstance(part, int | float) for part in parts):
        values = sorted(values, key=lambda value: value if isinstance(value, list) else [value])
    return {label: place for place, label in enumerate(dict.fromkeys(map(value_text, values)))}


def _figures(score: ConditionScore) -> dict[str, float]:
    figures = {_FALLS: score.termination_rate, _RETURN: score.return_mean}
    figures |= {f"env/{name}": mean for name, mean in score.metrics.items()}
    return {title: value for title, value in figures.items() if math.isfinite(value)}


def _plot(title: str, table: list[list[dict[str, float]]]) -> Plot:
    values = [[cell.get(title) for cell in row] for row in table]
    known = [0, 1] if title in (_FALLS, _SUCCESS) else [value for row in values for value in row if value is not None]
    low, high = min(known), max(known)
    left = min(low, 0)
    span = max(high, 0) - left or 1  # It reaches to zero, so that a small difference gets a faint colour.

    def cell(value: float) -> Cell:
        depth = (high - value if title in (_RETURN, _SUCCESS) else value - low) / span
        return Cell(value, depth, (min(value, 0) - left) / span, (max(value, 0) - left) / span)

    cells = [[Cell() if value is None else cell(value) for value in row] for row in values]
    return Plot(title.removeprefix("env/"), title in _JUDGED, cells)
