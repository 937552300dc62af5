"""Sums up each configuration of a run over its seeds."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from longrein_experiments.report.colours import GREY, colours_of
from longrein_experiments.report.settings import setting_text
from longrein_experiments.runs.objective import Objective
from longrein_experiments.runs.ranking import ranked_configurations, scores_of
from longrein_experiments.runs.records import Trial
from longrein_experiments.runs.statistics import bootstrap_interval, interquartile_mean


@dataclass(frozen=True)
class Configuration:
    label: str
    trials: list[Trial]
    scores: list[float]  # Each seed's value of the objective.
    score: float | None  # Their interquartile mean.
    interval: tuple[float, float] | None
    steps_per_second: float | None
    states: str
    colour: str = GREY

    @property
    def is_finished(self) -> bool:
        return all(trial.state == "done" for trial in self.trials)

    @property
    def has_colour(self) -> bool:
        return self.colour != GREY


def ranked(trials: Sequence[Trial], objective: Objective) -> list[Configuration]:
    """Sum up the configurations, best first. The leader and the best others get colours."""
    rows = [_sum_up(seeds, objective) for seeds in ranked_configurations(trials, objective)]
    leader = leader_of(rows, objective)
    colours = colours_of([row.trials[0].configuration for row in sorted(rows, key=lambda row: row is not leader)])
    return [replace(row, colour=colours.get(row.trials[0].configuration, GREY)) for row in rows]


def leader_of(rows: Sequence[Configuration], objective: Objective) -> Configuration | None:
    """Find the configuration with the best score, which ranks lower while it is unfinished."""
    scored = [row for row in rows if row.score is not None]
    return max(scored, key=lambda row: objective.merit(row.score), default=None)


def _sum_up(trials: list[Trial], objective: Objective) -> Configuration:
    scores = scores_of(trials, objective)
    rates = [trial.steps_per_second for trial in trials if trial.steps_per_second]
    params = (f"{key}={setting_text(key, value, digits=4)}" for key, value in trials[0].params.items())
    return Configuration(
        label=", ".join(params) or "The run's settings",
        trials=trials,
        scores=scores,
        score=float(interquartile_mean(np.array(scores))) if scores else None,
        interval=bootstrap_interval(np.array(scores)),
        steps_per_second=float(np.median(rates)) if rates else None,
        states=", ".join(f"{count} {state}" for state, count in Counter(trial.state for trial in trials).items()),
    )
