"""Turns what a user gives into checked settings, for `train`, `longrein.Trainer` and `longrein.Trainable`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from longrein_base.errors import InputError
from longrein_base.storage import Location
from longrein_experiments.console import say
from longrein_experiments.runs.sources import Pathlike, load_source
from longrein_policy.policy import Policy
from longrein_training.configure.checks import unread_warnings
from longrein_training.configure.keys import dotted, sources
from longrein_training.configure.resolve import resolve
from longrein_training.configure.text import read_experiment
from longrein_training.migrations import Flat
from longrein_training.settings.schema import Settings


@dataclass(frozen=True)
class Caller:
    """What the code that opens settings can do with them."""

    unread: Mapping[tuple[str, ...], str]  # For the starts of keys that it does not read, the end of the warning.
    sweep_refusal: str | None = None  # If it trains a single trial, what to say to a sweep,
    seeds_refusal: str | None = None  # and to several seeds.


_RUN_ONLY = ("evaluate.", "objective", "track")
_USE_TUNE = "In a Tuner of your own, a trial takes one seed and no 'sweep'. Use Tune's search spaces."
TRAIN = Caller({})
TRAINABLE = Caller({_RUN_ONLY: " in a Tuner of your own."}, _USE_TUNE, _USE_TUNE)
TRAINER = Caller(
    {
        ("checkpoint.",): ", as a Trainer saves only when you call save().",
        _RUN_ONLY: ", which only longrein.train does.",
    },
    "A Trainer is one trial, so it takes no 'sweep'. Use longrein.train.",
    "A Trainer is one trial, and 'seeds' is {seeds}. Choose one with seed=.",
)


def read_given(experiment: Pathlike | Mapping[str, Any], overrides: Mapping[str, Any] | None = None) -> Flat:
    """Give the settings of an experiment file or a dict by dotted key, with the overrides on top."""
    base = experiment if isinstance(experiment, Mapping) else read_experiment(Location.parse(experiment))
    on_top = dotted(overrides or {})
    given = dotted(base) | on_top
    if swept := [key for key in on_top if f"sweep.params.{key}" in given]:
        key = swept[0]
        raise InputError(f"The sweep sets {key!r} for each trial. To fix its value, give sweep.params.{key}=[VALUE].")
    swept_envs = given.get("sweep.params.env")
    if "env" not in given and isinstance(swept_envs, list) and swept_envs:
        given["env"] = swept_envs[0]
    return given


def open_settings(
    given: Flat, caller: Caller, has_gpu: Callable[[Settings], bool], *, maker: object = None
) -> tuple[Settings, dict[str, Policy]]:
    """Check the given settings over their preset, warn of those that nothing reads, and load the policies they name.

    `has_gpu` is asked only where a GPU would change the preset. `maker` is a class or function that stands for `env`.
    """
    settings = resolve(given, has_gpu, maker=maker)
    if caller.sweep_refusal and settings.sweep.params:
        raise InputError(caller.sweep_refusal)
    if caller.seeds_refusal and len(settings.seeds) > 1:
        raise InputError(caller.seeds_refusal.format(seeds=settings.seeds))
    for warning in unread_warnings(settings, given):
        say(warning)
    for starts, reason in caller.unread.items():
        if unread := [repr(key) for key in given if key.startswith(starts)]:
            say(f"Warning: nothing reads {', '.join(unread)}{reason}")
    return settings, load_sources(settings)


def load_sources(settings: Settings) -> dict[str, Policy]:
    """Load the policies that the settings name, by key, and tell the user what was chosen or assumed."""
    policies = {}
    for key, source in sources(settings).items():
        loaded = load_source(source)
        policies[key] = loaded.policy
        for note in loaded.notes:
            say(note)
    return policies
