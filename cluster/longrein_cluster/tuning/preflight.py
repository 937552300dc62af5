"""Everything about a run that can be checked before Ray starts."""

import json
from pathlib import Path

from longrein_cluster.connect import in_ray_job
from longrein_cluster.runs import Flat, Run, Trial
from longrein_cluster.tuning.search import PRESET_KEYS, swept_settings
from longrein_policy.errors import InputError
from longrein_policy.policy import Policy
from longrein_policy.storage import Location
from longrein_training.envs.interface import EnvSpec
from longrein_training.envs.sources import env_source
from longrein_training.plan import Plan, make_plan
from longrein_training.settings.resolve import flat_settings, validate
from longrein_training.settings.rllib import SHAPING
from longrein_training.settings.schema import FIELDS, FIXED
from longrein_training.settings.sweep import axes, configurations


def check_plans(run: Run, start: Policy | None) -> list[Plan]:
    """Check each configuration against its environment, and each end and choice of the search space."""
    specs: dict[str, EnvSpec] = {}
    settings = validate(run.settings)
    drawn = configurations(settings)
    edges = [drawn[0] | {key: value} for key, axis in axes(settings).items() for value in axis.values]
    plans = []
    for params in drawn + edges:
        swept = swept_settings(run, params)
        if (key := json.dumps([swept.env, swept.env_kwargs, swept.domain_randomization])) not in specs:
            specs[key] = env_source(swept).spec
        plans.append(make_plan(swept, specs[key], start))
    return plans


def check_lasting(location: Location) -> None:
    """A job's working folder is a copy inside Ray's temporary folder."""
    parts = Path(location.absolute().path).parts
    if location.is_local and in_ray_job() and any(part.startswith("session_") for part in parts):
        raise InputError(
            f"In a Ray job, {location} lies in Ray's temporary folder and would be lost. "
            "Give an absolute path that every node mounts, or s3://BUCKET/PATH."
        )


def differences(run: Run, settings: Flat) -> dict[str, str]:
    """A line for each setting that differs from the run's."""

    def shown(flat: Flat, key: str) -> str:
        return json.dumps(flat[key]) if key in flat else "unset"

    stored = flat_settings(validate(run.settings))  # With the defaults of settings that are newer than the run.
    keys = [key for key in stored | settings if shown(stored, key) != shown(settings, key)]
    return {key: f"  {key}: {shown(stored, key)} in the run, {shown(settings, key)} now" for key in keys}


def checked_changes(run: Run, given: Flat, trials: list[Trial]) -> Flat:
    """The settings that a resume changes. Each is applied, or refused here with both values."""
    settings = flat_settings(validate(run.settings | given))
    lines = differences(run, settings)
    changes = {key: settings.get(key) for key in lines}

    def refuse(keys: list[str], reason: str) -> None:
        if keys:
            raise InputError("\n".join([reason, *(lines.get(key, f"  {key}: {given.get(key)} now") for key in keys)]))

    fixed = [key for key in lines if key in FIXED or key.startswith(("env_kwargs.", "sweep.params.", *SHAPING))]
    refuse(fixed, "A resume cannot change what shapes the saved state. Start a new run, with init_from if you like.")
    refuse([key for key in given if f"sweep.params.{key}" in settings], "The sweep sets these for each trial:")
    refuse(list(filter(validate(settings).ignores, changes)), f"The run uses {settings['algo']}, so it has no use for:")
    if "seeds" in changes and not set(run.settings["seeds"]) <= set(settings["seeds"]):
        refuse(["seeds"], "A resume can add seeds but not remove any.")
    if settings["sweep.samples"] < run.settings["sweep.samples"]:
        refuse(["sweep.samples"], "A resume can add samples but not remove any.")
    furthest = max((trial.saved_steps for trial in trials), default=0)
    if settings["steps"] < min(furthest, run.settings["steps"]):
        refuse(["steps"], f"The run is already at step {furthest:,}.")
    if any(f"sweep.params.{key}" in settings for key in PRESET_KEYS):  # Then trials can differ from the run's value.
        changes |= {key: settings[key] for key in given if key in FIELDS.keys() - FIXED}
    return changes
