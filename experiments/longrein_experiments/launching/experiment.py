"""Makes or opens a run folder, and launches whatever is unfinished in it."""

import hashlib
import json
import re
import shlex
from functools import partial

from longrein_base.errors import InputError, Interrupted, LongreinError
from longrein_base.redaction import redacted
from longrein_base.storage import Location
from longrein_experiments.console import say
from longrein_experiments.launching.launch import Cluster, launch
from longrein_experiments.launching.plan import plan_launch, write_records
from longrein_experiments.launching.preflight import (
    check_same_request,
    check_same_spaces,
    check_trials,
    checked_changes,
)
from longrein_experiments.runs.lock import LOCK_FILE, Lock, locked
from longrein_experiments.runs.opening import TRAIN, open_settings
from longrein_experiments.runs.reading import open_run, read_trials
from longrein_experiments.runs.records import RUN_FILE, SETTINGS_FILE, Run
from longrein_experiments.runs.sources import Pathlike
from longrein_experiments.runs.status import RunStatus, status
from longrein_experiments.runs.stored_settings import read_policies
from longrein_experiments.tracking.ledger import FOLDER as TRACKING
from longrein_experiments.tracking.processes import catch_up, tracked
from longrein_policy.file import save_policy
from longrein_training.configure.keys import flat_settings
from longrein_training.configure.memory import check_memory
from longrein_training.configure.resolve import parse
from longrein_training.configure.trial import describe_init_from
from longrein_training.migrations import Flat
from longrein_training.trial_spec import TrialSpec


def train(given: Flat, out: Pathlike | None, cluster: Cluster) -> RunStatus:
    """Make a run from the given settings and launch it. On a run with the same settings, this resumes it."""
    location = Location.parse(_default_folder(given) if out is None else out)
    cluster.check_output(location)
    if (location / RUN_FILE).is_file() or Run.is_at(location):
        check_same_request(open_run(location), given)
        return resume(location, {}, cluster)

    settings, sources = open_settings(given, TRAIN, partial(cluster.will_have_gpu, run=location))
    run = Run(location, given, flat_settings(settings))
    specs = check_trials(run, sources)
    if cluster.is_this_machine:  # Otherwise the launch does this, once it knows the cluster's nodes.
        for spec in specs:
            check_memory(spec)
    copies = [file.name for file in run.source_copies.values()]
    ours = (LOCK_FILE, *copies)  # From a launch that was killed before it had a record.
    others = [entry for entry in location.contents() if entry.name not in ours]
    if others or location.is_file():
        raise InputError(f"{location} exists and is not a run. Give --out a new or empty folder.")
    with locked(location) as lock:
        if (location / RUN_FILE).is_file():
            raise InputError(f"Another process has just made a run in {location}.")
        if run.settings.init_from:
            say(describe_init_from(specs[0]))
        for key, file in run.source_copies.items():
            save_policy(sources[key], file)
        try:
            _continue(run, {}, specs, cluster, lock)
        except InputError:  # The cluster refused the request. Leave nothing that would refuse the corrected one.
            if not run.attempts():
                for made in (RUN_FILE, SETTINGS_FILE, "trials", "logs", TRACKING, *copies):
                    (location / made).remove()
            raise
    return _outcome(run)


def resume(location: Location, given: Flat, cluster: Cluster) -> RunStatus:
    """Apply the given changes of settings to a run, and launch whatever is unfinished."""
    cluster.check_output(location)
    open_run(location)  # Refuses what is no run, before the lock leaves a file there.
    with locked(location) as lock:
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
            _continue(current, changed, specs, cluster, lock)
        except InputError:  # The cluster refused the request, so its changes must not stay.
            if current.attempts() == attempts:
                for added in {trial.name for trial in read_trials(current)} - {trial.name for trial in trials}:
                    (location / "trials" / added).remove()
                write_records(earlier, trials)
                for file, content in best_policies:
                    file.write_bytes(content)
            raise
    return _outcome(current)


def _continue(run: Run, changes: Flat, specs: list[TrialSpec], cluster: Cluster, lock: Lock) -> None:
    plan = plan_launch(run, changes, specs)
    if not plan.has_work:
        catch_up(run)
        if not changes:
            say(f"{run.location} is finished. To extend it: longrein resume {_quoted(run.location)} steps=N")
        return
    try:
        with tracked(run):
            launch(plan, cluster, lock)
    except Interrupted:
        say(f"Interrupted. To go on: longrein resume {_quoted(run.location)}")
        raise


def _outcome(run: Run) -> RunStatus:
    """Give the status of a run whose launch has ended, or raise with the errors of its trials."""
    result = status(run.location)
    failed = [trial for trial in result.trials if trial.state not in ("done", "stopped")]
    if not failed:
        return result
    first_with: dict[str, str] = {}  # By error, the name of a trial.
    for trial in failed:
        first_with.setdefault(trial.error or "It could not be saved.", trial.name)
    lines = [f"{name}: {error}" for error, name in first_with.items()][:3]
    count = f"{len(failed)} of {len(result.trials)} trials" if len(result.trials) > 1 else "The trial"
    raise LongreinError("\n".join([f"{count} failed.", *lines, f"To retry: longrein resume {_quoted(run.location)}"]))


def _default_folder(given: Flat) -> str:
    """Name a folder after the settings, so that the same command resumes its run and any other makes a new one."""
    settings = parse(given)
    name = re.sub(r"[^\w.-]+", "-", settings.env).strip(".-")
    request = json.dumps(given, sort_keys=True)
    return f"runs/{name}-{settings.algo}-{hashlib.sha256(request.encode()).hexdigest()[:6]}"


def _quoted(location: Location) -> str:
    return shlex.quote(str(location))
