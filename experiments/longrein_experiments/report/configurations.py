"""Sums up each configuration of a run over its seeds."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from longrein_base.redaction import redacted
from longrein_experiments.evaluation.conditions import value_text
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


def ranked(trials: Sequence[Trial], objective: Objective) -> list[Configuration]:
    return [_sum_up(seeds, objective) for seeds in ranked_configurations(trials, objective)]


def settings_text(settings: Mapping[str, Any], digits: int = 4) -> str:
    def shown(value: Any) -> str:
        return f"{value:.{digits}g}" if isinstance(value, float) else value_text(value)

    return ", ".join(f"{key}={shown(value)}" for key, value in redacted(settings).items())


def _sum_up(trials: list[Trial], objective: Objective) -> Configuration:
    scores = scores_of(trials, objective)
    rates = [trial.steps_per_second for trial in trials if trial.steps_per_second]
    return Configuration(
        label=settings_text(trials[0].params) or "The run's settings",
        trials=trials,
        scores=scores,
        score=float(interquartile_mean(np.array(scores))) if scores else None,
        interval=bootstrap_interval(np.array(scores)),
        steps_per_second=float(np.median(rates)) if rates else None,
        states=", ".join(f"{count} {state}" for state, count in Counter(trial.state for trial in trials).items()),
    )
