"""What identifies a task, so that a change to it can start a stage: its arguments, the user's code and its model."""

import hashlib
import inspect
import json
from collections.abc import Callable, Mapping
from functools import partial
from types import FunctionType

import gymnasium

from longrein_base.redaction import redacted
from longrein_training.envs.interface import EnvMaker
from longrein_training.envs.loading import load, module_name, wrappers_of
from longrein_training.identity.code import CODE, user_code_of
from longrein_training.identity.model import MODEL, model_values
from longrein_training.identity.values import plain_value
from longrein_training.settings.schema import Settings

Task = Mapping[str, str]  # A digest for each part of a task, by the part's name.
ARGUMENTS = "env_kwargs"


def identify(settings: Settings, made: object, maker: EnvMaker | None = None) -> Task:
    """Identify the task of an environment that has just been made, in the same way on any machine and at any path."""
    layers = [*wrappers_of(made), made.unwrapped] if isinstance(made, gymnasium.Env) else [made]
    named = [module_name(name) for name in (settings.env, settings.domain_randomization) if isinstance(name, str)]
    classes = [type(layer).__name__ for layer in layers if type(layer).__module__ != "gymnasium.wrappers.common"]
    parts = {"env": _text([classes, _bound_to(maker)])} | user_code_of(named, [maker, *layers], settings.env_kwargs)
    digests = {name: _digest(content) for name, content in (parts | model_values(layers[-1])).items()}
    return identify_arguments(settings.env_kwargs) | digests


def identify_arguments(env_kwargs: Mapping[str, object]) -> dict[str, str]:
    """Identify a task's arguments. A secret, such as a key that is rotated, is no part of the task."""
    return {ARGUMENTS: _digest(_text(redacted(env_kwargs)))}


def identify_anew(settings: Settings, maker: EnvMaker | None = None) -> Task:
    """Make the environment, only to identify its task."""
    made = load(settings.env, settings.env_kwargs, maker=maker)
    try:
        return identify(settings, made, maker)
    finally:
        if isinstance(made, gymnasium.Env):
            made.close()


def changes_between(before: Task, now: Task, again: Callable[[], Task]) -> list[str]:
    """Name what has changed, for the user. `again` identifies another instance of today's environment.

    Only the parts that both have are compared. A module that is added or dropped changes the one that imports it.
    """
    changed = [part for part in now if before.get(part, now[part]) != now[part]]
    if changed and all(part.startswith(MODEL) for part in changed):  # It may be drawn at random as it is made.
        other = again()
        changed = [part for part in changed if other.get(part) == now[part]]
    if ARGUMENTS in changed:  # They may shape the rest.
        changed = [part for part in changed if part == ARGUMENTS or part.startswith(CODE)]
    return list(dict.fromkeys("the model" if part.startswith(MODEL) else part for part in changed))


def _bound_to(maker: EnvMaker | None) -> object:
    """Give the arguments that a partial holds, or the numbers that a function does, as plain data."""
    if isinstance(maker, partial):
        return redacted(plain_value((maker.args, maker.keywords)))
    if not isinstance(maker, FunctionType):
        return []
    values = [*maker.__code__.co_consts, *inspect.getclosurevars(maker).nonlocals.values()]
    return [value for value in values if isinstance(value, int | float)]


def _text(value: object) -> bytes:
    """Write plain data so that 1 equals 1.0, and the order of keys does not matter."""
    text = json.dumps(value, skipkeys=True, default=lambda other: type(other).__name__)
    return json.dumps(json.loads(text, parse_int=float), sort_keys=True).encode()


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
