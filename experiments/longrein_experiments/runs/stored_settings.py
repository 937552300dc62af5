"""Finds what a checkpoint needs to go on outside a launch: its settings, their policies and its environment."""

from collections.abc import Mapping

from longrein_base.errors import InputError
from longrein_base.storage import Location
from longrein_experiments.console import say
from longrein_experiments.runs.opening import load_sources
from longrein_experiments.runs.sources import find_checkpoint, owner_of
from longrein_policy.file import read_policy
from longrein_policy.policy import Policy
from longrein_training.checkpoint import Checkpoint
from longrein_training.configure.keys import dotted, flat_settings, sources
from longrein_training.configure.resolve import resolve, validate
from longrein_training.envs.loading import CALLABLE, is_imported
from longrein_training.migrations import Flat
from longrein_training.settings.schema import Settings


def read_policies(files: Mapping[str, Location]) -> dict[str, Policy]:
    return {key: read_policy(file) for key, file in files.items()}


def checkpoint_at(location: Location) -> Checkpoint:
    """Open the checkpoint at a location, or the newest one of the trial or run that is there."""
    if Checkpoint.is_at(location):
        return Checkpoint.open(location)
    found = find_checkpoint(location) if location.is_dir() else None
    if not found:
        problem = "is not a checkpoint, a trial or a run" if location.exists() else "does not exist"
        raise InputError(f"{location} {problem}. To start from a policy alone, use the setting init_from.")
    checkpoint, notes = found
    say("\n".join(notes))
    return checkpoint


def stored_settings(checkpoint: Checkpoint, given: Flat) -> tuple[Settings, dict[str, Policy], bool]:
    """Give a checkpoint's settings, the policies that they name, and whether it lies in a run."""
    owner = owner_of(checkpoint)
    if checkpoint.settings:
        settings = validate(checkpoint.settings)
        return settings, {key: checkpoint.source(key) for key in sources(settings)}, owner is not None
    if owner:
        run, trial = owner
        return run.settings_of(trial), read_policies(run.source_copies), True
    if not given:
        raise InputError(
            f"{checkpoint.location} is of a version that holds no settings, and lies in no run. "
            "Give those that it was trained with as the second argument."
        )
    policy, manifest = read_policy(checkpoint.policy), checkpoint.manifest
    known = dotted({"env": policy.env, "env_kwargs": policy.env_kwargs, "algo": manifest["algo"]})
    resolved = resolve(known | {"seeds": [manifest["seed"]]} | given, may_import=False)
    settings = settings_for(checkpoint, resolved)
    return settings, load_sources(settings), False


def settings_for(checkpoint: Checkpoint, settings: Settings) -> Settings:
    """Add to settings from elsewhere, such as a Tune config, whatever the checkpoint keeps of an older format."""
    return validate(checkpoint.with_own_legacy(flat_settings(settings)))


def check_importable(name: str, argument: str, is_in_run: bool) -> None:
    """Refuse a name that the user must give again, since a checkpoint from elsewhere must not choose what code runs."""
    if name.startswith(CALLABLE):
        raise InputError(f"The checkpoint was trained on {name.partition(':')[2]}. Give that again with {argument}.")
    if not is_in_run and not is_imported(name):
        raise InputError(
            f"The checkpoint names {name!r}, and using that runs the module {name.partition(':')[0]!r}. "
            f"If you trust the module, give that name with {argument}."
        )
