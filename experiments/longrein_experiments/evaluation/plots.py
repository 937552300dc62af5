"""Arranges a grid's scores for the page: lines against one varied argument, or heat maps against several."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from longrein_experiments.evaluation.conditions import value_text
from longrein_experiments.evaluation.scores import ConditionScore
from longrein_experiments.pages import COLOURS, MOST_CHARTS

_FIRST = ("Return", "Falls", "env/success_rate")


@dataclass(frozen=True)
class Plot:
    title: str
    rows: dict[str, list[float | None]]  # By label, a value for each column: a policy's line, or a row of a heat map.
    low: float
    high: float


@dataclass(frozen=True)
class Plots:
    across: str  # The argument that changes from column to column.
    down: list[str]  # Those that change from row to row. With none, the rows are policies.
    columns: list[str]
    plots: list[Plot]


def plots_of(scores: Sequence[ConditionScore], best_first: Sequence[str]) -> Plots:
    """Make a plot of each figure, from scores that are in the grid's order."""
    first = scores[0].condition
    varied = [name for name, value in first.items() if any(score.condition[name] != value for score in scores)]
    *down, across = varied or list(first)[-1:]
    rows: dict[str, list[ConditionScore]] = {}
    for name in best_first[: 1 if down else len(COLOURS)]:
        for score in scores:
            if score.name == name:
                label = ", ".join(value_text(score.condition[key]) for key in down) or name
                rows.setdefault(label, []).append(score)
    figures = {label: list(map(_figures, row)) for label, row in rows.items()}
    plots = []
    titles = dict.fromkeys(title for row in figures.values() for cell in row for title in cell)
    for title in sorted(titles, key=lambda title: title not in _FIRST)[:MOST_CHARTS]:
        values = {label: [cell.get(title) for cell in row] for label, row in figures.items()}
        known = [value for row in values.values() for value in row if value is not None]
        limits = (0, 1) if title in ("Falls", "env/success_rate") else (min(known), max(known))
        plots.append(Plot(title.removeprefix("env/"), values, *limits))
    columns = [value_text(score.condition[across]) for score in next(iter(rows.values()))]
    return Plots(across, down, columns, plots)


def _figures(score: ConditionScore) -> dict[str, float]:
    figures = {"Return": score.return_mean, "Falls": score.termination_rate}
    figures |= {f"env/{name}": mean for name, mean in score.metrics.items()}
    return {title: value for title, value in figures.items() if math.isfinite(value)}
