"""Encode arrays for JSON, as nested lists of numbers or as base64 of little-endian bytes. The client uses this too."""

import base64
import json
import math
from array import array
from itertools import chain
from typing import Any

import numpy as np

from longrein_base.arrays import Array
from longrein_base.errors import InputError


def from_lists(value: Any, name: str) -> Array:
    """Convert nested lists to float32. NumPy's own conversion would widen every element to the longest string."""
    shape, items = [], [value]
    while items and isinstance(items[0], list):
        shape.append(len(items[0]))
        if not all(isinstance(item, list) and len(item) == shape[-1] for item in items):
            raise InputError(f"Input {name!r} has rows of different shapes.")
        items = items[0] if len(items) == 1 else list(chain.from_iterable(items))
    try:
        return np.frombuffer(array("f", items), np.float32).reshape(shape)
    except TypeError:
        found = next(item for item in items if not isinstance(item, int | float))
        raise InputError(f"Input {name!r} must hold only numbers, not {json.dumps(found)[:40]}.") from None
    except OverflowError:
        raise InputError(f"Input {name!r} holds a number too large for float32.") from None


def from_base64(text: str, name: str, shape: tuple[int, ...], dtype: str = "float32") -> Array:
    try:
        data = base64.b64decode(text, validate=True)
    except ValueError:
        raise InputError(f"Input {name!r} must hold only numbers, or be base64, not {text[:80]!r}.") from None
    little_endian = np.dtype(dtype).newbyteorder("<")
    if len(data) != (size := math.prod(shape) * little_endian.itemsize):
        raise InputError(f"Input {name!r} has {len(data)} bytes; expected {size}: {dtype} of shape {shape}.")
    return np.frombuffer(data, little_endian).reshape(shape)


def to_base64(values: Array, dtype: str = "float32") -> str:
    return base64.b64encode(values.astype(np.dtype(dtype).newbyteorder("<")).tobytes()).decode()
