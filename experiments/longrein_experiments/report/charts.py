"""Draws curves with bands over seeds, as images. They hold no text of the user's: the page has the legend."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib import style
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from longrein_experiments.report.colours import GREY
from longrein_experiments.report.curves import Curve
from longrein_experiments.runs.statistics import band

_MOST_DOTS = 60
_INK = "#778190"  # It can be read on a light page and on a dark one, as the image has no background.
_STYLE = {
    "font.size": 9,
    "svg.hashsalt": "longrein",  # The same run gives the same page.
    "axes.grid": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "grid.alpha": 0.2,
    "savefig.transparent": True,
    **dict.fromkeys(["grid.color", "axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"], _INK),
}


@dataclass(frozen=True)
class Series:
    colour: str
    curves: Sequence[Curve]  # One for each seed.
    resumed_at: Sequence[int] = ()


def chart(
    series: Sequence[Series],
    size: tuple[float, float],
    marks: Mapping[int, str],
    *,
    from_zero: bool = False,
    dotted: bool = False,
) -> bytes | None:
    """Draw an SVG file with the first series on top. Return None if there is nothing to draw.

    `marks` are upright lines, by their steps, with a label each. `dotted` shows each point of a lone curve.
    """
    if not any(one.curves for one in series):
        return None
    with style.context(["default", _STYLE]):
        figure = Figure(size, layout="constrained")
        axes = figure.subplots()
        for one in reversed([one for one in series if one.curves]):
            steps, low, middle, high = band(one.curves)
            if one.colour == GREY:
                axes.plot(steps, middle, color=GREY, linewidth=0.7, alpha=0.7)
                continue
            if len(one.curves) > 1:
                axes.fill_between(steps, low, high, color=one.colour, alpha=0.16, linewidth=0)
            elif len(one.curves[0][0]) <= len(steps):
                steps, middle = one.curves[0]
            has_dots = len(steps) == 1 or (dotted and len(steps) <= _MOST_DOTS)
            axes.plot(steps, middle, color=one.colour, linewidth=1.5, marker="o" if has_dots else "", markersize=3.5)
            at = np.unique(one.resumed_at)
            axes.plot(at, np.interp(at, steps, middle), "D", color=one.colour, markerfacecolor="white", zorder=3)
        for step, label in marks.items():
            axes.axvline(step, color=_INK, linewidth=0.9, linestyle="--", gid=f"change-at-{step}")
            axes.text(step, 1.01, label, transform=axes.get_xaxis_transform(), ha="center", va="bottom", color=_INK)
        axes.set(xlabel="Environment steps", xlim=(0, None))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        if from_zero:
            axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
        figure.savefig(image := io.BytesIO(), format="svg", metadata={"Date": None})
    return image.getvalue()
