"""Rebuilds a run's records from its checkpoints and settings.yaml, if they are damaged or missing."""

import re
from contextlib import suppress
from dataclasses import replace
from functools import cache, reduce
from operator import getitem

from longrein_base.errors import InputError
from longrein_base.storage import Location
from longrein_experiments.console import say
from longrein_experiments.runs.best import rescore
from longrein_experiments.runs.checkpoints import STOPPED_EARLY, good_checkpoints, previous_row
from longrein_experiments.runs.records import (
    RUN_FILE,
    SETTINGS_FILE,
    TRIAL_FILE,
    TRIAL_NAME,
    Run,
    Trial,
    read_trial_record,
)
from longrein_training.checkpoint import Checkpoint
from longrein_training.configure.keys import SOURCES, dotted, flat_settings, is_fixed, is_placement, nested
from longrein_training.configure.resolve import resolve, validate
from longrein_training.configure.sweep import axes, configurations
from longrein_training.configure.text import read_experiment
from longrein_training.migrations import Flat

# A checkpoint has these as one trial had them in one launch, not as the run asks for them.
_NOT_FROM_CHECKPOINTS = (*SOURCES, "seeds", "steps", "sweep.")


def rebuild_run(location: Location) -> Run:
    """Rebuild run.json from settings.yaml. The dates, changes and versions of earlier launches are lost."""
    attempts = Run(location, {}, {}).attempts()
    checkpoint = next(good_checkpoints([folder for folders in attempts.values() for folder in folders]), None)
    try:
        stored = dotted(read_experiment(location / SETTINGS_FILE))
        # settings.yaml leaves out what the run keeps of an older format.
        flat = flat_settings(validate(checkpoint.with_own_legacy(stored) if checkpoint else stored))
    except InputError:
        raise InputError(
            f"{location / RUN_FILE} is damaged or missing, and {SETTINGS_FILE} cannot stand in for it. "
            "The run's checkpoints can still be exported, and longrein.Trainer.load goes on from one."
        ) from None
    basis = {key: flat[key] for key in ("env", "algo", "engine", "preset")}
    preset = flat_settings(resolve(basis, may_import=False))
    unusual = {key: value for key, value in stored.items() if key not in preset or preset[key] != flat[key]}
    given = basis | {key: value for key, value in unusual.items() if not key.startswith("resources.")}
    count = max((int(folder.name.split(".")[-2]) for folders in attempts.values() for folder in folders), default=0)
    launches = [{"started": "unknown", "changes": {}, "versions": {}} for _ in range(count)]
    _warn(location.absolute() / RUN_FILE, SETTINGS_FILE)
    return Run(location, given, flat, _changes(location, flat), launches, {RUN_FILE})


def rebuild_trial(run: Run, name: str) -> Trial | None:
    """Rebuild a trial's record from its newest checkpoint. Without one, give None, and a resume makes it anew."""
    parts = re.fullmatch(TRIAL_NAME, name)
    checkpoint = next(good_checkpoints(run.attempts()[name]), None)
    if not (parts and checkpoint):
        return None
    configuration, stored = int(parts[1] or 0), checkpoint.settings or {}
    if stored:
        params = {key: reduce(getitem, key.split("."), nested(stored)) for key in axes(run.settings)}
    elif run.settings.sweep.search == "optuna":
        raise InputError(f"The record of the trial {name} is damaged, and its checkpoint is too old to hold settings.")
    else:
        params = configurations(run.settings)[configuration]
    own = {
        key: value for key, value in stored.items() if not (key.startswith(_NOT_FROM_CHECKPOINTS) or is_placement(key))
    }
    trial = Trial(name, configuration, int(parts[2]), params, flat_settings(run.swept_settings(params)) | own)
    _warn(run.folder(trial).absolute() / TRIAL_FILE, "the trial's newest checkpoint")
    run.rebuilt.add(name)
    trial.rungs = dict.fromkeys(map(str, _judged_rungs(run, trial, checkpoint)), 0.0)
    if trial.rungs or trial.objective != run.objective.text:
        rescore(run, trial)
    if STOPPED_EARLY in checkpoint.manifest:
        trial.state = "stopped"
    else:
        trial.state = "done" if checkpoint.steps >= run.settings_of(trial).steps else "interrupted"
    return replace(
        trial,
        steps=checkpoint.steps,
        saved_steps=checkpoint.steps,
        return_mean=checkpoint.manifest["return_mean"],
    )


def _judged_rungs(run: Run, trial: Trial, checkpoint: Checkpoint) -> list[int]:
    """List the rungs at which a trial has had its verdict, since the last change of task that was not planned."""
    settings = run.settings_of(trial)
    if not (rungs := run.rungs(settings.steps)):
        return []
    starts = [start for start, _ in checkpoint.manifest.get("stages", ())]
    edited = max((start for start in starts if settings.stage_at(start) == settings.stage_before(start)), default=0)
    judged = checkpoint.steps if STOPPED_EARLY in checkpoint.manifest else previous_row(checkpoint)
    return [rung for rung in rungs if edited < rung <= judged]


def _changes(location: Location, flat: Flat) -> Flat:
    """Find what resumes have changed: whatever differs from the first settings, which each trial's record keeps."""
    first: list[Flat] = []
    for folder in (location / "trials").children():
        with suppress(InputError):
            first.append(read_trial_record(folder).settings)
    changeable = (key for key in flat if not is_fixed(key) and f"sweep.params.{key}" not in flat)
    return {key: flat[key] for key in changeable if first and all(settings.get(key) != flat[key] for settings in first)}


@cache
def _warn(record: Location, source: str) -> None:
    say(f"Warning: {record} is damaged or missing, so it is rebuilt from {source}. A resume writes it anew.")
