"""Finds what is left to do in a run, and brings its records up to date for a launch."""

import platform
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from importlib.metadata import version

import yaml

from longrein_base.errors import InputError
from longrein_base.storage import Location, concurrently
from longrein_experiments.console import say
from longrein_experiments.launching.objective_check import why_missing
from longrein_experiments.launching.search import left_to_suggest, missing_trials
from longrein_experiments.runs.best import choose_anew, rescore
from longrein_experiments.runs.checkpoints import good_checkpoints
from longrein_experiments.runs.edits import set_scores_apart, task_changes
from longrein_experiments.runs.metrics import read_rows, repair_metrics
from longrein_experiments.runs.ranking import scores_of
from longrein_experiments.runs.reading import read_trials
from longrein_experiments.runs.records import SETTINGS_FILE, Run, Trial
from longrein_experiments.runs.stages import LISTS_STAGES
from longrein_training.checkpoint import POLICY
from longrein_training.configure.checks import settings_in_use
from longrein_training.configure.keys import nested
from longrein_training.engines import ENGINES
from longrein_training.migrations import Flat
from longrein_training.trial_spec import TrialSpec

_LIBRARIES = ("longrein", "ray", "jax", "jaxlib", "flax", "optax", "numpy", "gymnasium", "mujoco")


@dataclass(frozen=True)
class Plan:
    """The work of one launch."""

    run: Run
    specs: list[TrialSpec]  # Of the configurations that were checked.
    trials: list[Trial]  # All of the run's. The search adds to them.
    waiting: list[Trial]  # Those that need training.
    unevaluated: list[Trial]  # Those that have ended, but have policies without a result.

    @property
    def to_suggest(self) -> int:
        return left_to_suggest(self.run, self.trials)

    @property
    def has_work(self) -> bool:
        return bool(self.waiting or self.unevaluated or self.to_suggest)

    @property
    def log(self) -> Location:
        return self.run.location / "logs" / f"launch-{len(self.run.launches)}.log"


def plan_launch(run: Run, changes: Flat, specs: list[TrialSpec]) -> Plan:
    """Repair the run, find its work, and record the launch if there is any, or if it `changes` a setting."""
    trials = read_trials(run)
    _apply_objective(run, trials)
    if run.rebuilt:
        write_records(run, trials)
    concurrently(partial(repair_metrics, run), [trial for trial in trials if trial.state in ("done", "stopped")])
    edits, new = task_changes(run, trials, specs), list(missing_trials(run, trials))
    unfinished, ended = _split_by_finished(run, trials)
    are_unevaluated = concurrently(partial(_has_evaluations_left, run), ended)
    unevaluated = [trial for trial, is_unevaluated in zip(ended, are_unevaluated, strict=True) if is_unevaluated]
    plan = Plan(run, specs, trials + new, unfinished + new, unevaluated)

    if plan.has_work or changes:
        _add_launch(run, changes, trials)
        for trial in unfinished:
            trial.state = "pending" if trial.state == "pending" else "interrupted"
        affected = unfinished + [trial for trial in ended if trial.is_outdated or trial.name in edits]
        concurrently(lambda trial: set_scores_apart(run, trial, edits.get(trial.name, [])), affected)
        write_records(run, affected + new)
    if edited := dict.fromkeys(change for trial in ended for change in edits.get(trial.name, ())):
        say(
            f"The task has changed since {'some trials' if plan.waiting else 'the run'} ended ({', '.join(edited)}), "
            "so those policies and scores are of the earlier task. Extend the run, or start another."
        )
    return plan


def write_records(run: Run, trials: list[Trial]) -> None:
    """Write run.json, settings.yaml and the records of these trials."""
    run.save()
    readable = yaml.safe_dump(nested(settings_in_use(run.settings)), sort_keys=False)
    (run.location / SETTINGS_FILE).write_bytes(readable.encode())
    concurrently(run.save_trial, trials)


def _add_launch(run: Run, changes: Flat, trials: list[Trial]) -> None:
    libraries = (*_LIBRARIES, *ENGINES[run.settings.engine].libraries)
    versions = {"python": platform.python_version(), **{name: version(name) for name in libraries}}
    earlier = run.launches[-1]["versions"] if run.launches else {}
    if earlier and (moved := [name for name, release in versions.items() if earlier.get(name) != release]):
        say(f"The last launch had other versions of {', '.join(moved)}, so rounding may differ from here on.")
    launch = {"started": f"{datetime.now(UTC):%FT%TZ}", "changes": changes, "versions": versions, LISTS_STAGES: True}
    if changes:
        launch["changed_at"] = _saved_steps(run, trials)
    run.launches.append(launch)


def _apply_objective(run: Run, trials: list[Trial]) -> None:
    """Score the trials anew if the objective has changed, unless their metrics show that it names no column."""
    objective, attempts = run.objective, run.attempts()
    stale = [trial for trial in trials if trial.objective != objective.text]
    concurrently(partial(rescore, run), stale)
    if stale and not scores_of(trials, objective):  # With the same objective, the environment may have been fixed.
        furthest = max(trials, key=lambda trial: trial.saved_steps)
        if reason := why_missing(run.settings_of(furthest), read_rows(run, furthest)):
            raise InputError(reason)

    def apply(trial: Trial) -> None:
        choose_anew(run, trial, list(good_checkpoints(attempts[trial.name])))
        run.save_trial(trial)

    concurrently(apply, stale)


def _has_evaluations_left(run: Run, trial: Trial) -> bool:
    """Tell whether an ended trial has a policy to evaluate. Its last is stored for that, if it never was."""
    if not run.settings_of(trial).evaluate.every:
        return False
    evaluations = run.evaluations(trial)
    results = evaluations.results()
    if trial.saved_steps not in {*evaluations.policies(), *results} and (checkpoints := run.checkpoints(trial)):
        evaluations.policy(checkpoints[0].steps).write_bytes(checkpoints[0].read(POLICY))
    return bool(evaluations.unevaluated(results))


def _saved_steps(run: Run, trials: list[Trial]) -> dict[str, int]:
    """Find the steps of each trial's newest good checkpoint, by name, for those that have one."""
    attempts = run.attempts()
    newest = concurrently(lambda trial: next(good_checkpoints(attempts[trial.name]), None), trials)
    return {trial.name: checkpoint.steps for trial, checkpoint in zip(trials, newest, strict=True) if checkpoint}


def _split_by_finished(run: Run, trials: list[Trial]) -> tuple[list[Trial], list[Trial]]:
    """Give the trials that need training, and the others. A trial is done only while a good checkpoint shows it."""
    saved = _saved_steps(run, [trial for trial in trials if trial.state == "done"])
    unfinished, ended = [], []
    for trial in trials:
        is_done = trial.name in saved and saved[trial.name] >= run.settings_of(trial).steps
        if is_done or trial.state == "stopped":
            ended.append(trial)
        else:
            unfinished.append(trial)
    return unfinished, ended
