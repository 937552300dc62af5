"""`train` and `resume`: make or open the run folder, then launch whatever is unfinished."""

import hashlib
import json
import platform
import re
import shlex
import threading
from collections.abc import Mapping
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

import yaml

from longrein_cluster.console import say
from longrein_cluster.lock import LOCK_FILE, holding
from longrein_cluster.runs import RUN_FILE, SETTINGS_FILE, Flat, Run, Trial, good_checkpoints
from longrein_cluster.sources import Pathlike, load_source
from longrein_cluster.status import RunStatus, status
from longrein_cluster.tuning.launch import launch
from longrein_cluster.tuning.preflight import check_lasting, check_plans, checked_changes, differences
from longrein_cluster.tuning.search import missing_trials
from longrein_policy.errors import InputError, Interrupted, LongreinError
from longrein_policy.file import read_policy, save_policy
from longrein_policy.storage import Location
from longrein_training.plan import Plan, inheritance
from longrein_training.settings.resolve import dotted, flat_settings, resolve, validate
from longrein_training.settings.text import read_experiment

_LIBRARIES = ("longrein", "ray", "jax", "jaxlib", "flax", "optax", "numpy", "gymnasium", "mujoco")


def train(
    experiment: Pathlike | Mapping[str, Any],
    out: Pathlike | None = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    address: str | None = None,
) -> RunStatus:
    """Train from an experiment file or a dict of settings. On a run with the same settings, this resumes it."""
    base = experiment if isinstance(experiment, Mapping) else read_experiment(Location.parse(experiment))
    late = dotted(overrides or {})
    given = dotted(base) | late
    for key in (key for key in late if f"sweep.params.{key}" in given):
        raise InputError(f"The sweep sets {key!r} for each trial. To fix its value, give sweep.params.{key}=[VALUE].")
    if "env" not in given and isinstance(envs := given.get("sweep.params.env"), list) and envs:
        given["env"] = envs[0]
    settings = resolve(given)
    location = Location.parse(_default_folder(given, settings.algo) if out is None else out)
    check_lasting(location)
    run = Run(location, given, flat_settings(settings))
    if (location / RUN_FILE).is_file():
        earlier = Run.open(location)
        # The same request resumes the run even if a newer Longrein has other presets.
        if given != earlier.given and (lines := differences(earlier, run.settings)):
            advice = f"Choose another --out, or change the run with `longrein resume {_quoted(location)} KEY=VALUE`."
            raise InputError("\n".join([f"{location} is a run with other settings:", *lines.values(), advice]))
        return resume(location, address=address)

    source = load_source(settings.init_from) if settings.init_from else None
    plans = check_plans(run, source.policy if source else None)
    ours = (LOCK_FILE, run.initial_policy.name)  # From a launch that was killed before it had a record.
    others = [entry for entry in location.children() if entry.name not in ours and not entry.name.endswith(".partial")]
    if others or location.is_file():
        raise InputError(f"{location} exists and is not a run. Give --out a new or empty folder.")
    with holding(location) as lost:
        if (location / RUN_FILE).is_file():
            raise InputError(f"Another process has just made a run in {location}.")
        if source:
            say("\n".join([*source.notes, inheritance(plans[0])]))
            save_policy(source.policy, run.initial_policy)
        try:
            _carry_on(run, {}, plans, address, lost)
        except InputError:  # The cluster refused the request. Leave nothing that would refuse the corrected one.
            if not run.attempts():
                for made in (RUN_FILE, SETTINGS_FILE, "trials", "logs", run.initial_policy.name):
                    (location / made).remove()
            raise
    return _outcome(run)


def resume(run: Pathlike, changes: Mapping[str, Any] | None = None, *, address: str | None = None) -> RunStatus:
    """Go on with a run from its folder alone. `changes` are settings, such as {"steps": 2e6} to extend it."""
    location, given = Location.parse(run), dotted(changes or {})
    check_lasting(location)
    Run.open(location)  # Refuses what is no run, before the lock leaves a file there.
    with holding(location) as lost:
        earlier, folder = Run.open(location), Run.open(location)
        trials, attempts = earlier.trials(), earlier.attempts()
        changed = checked_changes(folder, given, trials)
        for key, value in changed.items():
            say(f"Changing {key} from {folder.settings.get(key, 'unset')} to {value}.")
        for flat in (folder.given, folder.settings, folder.changes):
            flat |= changed
        plans = check_plans(folder, read_policy(folder.initial_policy) if folder.settings["init_from"] else None)
        try:
            _carry_on(folder, changed, plans, address, lost)
        except InputError:  # The cluster refused the request, so its changes must not stay.
            if folder.attempts() == attempts:
                for added in {trial.name for trial in folder.trials()} - {trial.name for trial in trials}:
                    (location / "trials" / added).remove()
                _record(earlier, trials)
            raise
    return _outcome(folder)


def _carry_on(run: Run, changes: Flat, plans: list[Plan], address: str | None, lost: threading.Event) -> None:
    trials, settings = run.trials(), validate(run.settings)
    new = list(missing_trials(run, trials))
    waiting = _unfinished(run, trials)
    is_searching = settings.sweep.search == "optuna" and len(trials + new) < settings.sweep.samples * len(
        settings.seeds
    )
    if not (waiting or new or is_searching or changes):
        return say(f"{run.location} is finished. To extend it: longrein resume {_quoted(run.location)} steps=N")

    libraries = (*_LIBRARIES, "torch") if settings.engine == "rllib" else _LIBRARIES
    versions = {"python": platform.python_version(), **{name: version(name) for name in libraries}}
    if run.launches and (moved := [k for k, v in versions.items() if run.launches[-1]["versions"].get(k) != v]):
        say(f"The last launch had other versions of {', '.join(moved)}, so rounding may differ from here on.")
    run.launches.append({"started": f"{datetime.now(UTC):%FT%TZ}", "changes": changes, "versions": versions})
    for trial in waiting:
        trial.state = "pending" if trial.state == "pending" else "interrupted"
    _record(run, waiting + new)
    if not (waiting or new or is_searching):
        return None
    try:
        return launch(run, trials + new, waiting + new, plans, address, lost)
    except Interrupted:
        say(f"Interrupted. To go on: longrein resume {_quoted(run.location)}")
        raise


def _record(run: Run, trials: list[Trial]) -> None:
    run.save()
    readable = yaml.safe_dump(validate(run.settings).model_dump(), sort_keys=False)
    (run.location / SETTINGS_FILE).write_bytes(readable.encode())
    for trial in trials:
        run.save_trial(trial)


def _unfinished(run: Run, trials: list[Trial]) -> list[Trial]:
    """A trial is finished only while a good checkpoint and its metrics bear that out."""
    attempts = run.attempts()

    def is_finished(trial: Trial) -> bool:
        if trial.state != "done":
            return trial.state == "stopped"
        checkpoint = next(good_checkpoints(attempts[trial.name]), None)
        budget = (trial.settings | run.changes)["steps"]
        return checkpoint is not None and checkpoint.steps >= budget and run.metrics(trial).is_file()

    return [trial for trial in trials if not is_finished(trial)]


def _outcome(run: Run) -> RunStatus:
    result = status(run.location)
    if bad := [trial for trial in result.trials if trial.state not in ("done", "stopped")]:
        errors = {trial.error or "It could not be saved.": trial.name for trial in reversed(bad)}
        lines = [f"{name}: {error}" for error, name in list(errors.items())[::-1][:3]]
        count = f"{len(bad)} of {len(result.trials)} trials" if len(result.trials) > 1 else "The trial"
        raise LongreinError(
            "\n".join([f"{count} failed.", *lines, f"To retry: longrein resume {_quoted(run.location)}"])
        )
    return result


def _default_folder(given: Flat, algo: str) -> str:
    """The same command gives the same folder, and so resumes; any other gives a new one."""
    name = re.sub(r"[^\w.-]+", "-", str(given["env"])).strip(".-")
    return f"runs/{name}-{algo}-{hashlib.sha256(json.dumps(given, sort_keys=True).encode()).hexdigest()[:6]}"


def _quoted(location: Location) -> str:
    return shlex.quote(str(location))
