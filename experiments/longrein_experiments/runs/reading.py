"""Opens a run and reads its trials. A record that is damaged or missing is rebuilt."""

import re
from functools import partial

from longrein_base.errors import InputError
from longrein_base.storage import Location, concurrently
from longrein_experiments.runs.best import best_score
from longrein_experiments.runs.json_records import UNREADABLE
from longrein_experiments.runs.records import (
    RUN_FILE,
    TRIAL_FILE,
    TRIAL_NAME,
    Run,
    Trial,
    read_run_record,
    read_trial_record,
)


def open_run(location: Location) -> Run:
    if not ((location / RUN_FILE).is_file() or Run.is_at(location)):
        problem = f"is not a Longrein run: it has no {RUN_FILE}" if location.exists() else "does not exist"
        raise InputError(f"{location} {problem}.")
    try:
        return read_run_record(location)
    except UNREADABLE:
        from longrein_experiments.runs.rebuild import rebuild_run  # It loads the settings' schema, which is slow.

        return rebuild_run(location)


def read_trials(run: Run) -> list[Trial]:
    """Read all trials of a run, in the order of their configurations and seeds."""
    names = {folder.name for folder in (run.location / "trials").children()} | run.attempts().keys()
    trials = filter(None, concurrently(partial(read_trial, run), sorted(names)))
    return sorted(trials, key=lambda trial: (trial.configuration, trial.seed))


def read_trial(run: Run, name: str) -> Trial | None:
    """Read one trial. A stray file gives None, and so does a new trial that has neither record nor checkpoint."""
    folder = run.location / "trials" / name
    if not re.fullmatch(TRIAL_NAME, name) and not (folder / TRIAL_FILE).is_file():
        return None
    try:
        trial = read_trial_record(folder)
    except UNREADABLE:
        from longrein_experiments.runs.rebuild import rebuild_trial

        return rebuild_trial(run, name)
    if run.objective.is_evaluated and trial.score is not None and trial.best_score is None:  # As before format 3.
        trial.best_score = best_score(run, trial)
    return trial
