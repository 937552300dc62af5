"""From what the user gave to checked settings: defaults, then the preset, then the user's own."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from pydantic import ValidationError

from longrein_policy.errors import InputError, did_you_mean
from longrein_training.settings.presets import preset_layers
from longrein_training.settings.rllib import check_rllib
from longrein_training.settings.schema import FIELDS, SECTIONS, Settings
from longrein_training.settings.text import MAX_DEPTH

# Settings by dotted key. An entry of env_kwargs, rllib or sweep.params has a key of its own, such as `env_kwargs.g`.
Flat = dict[str, Any]
_OPEN_SECTIONS = ("env_kwargs", "rllib", "sweep.params")
RANGES = ("uniform", "loguniform", "randint", "choice")


def dotted(given: Mapping[Any, Any], prefix: str = "") -> Flat:
    """Nested or dotted keys, as dotted ones with plain values. Refuses keys that do not exist."""
    flat: Flat = {}
    for name, value in given.items():
        key = f"{prefix}{name}"
        swept = key.removeprefix("sweep.params.")
        if key in SECTIONS or key in _OPEN_SECTIONS or (swept != key and _is_swept_section(swept, value)):
            if not isinstance(value, Mapping | None):
                raise InputError(f"The setting {key!r} must hold `key: value` pairs, not {value!r}.")
            part = dotted(value or {}, f"{key}.")
        else:
            _check_key(swept)
            part = {key: _plain(value, key)}
        for twice in part.keys() & flat.keys():
            raise InputError(f"The setting {twice!r} is given twice.")
        flat |= part
    return flat


def flat_settings(settings: Settings) -> Flat:
    return dotted(settings.model_dump())


def resolve(given: Flat) -> Settings:
    preset = {key: value for layer in preset_layers(_typed(given)) for key, value in dotted(layer).items()}
    return validate(preset | given)


def _typed(flat: Flat) -> Settings:
    try:
        return Settings.model_validate(_nested(flat))
    except ValidationError as error:
        problems = {(key := _key_of(problem["loc"])): _explain(key, problem, flat) for problem in error.errors()[::-1]}
        raise InputError("\n".join(reversed(problems.values()))) from None


def validate(flat: Flat) -> Settings:
    settings = _typed(flat)
    check_rllib(settings)
    if settings.engine == "jax" and (devices := settings.resources.devices) > 1:
        if settings.algo == "sac":
            raise InputError("SAC uses at most one GPU. Lower 'resources.gpus', or use algo=ppo.")
        if settings.num_envs % devices:
            raise InputError(f"'num_envs' is {settings.num_envs}, which {devices} GPUs cannot share evenly.")
    if settings.algo == "sac" and settings.network.memory != "none":
        raise InputError("SAC learns from single transitions, so it cannot train 'network.memory'. Use algo=ppo.")
    if settings.network.memory != "none" and [] in (settings.network.hidden, settings.network.critic_hidden):
        raise InputError("'network.memory' takes its width from the last of 'network.hidden', which is empty.")
    return settings


def _is_swept_section(key: str, value: Any) -> bool:
    return (key in SECTIONS or key in _OPEN_SECTIONS) and isinstance(value, Mapping) and not value.keys() & RANGES


def _check_key(key: str) -> None:
    if key not in FIELDS and not key.startswith(("env_kwargs.", "rllib.")):
        misplaced = [known for known in FIELDS if known.rpartition(".")[2] == key.rpartition(".")[2]]
        hint = f" Did you mean {misplaced[0]!r}?" if misplaced else did_you_mean(key, [*FIELDS, *SECTIONS])
        raise InputError(f"Unknown setting {key!r}.{hint}")


def _plain(value: Any, key: str, depth: int = 0) -> Any:
    """The value as JSON can hold it."""
    if depth > MAX_DEPTH:
        raise InputError(f"The setting {key!r} is nested more than {MAX_DEPTH} deep.")
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, list | tuple | range):
        return [_plain(item, key, depth + 1) for item in value]
    if isinstance(value, Mapping) and all(isinstance(name, str) for name in value):
        return {name: _plain(item, f"{key}.{name}", depth + 1) for name, item in value.items()}
    if isinstance(value, str | int | float | None):
        return value
    raise InputError(
        f"The setting {key!r} holds a {type(value).__name__} that cannot be saved. "
        "Use numbers, text, lists, and dicts with text keys."
    )


def _nested(flat: Flat) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        *path, last = key.split(".", 2) if key.startswith("sweep.params.") else key.split(".")
        branch = tree
        for name in path:
            if not isinstance(branch.get(name, {}), dict):
                raise InputError(f"The setting {key!r} lies below {name!r}, which is already {branch[name]!r}.")
            branch[name] = branch = dict(branch.get(name, {}))
        branch[last] = value
    return tree


def _key_of(location: tuple[int | str, ...]) -> str:
    return ".".join(map(str, location[: 2 if location[0] in SECTIONS else 1]))


def _explain(key: str, problem: Any, flat: Flat) -> str:
    if problem["type"] == "missing":
        return f"The setting {key!r} is needed, such as env=Hopper-v5."
    reason = problem["msg"].removeprefix("Value error, ").replace("Input should be", "expected")
    reason = reason.partition(", unable to parse")[0] + (", or auto" if key.endswith("pus") else "")
    choices = problem.get("ctx", {}).get("expected", "").split("'")[1::2]
    hint = did_you_mean(str(problem["input"]), choices)
    return f"The setting {key!r} cannot be {str(flat.get(key))[:200]!r}: {reason[0].lower()}{reason[1:]}.{hint}"
