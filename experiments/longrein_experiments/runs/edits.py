"""Finds what has changed in the task at a resume, for messages and ranking. Each trial starts its own stage."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial

from longrein_base.storage import concurrently
from longrein_experiments.runs.checkpoints import newest_manifest
from longrein_experiments.runs.evaluations import Result
from longrein_experiments.runs.records import Run, Trial
from longrein_training.configure.resolve import in_stage
from longrein_training.identity import ARGUMENTS, Task, changes_between, identify_anew, identify_arguments
from longrein_training.identity.code import CODE
from longrein_training.stages import task_of
from longrein_training.trial_spec import TrialSpec


def task_changes(run: Run, trials: Sequence[Trial], checked: Sequence[TrialSpec]) -> dict[str, list[str]]:
    """Name what has changed since each trial's newest checkpoint, for the trials where anything has."""
    attempts, found = run.attempts(), {}
    again = cache(lambda index: identify_anew(checked[index].settings))
    newest = concurrently(lambda trial: newest_manifest(attempts[trial.name]), trials)
    for trial, checkpoint in zip(trials, newest, strict=True):
        settings = run.settings_of(trial)
        of_env = [index for index, spec in enumerate(checked) if spec.settings.env == settings.env]
        if not (checkpoint and of_env):
            continue
        settings = in_stage(settings, settings.stage_before(checkpoint.steps))
        index = next((index for index in of_env if checked[index].settings.env_kwargs == settings.env_kwargs), None)
        if index is None:  # A search or a stage chose its arguments, so its model has not been made here.
            code = {part: digest for part, digest in checked[of_env[0]].env.task.items() if part.startswith(CODE)}
            now: Task = identify_arguments(settings.env_kwargs) | code
        else:
            now = checked[index].env.task
        if changes := changes_between(task_of(checkpoint, settings.env), now, partial(again, index)):
            found[trial.name] = changes
    return found


def set_scores_apart(run: Run, trial: Trial, changes: list[str]) -> None:
    """Keep what a trial scored on its earlier task from being compared with scores on today's."""
    trial.is_outdated = bool(changes)
    if changes:
        trial.rungs = {}
    if set(changes) - {ARGUMENTS}:  # A policy holds its own arguments, but is evaluated in today's code and model.
        evaluations = run.evaluations(trial)
        results = evaluations.results()
        for steps in evaluations.unevaluated(results):
            waiting = results.get(steps, Result(error="The task was edited before this policy was evaluated."))
            evaluations.write(steps, replace(waiting, is_after_edit=True))
