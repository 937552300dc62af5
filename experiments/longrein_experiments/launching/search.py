"""Decides which trials a run has. That follows from its records alone, so a resume goes on with the search."""

import math
import re
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

from longrein_base.redaction import redacted
from longrein_experiments.runs.ranking import by_configuration, scores_of
from longrein_experiments.runs.records import Run, Trial
from longrein_training.configure.keys import flat_settings
from longrein_training.configure.sweep import Axis, axes, configurations
from longrein_training.migrations import Flat

_MOST_ATTEMPTS = 1000
_RANDOM_SUGGESTIONS = 8  # Before Optuna's model takes over.


def missing_trials(run: Run, trials: Sequence[Trial]) -> Iterator[Trial]:
    """Make the trials that are known but have no record. Optuna's configurations are known once it suggests them."""
    groups = by_configuration(trials)
    known = {} if run.settings.sweep.search == "optuna" else dict(enumerate(configurations(run.settings)))
    known |= {index: seeds[0].params for index, seeds in groups.items()}
    for index, params in known.items():
        seeds = groups.get(index, [])
        # A further seed trains as the others did, even if the presets have changed since.
        settings = seeds[0].settings if seeds else flat_settings(run.swept_settings(params))
        recorded = {trial.seed for trial in seeds}
        yield from (trial for trial in _seeds(run, index, params, settings) if trial.seed not in recorded)


def left_to_suggest(run: Run, trials: Sequence[Trial]) -> int:
    """Count the trials that Optuna has yet to add."""
    sweep = run.settings.sweep
    return max(0, sweep.samples * len(run.settings.seeds) - len(trials)) if sweep.search == "optuna" else 0


def suggested_trials(run: Run, trials: Sequence[Trial]) -> list[Trial]:
    """Ask Optuna for a configuration, given the mean scores of those whose seeds have ended, and make its trials."""
    settings, groups = run.settings, by_configuration(trials)
    if settings.sweep.search != "optuna" or len(groups) >= settings.sweep.samples:
        return []
    import optuna

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    space = axes(settings)
    forms = {key: _distribution(optuna.distributions, axis) for key, axis in space.items()}
    choices = {key: axis.values for key, axis in space.items() if axis.kind in ("grid", "choice")}
    sampler = optuna.samplers.TPESampler(seed=len(groups), n_startup_trials=_RANDOM_SUGGESTIONS)
    study = optuna.create_study(direction="minimize" if run.objective.minimises else "maximize", sampler=sampler)
    for seeds in groups.values():
        if (score := _final_score(run, seeds)) is not None:
            params = {k: choices[k].index(v) if k in choices else v for k, v in seeds[0].params.items()}
            study.add_trial(optuna.trial.create_trial(params=params, distributions=forms, value=score))
    for attempt in range(_MOST_ATTEMPTS):  # A configuration that ran before would give the same result.
        params = {key: choices[key][at] if key in choices else at for key, at in study.ask(forms).params.items()}
        if all(params != seeds[0].params for seeds in groups.values()):
            break
        study.sampler = optuna.samplers.RandomSampler(seed=len(groups) * _MOST_ATTEMPTS + attempt)
    return _seeds(run, max(groups, default=-1) + 1, params, flat_settings(run.swept_settings(params)))


def _final_score(run: Run, seeds: Sequence[Trial]) -> float | None:
    """Give a configuration's mean score on today's task, once all its seeds have ended.

    One that was stopped early in one of the `stages` gets the worst, since that stage may be easier than the task.
    """
    ended = [trial for trial in seeds if trial.state in ("done", "stopped") and not trial.is_outdated]
    if not ended or any(trial.state not in ("done", "stopped", "failed") for trial in seeds):
        return None
    stage_before, last = run.settings.stage_before, run.settings.stage_before(run.settings.steps)
    if not (ended := [trial for trial in ended if trial.state == "done" or stage_before(trial.steps) >= last]):
        return math.inf if run.objective.minimises else -math.inf
    return fmean(scores) if (scores := scores_of(ended, run.objective)) else None


def _distribution(kinds: Any, axis: Axis) -> Any:
    if axis.kind in ("grid", "choice"):  # By position, since Optuna takes no lists as choices.
        return kinds.CategoricalDistribution(range(len(axis.values)))
    if axis.kind == "randint":
        return kinds.IntDistribution(*axis.values)
    return kinds.FloatDistribution(*axis.values, log=axis.kind == "loguniform")


def _seeds(run: Run, index: int, params: Flat, settings: Flat) -> list[Trial]:
    """Make a configuration's trial for each seed, named after its first three parameters."""

    def short(value: Any) -> str:
        if isinstance(value, list):
            value = "x".join(map(short, value))
        text = f"{value:.3g}" if isinstance(value, float) else str(value)
        return re.sub(r"[^A-Za-z0-9.+-]+", "-", text).strip("-")[:24]

    words = "".join(
        f"{short(key.rpartition('.')[2])}-{short(value)}_" for key, value in sorted(redacted(params).items())[:3]
    )
    prefix = f"{index:03d}_{words}" if params else ""
    return [
        Trial(f"{prefix}seed-{seed}", index, seed, params, settings, objective=run.objective.text)
        for seed in run.settings.seeds
    ]
