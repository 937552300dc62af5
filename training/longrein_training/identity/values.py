"""Reduces the data that a task's code is given to plain values, which are the same in every process."""

import argparse
import hashlib
import json
from collections.abc import Callable, Container
from dataclasses import is_dataclass
from types import SimpleNamespace

import numpy as np

SCRIPT = "__main__"
_MAX_DEPTH = 5
_logs: dict[int, object] = {}  # Lists and dicts that were once empty, by id. What fills them is state, not the task.


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def canonical_json(value: object) -> bytes:
    """Write plain data so that 1 equals 1.0, and the order of keys does not matter."""
    text = json.dumps(value, skipkeys=True, default=lambda other: type(other).__name__)
    return json.dumps(json.loads(text, parse_int=float), sort_keys=True).encode()


def plain_value(value: object, options_of: Callable[[type], Container[str]] | None = None, depth: int = 0) -> object:
    """Give the numbers, text and arrays in a value as JSON can hold them, and None in place of anything else.

    `options_of` names the attributes that count in an object of a class, as a script's options also hold those of its
    training loop. Without it, all fields of a dataclass count.
    """
    if isinstance(value, str | int | float):
        return value
    if isinstance(value, list | dict) and not value:
        _logs[id(value)] = value
    if depth > _MAX_DEPTH or id(value) in _logs:
        return None
    if hasattr(type(value), "__array_namespace__"):
        array = np.asarray(value)
        return hashlib.sha256(array.astype(np.float32).tobytes()).hexdigest() if array.dtype.kind in "biuf" else None
    if isinstance(value, list | tuple):
        return [plain_value(item, options_of, depth + 1) for item in value]
    if isinstance(value, dict):
        entries = {str(key): item for key, item in value.items() if isinstance(key, str | int | float)}
    elif options_of is None:
        entries = fields_of(value) if is_dataclass(value) else {}
    else:
        entries = {name: item for name, item in fields_of(value).items() if name in options_of(type(value))}
    return {name: plain_value(item, options_of, depth + 1) for name, item in entries.items()} or None


def fields_of(value: object) -> dict[str, object]:
    """Give the attributes of an object that holds options: a namespace, a dataclass or one of the script's own."""
    is_namespace = isinstance(value, SimpleNamespace | argparse.Namespace)
    holds_options = is_namespace or is_dataclass(type(value)) or type(value).__module__ == SCRIPT
    return getattr(value, "__dict__", {}) if holds_options else {}
