"""Reads and applies changes to the environment's arguments: `--env-kwargs`, and the grid of `--vary`."""

import itertools
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from longrein_base.errors import InputError
from longrein_base.redaction import redacted
from longrein_experiments.console import say
from longrein_training.configure.text import MAX_BYTES, parse_yaml

Condition = dict[str, Any]  # A value for each varied argument, by its dotted name.
MAX_CONDITIONS = 1000


def read_vary(words: Iterable[str]) -> dict[str, list[Any]]:
    """Read the values of each argument from words such as `friction=0.2,0.5` and `command=[1,0,0],[0,0,1]`."""
    vary: dict[str, list[Any]] = {}
    for word in words:
        name, _, text = (part.strip() for part in word.partition("="))
        if len(word) > MAX_BYTES:
            raise InputError(f"--vary takes at most {MAX_BYTES:,} characters.")
        if not (name and text):
            raise InputError(f"--vary takes NAME=VALUE,VALUE,..., as in friction=0.2,0.5,1; not {word!r}.")
        if (name := name.removeprefix("env_kwargs.")) in vary:
            raise InputError(f"--vary names {name!r} twice. Give all its values at once, as in {name}=1,2.")
        if text.startswith("("):  # Python's tuples.
            text = text.replace("(", "[").replace(")", "]")
        vary[name] = values = parse_yaml(f"[{text}]", f"--vary {word!r}")
        if len(values) == 1 and isinstance(values[0], list):  # In a sweep, that would be several values.
            say(f"--vary gives {name} one value, a list. For several values, leave out the brackets.")
    return vary


def grid(vary: Any) -> list[Condition]:
    """List every combination of the values, the last changing fastest. Nothing to vary gives one empty condition."""
    try:
        axes = json.loads(json.dumps({**vary}, default=_plain))
    except (TypeError, ValueError):
        raise InputError(
            f"--vary takes names with lists of plain values, as in {{'g': [5, 10]}}; not {vary!r}."
        ) from None
    for name, values in axes.items():
        if not (isinstance(values, list) and values):
            raise InputError(f"--vary needs a list of values for {name!r}, not {values!r}.")
    if (count := math.prod(map(len, axes.values()))) > MAX_CONDITIONS:
        raise InputError(f"--vary gives {count:,} conditions, and the limit is {MAX_CONDITIONS:,}.")
    for name, values in axes.items():
        if repeated := [value for index, value in enumerate(values) if value in values[:index]]:
            raise InputError(f"--vary gives {name}={value_text(redacted({name: repeated[0]})[name])} twice.")
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def check_env_kwargs(env_kwargs: Any) -> None:
    """Refuse anything but a mapping from names to plain values."""
    with suppress(TypeError, ValueError):
        json.dumps(dict(**env_kwargs))
        return
    raise InputError(f"--env-kwargs takes names with plain values, as in {{g: 5}}; not {redacted(env_kwargs)!r}.")


def applied(env_kwargs: Mapping[str, Any], condition: Condition) -> dict[str, Any]:
    """Apply a condition to arguments. A dotted name changes one entry of a nested argument, and keeps the others."""
    changed = dict(env_kwargs)
    for name, value in condition.items():
        outer, dot, inner = name.partition(".")
        if dot and name not in changed:
            nested = changed.get(outer)
            changed[outer] = applied(nested if isinstance(nested, Mapping) else {}, {inner: value})
        else:
            changed[name] = value
    return changed


def labels_of(conditions: Sequence[Condition]) -> list[Condition]:
    """Redact the conditions for files and pages. Values that hold secrets get numbers, so that they stay apart."""
    labels = [redacted(condition) for condition in conditions]
    for name in conditions[0]:
        values = list(dict.fromkeys(value_text(condition[name]) for condition in conditions))
        for label, condition in zip(labels, conditions, strict=True):
            if (text := value_text(condition[name])) != value_text(label[name]):
                label[name] = f"{value_text(label[name])} {values.index(text) + 1}"
    return labels


def value_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def condition_text(condition: Condition) -> str:
    return ", ".join(f"{name}={value_text(value)}" for name, value in condition.items())


def _plain(value: object) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise TypeError
