"""`train` and `resume`: make or open the run folder, then launch whatever is unfinished."""

import hashlib
import json
import platform
import re
import shlex
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import partial
from importlib.metadata import version
from typing import Any

import yaml

from longrein_base.errors import InputError, Interrupted, LongreinError
from longrein_base.redaction import redacted
from longrein_base.storage import Location, concurrently
from longrein_cluster.runtime.connect import check_lasting, starts_own_ray
from longrein_cluster.tuning.launch import launch
from longrein_cluster.tuning.objective_check import why_missing
from longrein_cluster.tuning.placement import will_have_gpu
from longrein_cluster.tuning.preflight import check_same_request, check_same_spaces, check_trials, checked_changes
from longrein_cluster.tuning.search import left_to_suggest, missing_trials
from longrein_experiments.console import say
from longrein_experiments.runs.best import choose_anew, rescore
from longrein_experiments.runs.checkpoints import good_checkpoints
from longrein_experiments.runs.edits import set_scores_apart, task_changes
from longrein_experiments.runs.lock import LOCK_FILE, Hold, holding
from longrein_experiments.runs.metrics import read_rows, repair_metrics
from longrein_experiments.runs.opening import TRAIN, open_settings, read_given
from longrein_experiments.runs.ranking import scores_of
from longrein_experiments.runs.reading import open_run, read_trials
from longrein_experiments.runs.records import RUN_FILE, SETTINGS_FILE, Run, Trial
from longrein_experiments.runs.sources import Pathlike
from longrein_experiments.runs.stages import LISTS_STAGES
from longrein_experiments.runs.status import RunStatus, status
from longrein_experiments.runs.stored_settings import read_policies
from longrein_experiments.tracking.ledger import FOLDER as TRACKING
from longrein_experiments.tracking.processes import catch_up, tracked
from longrein_policy.file import save_policy
from longrein_training.checkpoint import POLICY
from longrein_training.configure.checks import why_unread
from longrein_training.configure.keys import dotted, flat_settings, nested
from longrein_training.configure.memory import check_memory
from longrein_training.configure.resolve import parse
from longrein_training.configure.trial import describe_init_from
from longrein_training.migrations import Flat
from longrein_training.trial_spec import TrialSpec

_LIBRARIES = ("longrein", "ray", "jax", "jaxlib", "flax", "optax", "numpy", "gymnasium", "mujoco")


def train(
    experiment: Pathlike | Mapping[str, Any],
    out: Pathlike | None = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    address: str | None = None,
) -> RunStatus:
    """Train from an experiment file or a dict of settings. On a run with the same settings, this resumes it."""
    given = read_given(experiment, overrides)
    location = Location.parse(_default_folder(given) if out is None else out)
    check_lasting(location)
    if (location / RUN_FILE).is_file() or Run.is_at(location):
        check_same_request(open_run(location), given)
        return resume(location, address=address)

    settings, sources = open_settings(given, TRAIN, partial(will_have_gpu, run=location, address=address))
    run = Run(location, given, flat_settings(settings))
    specs = check_trials(run, sources)
    if starts_own_ray(address):  # Otherwise the launch does this, once it knows the cluster's nodes.
        for spec in specs:
            check_memory(spec)
    copies = [file.name for file in run.source_copies.values()]
    ours = (LOCK_FILE, *copies)  # From a launch that was killed before it had a record.
    others = [entry for entry in location.contents() if entry.name not in ours]
    if others or location.is_file():
        raise InputError(f"{location} exists and is not a run. Give --out a new or empty folder.")
    with holding(location) as hold:
        if (location / RUN_FILE).is_file():
            raise InputError(f"Another process has just made a run in {location}.")
        if run.settings.init_from:
            say(describe_init_from(specs[0]))
        for key, file in run.source_copies.items():
            save_policy(sources[key], file)
        try:
            _continue(run, {}, specs, address, hold)
        except InputError:  # The cluster refused the request. Leave nothing that would refuse the corrected one.
            if not run.attempts():
                for made in (RUN_FILE, SETTINGS_FILE, "trials", "logs", TRACKING, *copies):
                    (location / made).remove()
            raise
    return _outcome(run)


def resume(run: Pathlike, changes: Mapping[str, Any] | None = None, *, address: str | None = None) -> RunStatus:
    """Go on with a run from its folder alone. `changes` are settings, such as {"steps": 2e6} to extend it."""
    location, given = Location.parse(run), dotted(changes or {})
    check_lasting(location)
    open_run(location)  # Refuses what is no run, before the lock leaves a file there.
    with holding(location) as hold:
        earlier = open_run(location)
        trials, attempts = read_trials(earlier), earlier.attempts()
        changed = checked_changes(earlier, given, trials)
        for key, value in changed.items():
            old, new = (redacted({key: one})[key] for one in (earlier.flat_settings.get(key, "unset"), value))
            say(f"Changing {key} from {old} to {new}.")
        current = earlier.with_changes(changed)
        sources = read_policies(current.source_copies)
        specs = check_trials(current, sources)
        if any(key.startswith("env_kwargs.") for key in changed):
            others = {key: value for key, value in changed.items() if not key.startswith("env_kwargs.")}
            check_same_spaces(check_trials(earlier.with_changes(others), sources), specs)
        files = [earlier.best_policy(trial) for trial in trials] if "objective" in changed else []
        best_policies = [(file, file.read_bytes()) for file in files if file.is_file()]
        try:
            _continue(current, changed, specs, address, hold)
        except InputError:  # The cluster refused the request, so its changes must not stay.
            if current.attempts() == attempts:
                for added in {trial.name for trial in read_trials(current)} - {trial.name for trial in trials}:
                    (location / "trials" / added).remove()
                _record(earlier, trials)
                for file, content in best_policies:
                    file.write_bytes(content)
            raise
    return _outcome(current)


def _continue(run: Run, changes: Flat, specs: list[TrialSpec], address: str | None, hold: Hold) -> None:
    trials = read_trials(run)
    _apply_objective(run, trials)
    if run.rebuilt:
        _record(run, trials)
    edits = task_changes(run, trials, specs)
    new = list(missing_trials(run, trials))
    waiting = _unfinished(run, trials)
    concurrently(partial(repair_metrics, run), [trial for trial in trials if trial.state in ("done", "stopped")])
    unfinished = {trial.name for trial in waiting}
    ended = [trial for trial in trials if trial.name not in unfinished]
    left = concurrently(partial(_unplayed, run), ended)
    unplayed = {trial.name: steps for trial, steps in zip(ended, left, strict=True) if steps}
    has_work = bool(waiting or new or unplayed or left_to_suggest(run, trials))
    if has_work or changes:
        _add_launch(run, changes, trials)
        for trial in waiting:
            trial.state = "pending" if trial.state == "pending" else "interrupted"
        rescored = [trial for trial in ended if trial.is_outdated or trial.name in edits]
        concurrently(lambda trial: set_scores_apart(run, trial, edits.get(trial.name, [])), waiting + rescored)
        _record(run, waiting + rescored + new)
    if edited := {change: None for trial in ended for change in edits.get(trial.name, ())}:
        say(
            f"The task has changed since {'some trials' if waiting or new else 'the run'} ended ({', '.join(edited)}), "
            "so those policies and scores are of the earlier task. Extend the run, or start another."
        )
    if not has_work:
        catch_up(run)
        if not changes:
            say(f"{run.location} is finished. To extend it: longrein resume {_quoted(run.location)} steps=N")
        return
    try:
        with tracked(run):
            launch(run, trials + new, waiting + new, unplayed, specs, address, hold)
    except Interrupted:
        say(f"Interrupted. To go on: longrein resume {_quoted(run.location)}")
        raise


def _add_launch(run: Run, changes: Flat, trials: list[Trial]) -> None:
    libraries = (*_LIBRARIES, "torch") if run.settings.engine == "rllib" else _LIBRARIES
    versions = {"python": platform.python_version(), **{name: version(name) for name in libraries}}
    earlier = run.launches[-1]["versions"] if run.launches else {}
    if earlier and (moved := [name for name, release in versions.items() if earlier.get(name) != release]):
        say(f"The last launch had other versions of {', '.join(moved)}, so rounding may differ from here on.")
    run.launches.append({"started": f"{datetime.now(UTC):%FT%TZ}", "changes": changes, "versions": versions})
    run.launches[-1][LISTS_STAGES] = True
    if changes:
        run.launches[-1]["changed_at"] = _saved_steps(run, trials)


def _apply_objective(run: Run, trials: list[Trial]) -> None:
    """Score the trials anew if the objective has changed, unless their metrics show that it names no column."""
    objective, attempts = run.objective, run.attempts()
    stale = [trial for trial in trials if trial.objective != objective.text]
    concurrently(partial(rescore, run), stale)
    if stale and not scores_of(trials, objective):  # With the same objective, the environment may have been mended.
        furthest = max(trials, key=lambda trial: trial.saved_steps)
        if reason := why_missing(run.settings_of(furthest), read_rows(run, furthest)):
            raise InputError(reason)

    def apply(trial: Trial) -> None:
        choose_anew(run, trial, list(good_checkpoints(attempts[trial.name])))
        run.save_trial(trial)

    concurrently(apply, stale)


def _unplayed(run: Run, trial: Trial) -> list[int]:
    """List the evaluations that are left of a trial that has ended, with its last policy's if it had none."""
    if not run.settings_of(trial).evaluate.every:
        return []
    evaluations = run.evaluations(trial)
    results = evaluations.results()
    if trial.saved_steps not in {*evaluations.policies(), *results}:
        for newest in run.checkpoints(trial)[:1]:
            evaluations.policy(newest.steps).write_bytes(newest.read(POLICY))
    return evaluations.unevaluated(results)


def _saved_steps(run: Run, trials: list[Trial]) -> dict[str, int]:
    attempts = run.attempts()
    newest = concurrently(lambda trial: next(good_checkpoints(attempts[trial.name]), None), trials)
    return {trial.name: checkpoint.steps for trial, checkpoint in zip(trials, newest, strict=True) if checkpoint}


def _record(run: Run, trials: list[Trial]) -> None:
    run.save()
    flat = flat_settings(run.settings)
    read = {
        key: value for key, value in flat.items() if not (why_unread(run.settings, key) or key.startswith("legacy."))
    }
    readable = yaml.safe_dump(nested(read), sort_keys=False)
    (run.location / SETTINGS_FILE).write_bytes(readable.encode())
    concurrently(run.save_trial, trials)


def _unfinished(run: Run, trials: list[Trial]) -> list[Trial]:
    """A trial is finished only while a good checkpoint bears that out."""
    attempts = run.attempts()

    def is_finished(trial: Trial) -> bool:
        if trial.state != "done":
            return trial.state == "stopped"
        checkpoint = next(good_checkpoints(attempts[trial.name]), None)
        budget = run.settings_of(trial).steps
        return checkpoint is not None and checkpoint.steps >= budget

    return [trial for trial, done in zip(trials, concurrently(is_finished, trials), strict=True) if not done]


def _outcome(run: Run) -> RunStatus:
    result = status(run.location)
    if bad := [trial for trial in result.trials if trial.state not in ("done", "stopped")]:
        first_with: dict[str, str] = {}  # By error, the name of a trial.
        for trial in bad:
            first_with.setdefault(trial.error or "It could not be saved.", trial.name)
        lines = [f"{name}: {error}" for error, name in first_with.items()][:3]
        count = f"{len(bad)} of {len(result.trials)} trials" if len(result.trials) > 1 else "The trial"
        raise LongreinError(
            "\n".join([f"{count} failed.", *lines, f"To retry: longrein resume {_quoted(run.location)}"])
        )
    return result


def _default_folder(given: Flat) -> str:
    """The same command gives the same folder, and so resumes; any other gives a new one."""
    settings = parse(given)
    name = re.sub(r"[^\w.-]+", "-", settings.env).strip(".-")
    request = json.dumps(given, sort_keys=True)
    return f"runs/{name}-{settings.algo}-{hashlib.sha256(request.encode()).hexdigest()[:6]}"


def _quoted(location: Location) -> str:
    return shlex.quote(str(location))
