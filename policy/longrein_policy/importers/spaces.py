"""Convert Gym and Gymnasium spaces, as pickles and RLlib store them, to inputs and heads."""

import base64
import math
import zlib
from typing import Any

import numpy as np

from longrein_base.arrays import Array
from longrein_base.errors import InputError
from longrein_policy.heads import BoxHead, ChoiceHead, Head
from longrein_policy.importers.readers.files import read_npy
from longrein_policy.importers.readers.trees import Unreadable, fields_of, kind_of
from longrein_policy.inputs import Input
from longrein_policy.layers import whole_numbers

_MAX_WIDTH = 2**20


def stored_array(value: Any) -> Array:
    """Return an array as it is, or decode RLlib's text for one, which is base64 of zlib of .npy."""
    if not isinstance(value, str):
        return np.asarray(value)
    try:
        return read_npy(zlib.decompressobj().decompress(base64.b64decode(value), 16 * _MAX_WIDTH))
    except zlib.error:
        raise Unreadable("holds a damaged array") from None


def space_kind(space: Any) -> str:
    """Name a space's kind: box, discrete, multidiscrete, multibinary, dict, tuple or another class's name."""
    return (kind_of(space) or fields_of(space).get("space", "unknown")).lower().replace("-", "")[:80]


def inputs_of(space: Any, sort_keys: bool, path: tuple[str | int, ...] = ()) -> tuple[Input, ...]:
    """Convert an observation space to inputs. These tools one-hot encode from 0, whatever a space's `start` is."""
    kind, attributes = space_kind(space), fields_of(space)
    if kind in ("dict", "tuple"):
        parts = attributes["spaces"]
        keys = range(len(parts)) if kind == "tuple" else parts
        keys = sorted(keys) if sort_keys else keys
        inputs = tuple(spec for key in keys for spec in inputs_of(parts[key], sort_keys, (*path, key)))
    elif kind == "box":
        inputs = (Input(stored_array(attributes["low"]).shape, path),)
    elif kind == "multibinary":
        inputs = (Input(tuple(np.ravel(attributes["n"])), path),)
    elif kind in ("discrete", "multidiscrete"):
        counts = stored_array(attributes["n" if kind == "discrete" else "nvec"])
        inputs = (Input(counts.shape, path, tuple(counts.flat)),)
    else:
        raise InputError(f"Longrein cannot express observations of the space {kind}.")
    if sum(spec.width for spec in inputs) > _MAX_WIDTH:
        raise InputError(f"The observation has more than the limit of {_MAX_WIDTH:,} values.")
    return inputs


def head_of(space: Any) -> Head:
    """Convert an action space to a head. A box's head clips, until the importer sets the tool's own squash."""
    kind, attributes = space_kind(space), fields_of(space)
    if kind == "box" and (low := stored_array(attributes["low"])).dtype.kind == "f":
        return BoxHead("clip", low, stored_array(attributes["high"]), low.dtype.name)
    if kind in ("discrete", "multidiscrete"):
        counts = stored_array(attributes["n" if kind == "discrete" else "nvec"])
        return ChoiceHead(tuple(counts.flat), counts.shape)
    if kind == "multibinary" and math.prod(shape := whole_numbers(tuple(np.ravel(attributes["n"])), 1)) <= _MAX_WIDTH:
        return ChoiceHead((2,) * math.prod(shape), shape, dtype="int8")
    raise InputError(f"Longrein cannot express actions of the space {'integer box' if kind == 'box' else kind}.")
