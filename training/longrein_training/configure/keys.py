"""Lists every setting by its dotted key, and converts between nested and dotted settings."""

import os
from collections.abc import Mapping
from operator import attrgetter
from typing import Annotated, Any, Literal, get_args, get_origin

import numpy as np
from pydantic import BaseModel, create_model
from pydantic.fields import FieldInfo

from longrein_base.errors import InputError, did_you_mean
from longrein_training.algorithms import ALGORITHMS
from longrein_training.engines import ENGINES
from longrein_training.migrations import Flat
from longrein_training.settings.fields import SOURCE, Section, Word, setting
from longrein_training.settings.schema import Settings

MAX_DEPTH = 20
RANGES = ("uniform", "loguniform", "randint", "choice")
ENGINE_SECTIONS = [name for name in ENGINES if name in Settings.model_fields]  # They hold an engine's own options.
_FREE_SECTIONS = ("env_kwargs", "evaluate.env_kwargs", *ENGINE_SECTIONS)  # Their entries may have any name.
_OPEN_SECTIONS = (*_FREE_SECTIONS, "sweep.params")  # Each entry has a key of its own, such as `env_kwargs.g`.

_ADDED: dict[str, Any] = {
    "algo": (Annotated[Literal[*ALGORITHMS], Word], setting("ppo", f"One of {', '.join(ALGORITHMS)}.", fixed=True)),
    **{name: (algorithm.settings, {}) for name, algorithm in ALGORITHMS.items()},
}
AllSettings = create_model("AllSettings", __base__=Settings, __module__=__name__, **_ADDED)


def _fields(section: type[BaseModel], prefix: str = "") -> dict[str, FieldInfo]:
    found: dict[str, FieldInfo] = {}
    for name, field in section.model_fields.items():
        if not (isinstance(field.annotation, type) and issubclass(field.annotation, Section)):
            found[prefix + name] = field
        elif name != "legacy":
            found |= _fields(field.annotation, f"{name}.")
    return found


FIELDS = _fields(AllSettings)  # The settings that users can give. docs/settings.md is checked against them.
FIXED = {key for key, field in FIELDS.items() if field.json_schema_extra == {"fixed": True}}
SOURCES = [key for key, field in FIELDS.items() if SOURCE in field.metadata]
SECTIONS = {key.partition(".")[0] for key in FIELDS if "." in key}


class AmbiguousFloat(float):
    """A number typed like 100.000. Where a whole number is wanted, the point may have meant thousands."""


def takes(key: str, kind: type) -> bool:
    """Tell whether `kind` is a part of the setting's type."""

    def mentions(annotation: Any) -> bool:
        return kind in (annotation, get_origin(annotation)) or any(map(mentions, get_args(annotation)))

    return key in FIELDS and mentions(FIELDS[key].annotation)


def dotted(given: Mapping[Any, Any], prefix: str = "") -> Flat:
    """Give nested or dotted settings by dotted key, with plain values. Refuse keys that do not exist."""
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
        if twice := part.keys() & flat.keys():
            raise InputError(f"The setting {min(twice)!r} is given twice.")
        flat |= part
    return flat


def flat_settings(settings: Settings) -> Flat:
    """Give the settings by dotted key, as they are stored."""
    legacy = settings.legacy.model_dump(exclude_defaults=True)
    return dotted(settings.model_dump(exclude={"legacy"})) | {f"legacy.{name}": value for name, value in legacy.items()}


def sources(settings: Settings) -> dict[str, str]:
    """Give the policies that the settings name, by key."""
    return {key: source for key in SOURCES if (source := attrgetter(key)(settings))}


def is_fixed(key: str) -> bool:
    """Tell whether the setting shapes the saved state."""
    return key in FIXED or key.startswith("sweep.params.") or any(key.startswith(one.fixed) for one in ENGINES.values())


def is_placement(key: str) -> bool:
    """Tell whether the setting decides what a trial occupies on a cluster."""
    return key.startswith("resources.") or any(key.startswith(engine.placement) for engine in ENGINES.values())


def nested(flat: Flat) -> dict[str, Any]:
    """Turn dotted keys into nested dicts. Below `sweep.params`, a key stays dotted."""
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        *path, last = key.split(".", 2) if key.startswith("sweep.params.") else key.split(".")
        branch = tree
        for name in path:
            if not isinstance(branch.get(name, {}), dict):
                raise InputError(f"The setting {key!r} lies below {name!r}, which is already {branch[name]!r}.")
            branch[name] = dict(branch.get(name, {}))  # A copy, as it may be a value of `flat`.
            branch = branch[name]
        branch[last] = value
    return tree


def _is_swept_section(key: str, value: Any) -> bool:
    """Tell whether a value below `sweep.params` holds further keys, and is no range for this one."""
    return (key in SECTIONS or key in _OPEN_SECTIONS) and isinstance(value, Mapping) and not value.keys() & RANGES


def _check_key(key: str) -> None:
    if key not in FIELDS and not any(key.startswith(f"{section}.") for section in _FREE_SECTIONS):
        misplaced = [known for known in FIELDS if known.rpartition(".")[2] == key.rpartition(".")[2]]
        hint = f" Did you mean {misplaced[0]!r}?" if misplaced else did_you_mean(key, [*FIELDS, *SECTIONS])
        raise InputError(f"Unknown setting {key!r}.{hint}")


def _plain(value: Any, key: str, depth: int = 0) -> Any:
    """Convert a value to the types that JSON can hold, or refuse it."""
    if depth > MAX_DEPTH:
        raise InputError(f"The setting {key!r} is nested more than {MAX_DEPTH} deep.")
    if isinstance(value, AmbiguousFloat):  # As text, a whole-number setting refuses it with the right spelling.
        return f"{value:.3f}" if takes(key.removeprefix("sweep.params."), int) else float(value)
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
    if key == "env" and callable(value):
        raise InputError(
            "'env' is a class or function, which Ray's workers would not find. Put it in a module and give "
            "MODULE:NAME, or train in this process with longrein.Trainer."
        )
    raise InputError(
        f"The setting {key!r} holds a {type(value).__name__} that cannot be saved. "
        "Use numbers, text, lists, and dicts with text keys."
    )
