"""Scores trials by the run's objective, and stops those that fall behind at a rung."""

from collections.abc import Sequence
from statistics import fmean, median

from longrein_experiments.launching.messages import Report
from longrein_experiments.launching.objective_check import why_missing
from longrein_experiments.launching.recorder import Attempt
from longrein_experiments.runs.checkpoints import STOPPED_EARLY, previous_row
from longrein_experiments.runs.evaluations import with_results
from longrein_experiments.runs.objective import Objective
from longrein_experiments.runs.ranking import by_configuration
from longrein_experiments.runs.records import Run, Trial
from longrein_training.settings.schema import Settings


class Judge:
    """Judges trials by their records alone, so a resume has no state to restore."""

    def __init__(self, run: Run, trials: list[Trial]) -> None:
        self._run, self._objective, self._trials = run, run.objective, trials
        self._has_scores = any(trial.last_score(run.objective) is not None for trial in trials)
        self.refusal: str | None = None  # Why the objective cannot be used. It ends the launch.

    def rewind(self, attempt: Attempt, settings: Settings) -> list[int]:
        """Drop the verdicts beyond an attempt's checkpoint, and list the rungs where that still needs one."""
        trial, checkpoint = attempt.trial, attempt.checkpoint
        trial.rungs = {rung: score for rung, score in trial.rungs.items() if int(rung) <= trial.steps}
        if not checkpoint or trial.is_outdated:
            trial.stops_at = None
            return []
        is_stopped = trial.stops_at == checkpoint.steps or STOPPED_EARLY in checkpoint.manifest
        trial.stops_at = checkpoint.steps if is_stopped else None
        had_these_rungs = (checkpoint.settings or {}).get("steps", settings.steps) == settings.steps
        rungs = self._run.rungs(settings.steps) if had_these_rungs else []
        unscored = [rung for rung in rungs if rung <= trial.steps and str(rung) not in trial.rungs]
        if not unscored:
            return []
        earlier = previous_row(checkpoint)
        return [rung for rung in unscored if rung > earlier]

    def score(self, attempt: Attempt, report: Report, settings: Settings) -> None:
        """Update the trial's score from its metrics, and set its `stops_at` if it has fallen behind."""
        trial, objective, results = attempt.trial, self._objective, attempt.metrics.results
        if not (report.progress or report.outcomes):
            return
        if objective.is_evaluated:
            trial.score = objective.last([results[steps].columns for steps in sorted(results)])
            score_here = objective.in_row(results[trial.steps].columns) if trial.steps in results else None
        else:
            trial.score = objective.last(attempt.metrics.rows)
            score_here = trial.last_score(objective)
        if (report.rows or report.outcomes) and not report.error:
            self._check_objective(attempt, settings)
        if score_here is None:
            return
        for rung in report.rungs:
            trial.rungs = trial.rungs | {str(rung): score_here}  # The recorder's thread may be reading the old one.
            if trial.steps < settings.steps and falls_behind(trial, rung, self._trials, objective):
                trial.stops_at = trial.steps

    def _check_objective(self, attempt: Attempt, settings: Settings) -> None:
        """Refuse an objective whose column has not appeared. In a sweep, it is enough that some trials have it."""
        self._has_scores |= attempt.trial.last_score(self._objective) is not None
        if not (self._has_scores or self.refusal):
            self.refusal = why_missing(settings, with_results(attempt.metrics.rows, attempt.metrics.results))


def falls_behind(trial: Trial, rung: int, trials: Sequence[Trial], objective: Objective) -> bool:
    """Tell whether the mean of the trial's configuration is worse than the median one at this rung, as in ASHA."""
    means = {}
    for index, seeds in by_configuration(trials).items():
        if scores := [seed.rungs[str(rung)] for seed in seeds if str(rung) in seed.rungs]:
            means[index] = objective.merit(fmean(scores))
    return means[trial.configuration] < median(means.values())
