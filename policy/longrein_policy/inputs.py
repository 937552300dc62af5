"""Turn a raw observation into the network's features: join its named inputs in order, then normalise them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np

from longrein_base.arrays import Array
from longrein_base.errors import InputError, did_you_mean
from longrein_policy.layers import freeze_arrays, whole_numbers


@dataclass(frozen=True)
class Input:
    """Describes one array of the observation. It is flattened, or with `categories` one-hot encoded."""

    shape: tuple[int, ...]
    path: tuple[str | int, ...] = ()  # Dict keys and tuple positions that lead to it; empty for a plain array.
    categories: tuple[int, ...] = ()  # How many values each element can take.
    start: tuple[int, ...] = ()  # Each element's lowest value; zeros if left out.
    image: str | None = None  # For an image, the type of its pixels: uint8 or float32.

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", whole_numbers(self.shape, 1))
        object.__setattr__(self, "path", tuple(self.path))
        object.__setattr__(self, "categories", whole_numbers(self.categories, 1))
        object.__setattr__(self, "start", whole_numbers(self.start) or (0,) * len(self.categories))
        if not all(isinstance(key, str | int) for key in self.path):
            raise InputError(f"Observation keys must be text or positions, not {self.path}.")
        if len(self.start) != len(self.categories) or len(self.categories) not in (0, self.size):
            raise InputError(f"Input {self.name!r} needs one count of categories and one start for each element.")
        is_image_shaped = len(self.shape) in (2, 3) and not self.categories
        if self.image is not None and not (self.image in ("uint8", "float32") and is_image_shaped):
            raise InputError(f"Input {self.name!r} is no image of uint8 or float32, with two or three axes.")

    def as_json(self) -> dict[str, Any]:
        """Describe the input for JSON. Only an image gets the key `image`, which format 1 lacks."""
        return {key: value for key, value in asdict(self).items() if value is not None}

    @cached_property
    def name(self) -> str:
        return ".".join(map(str, self.path)) or "observation"

    @cached_property
    def size(self) -> int:
        """Count the raw values."""
        return math.prod(self.shape)

    @cached_property
    def width(self) -> int:
        """Count the features."""
        return sum(self.categories) or self.size

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        """Return the type that the raw values have when they are stored or sent as bytes."""
        return np.dtype(self.image or "float32").newbyteorder("<")

    @cached_property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def pick(self, observation: Any, is_sole: bool = False) -> Any:
        """Pick this input's part of an observation, which is nested as in the environment or keyed by input names.

        A policy's sole input also takes its value without the dict around it.
        """
        if isinstance(observation, Mapping):
            if self.name in observation:
                return observation[self.name]
        elif is_sole and self.path and isinstance(self.path[0], str):
            return observation
        part = observation
        for key in self.path:
            if isinstance(part, Mapping):
                if key not in part:
                    hint = did_you_mean(str(key), map(str, part)).replace("Did you mean", "Is it misspelt as")
                    raise InputError(f"The observation lacks the key {self.name!r}.{hint}")
            elif not (isinstance(key, int) and isinstance(part, tuple | list) and key < len(part)):
                form = "a tuple" if isinstance(key, int) else "a dict"
                raise InputError(f"The observation must be {form} that holds {self.name!r}.")
            part = part[key]
        return part

    def encode(self, value: Any) -> Array:
        """Encode one value as features [width], or a batch as [batch, width]."""
        array = as_numbers(value, self.name)
        if array.dtype != np.float32:
            with np.errstate(over="ignore"):
                array = array.astype(np.float32)
        if array.shape == self.shape:
            flat = array if array.ndim == 1 else array.reshape(self.size)
        elif array.shape[1:] == self.shape:
            flat = array.reshape(len(array), self.size)
        else:
            raise InputError(f"Input {self.name!r} has shape {array.shape}; expected {self.shape} or a batch of those.")
        return self._one_hot(flat) if self.categories else flat

    def _one_hot(self, flat: Array) -> Array:
        index = flat - np.array(self.start)
        if not ((index >= 0) & (index < self.categories) & (index == np.floor(index))).all():
            ranges = ", ".join(f"{low}..{low + n - 1}" for low, n in zip(self.start, self.categories, strict=True))
            raise InputError(f"Input {self.name!r} takes whole numbers in {ranges}.")
        features = np.zeros((*flat.shape[:-1], self.width), np.float32)
        offsets = np.cumsum(self.categories) - self.categories
        np.put_along_axis(features, index.astype(np.intp) + offsets, 1, axis=-1)
        return features


def as_numbers(value: Any, name: str) -> Array:
    try:
        array = np.asarray(value)
    except (ValueError, TypeError):
        raise InputError(f"Input {name!r} must be an array of numbers, with rows of equal length.") from None
    if array.dtype.kind not in "fiub":
        raise InputError(f"Input {name!r} must be an array of numbers.")
    return array


def encode(inputs: Sequence[Input], observation: Any) -> Array:
    """Encode one observation as features [width], or a batch as [batch, width]. Refuse anything that is not finite.

    Every path rounds observations to float32 here, so trainer, file, server and ONNX see the same numbers.
    """
    parts = []
    for spec in inputs:
        part = spec.encode(spec.pick(observation, len(inputs) == 1))
        if not np.isfinite(part).all():
            raise InputError(f"Input {spec.name!r} holds NaN, infinity or a number too large for float32.")
        parts.append(part)
    if len(parts) == 1:
        return parts[0]
    if len({part.shape[:-1] for part in parts}) > 1:
        sizes = ", ".join(f"{spec.name}: {part.shape[:-1]}" for spec, part in zip(inputs, parts, strict=True))
        raise InputError(f"The inputs have different batch sizes ({sizes}).")
    return np.concatenate(parts, -1)


@dataclass(frozen=True, eq=False)
class Normalizer:
    """Computes clip((features - mean) / std, ±clip). `std` already holds the trainer's epsilon."""

    mean: Array  # [width]
    std: Array  # [width]
    clip: float | None = None

    def __post_init__(self) -> None:
        freeze_arrays(self, mean=(np.size(self.mean),), std=(np.size(self.mean),))
        if not (self.std > 0).all() or not (self.clip is None or 0 < self.clip < math.inf):
            raise InputError("The normaliser's deviations and clip must be finite and above zero.")
        object.__setattr__(self, "clip", self.clip and float(self.clip))

    def __call__(self, features: Array) -> Array:
        x = features - self.mean
        x /= self.std
        if self.clip is not None:
            np.minimum(np.maximum(x, -self.clip, out=x), self.clip, out=x)
        return x
