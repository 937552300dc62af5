"""Ranks a run's configurations and trials."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from longrein_experiments.runs.objective import Objective
from longrein_experiments.runs.records import Trial
from longrein_experiments.runs.statistics import interquartile_mean


def by_configuration(trials: Sequence[Trial]) -> dict[int, list[Trial]]:
    groups = defaultdict(list)
    for trial in trials:
        groups[trial.configuration].append(trial)
    return dict(groups)


def scores_of(trials: Sequence[Trial], objective: Objective) -> list[float]:
    return [score for trial in trials if (score := trial.standing(objective)) is not None]


def ranked_configurations(trials: Sequence[Trial], objective: Objective) -> list[list[Trial]]:
    """Rank configurations: first by being on today's task, then by finished seeds, then by interquartile mean."""

    def merit(seeds: list[Trial]) -> tuple[bool, bool, int, float]:
        current = [trial for trial in seeds if not trial.is_outdated]
        scores = np.array([objective.merit(score) for score in scores_of(current or seeds, objective)])
        finished = sum(trial.state == "done" for trial in current or seeds)
        return bool(scores.size), bool(current), finished, float(interquartile_mean(scores)) if scores.size else 0

    return sorted(by_configuration(trials).values(), key=merit, reverse=True)


def best_trial(trials: Sequence[Trial], objective: Objective) -> Trial | None:
    """Find the best seed of the best configuration, among the trials that have saved something."""

    def merit(trial: Trial) -> tuple[bool, bool, float]:
        return not trial.is_outdated, trial.state == "done", objective.merit(trial.standing(objective))

    for seeds in ranked_configurations(trials, objective):
        if saved := [trial for trial in seeds if trial.saved_steps]:
            return max(saved, key=merit)
    return trials[0] if trials else None
