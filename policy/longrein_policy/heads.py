"""Heads turn the network's output into the action that the environment takes."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Literal, get_args

import numpy as np

from longrein_base.arrays import Array
from longrein_base.errors import InputError
from longrein_policy.layers import whole_numbers

Squash = Literal["clip", "rescale", "tanh"]


def _number_type(name: str, kinds: str) -> str:
    dtype = np.dtype(name)
    if dtype.kind not in kinds:
        raise InputError(f"Actions cannot have the type {dtype}.")
    return dtype.name


@dataclass(frozen=True, eq=False)
class BoxHead:
    """Gives continuous actions. Infinite bounds leave an element as the network gives it.

    clip: the output, clipped to the bounds. rescale: -1..1 is mapped onto the bounds, then clipped.
    tanh: tanh, then as rescale. An integer `dtype` rounds to the nearest whole number.
    """

    kind: ClassVar[str] = "box"
    squash: Squash
    low: Array  # The action's shape.
    high: Array
    dtype: str = "float32"

    def __post_init__(self) -> None:
        if self.squash not in get_args(Squash):
            raise InputError(f"Unknown action squash {self.squash!r}.")
        object.__setattr__(self, "dtype", _number_type(self.dtype, "fiu"))
        for name in ("low", "high"):
            object.__setattr__(self, name, np.array(getattr(self, name), np.float64, order="C"))
        ordered = self.low.shape == self.high.shape and (self.low <= self.high).all()
        if not ordered or np.isposinf(self.low).any() or np.isneginf(self.high).any():
            raise InputError(f"The action bounds must have one shape, with low <= high: {self.low}, {self.high}.")

    @property
    def shape(self) -> tuple[int, ...]:
        return self.low.shape

    @property
    def width(self) -> int:
        return self.low.size

    @cached_property
    def affine(self) -> tuple[Array, Array]:
        """Compute the flat scale and offset that are applied before the clip."""
        scaled = np.isfinite(self.low) & np.isfinite(self.high) & (self.squash != "clip")
        low, high = np.where(scaled, self.low, -1).ravel(), np.where(scaled, self.high, 1).ravel()
        return high / 2 - low / 2, high / 2 + low / 2

    def __call__(self, output: Array) -> Array:
        scale, offset = self.affine
        action = (np.tanh(output) if self.squash == "tanh" else output) * scale
        action += offset
        if self.low.ndim != 1:
            action = action.reshape(output.shape[:-1] + self.shape)
        np.minimum(np.maximum(action, self.low, out=action), self.high, out=action)
        return (action if self.dtype[0] == "f" else np.rint(action)).astype(self.dtype)


@dataclass(frozen=True, eq=False)
class ChoiceHead:
    """Gives discrete actions: for each element, `start` plus the position of the largest output in its block."""

    kind: ClassVar[str] = "choice"
    categories: tuple[int, ...]  # How many values each element can take.
    shape: tuple[int, ...] = ()
    start: tuple[int, ...] = ()  # Each element's lowest value; zeros if left out.
    dtype: str = "int64"

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", _number_type(self.dtype, "iu"))
        object.__setattr__(self, "categories", whole_numbers(self.categories, 1))
        object.__setattr__(self, "shape", whole_numbers(self.shape, 1))
        object.__setattr__(self, "start", whole_numbers(self.start) or (0,) * len(self.categories))
        if not math.prod(self.shape) == len(self.categories) == len(self.start):
            raise InputError("A discrete action needs one count of categories and one start for each element.")

    @property
    def width(self) -> int:
        return sum(self.categories)

    @cached_property
    def blocks(self) -> tuple[slice, ...]:
        """Locate each element's block in the network's output."""
        ends = np.cumsum(self.categories).tolist()
        return tuple(slice(end - n, end) for end, n in zip(ends, self.categories, strict=True))

    def action(self, positions: Array) -> Array:
        """Turn each element's position within its block, [..., elements], into the action."""
        return (positions + self.start).astype(self.dtype).reshape(positions.shape[:-1] + self.shape)[()]

    def __call__(self, output: Array) -> Array:
        return self.action(np.stack([output[..., block].argmax(-1) for block in self.blocks], -1))


Head = BoxHead | ChoiceHead
HEAD_KINDS: dict[str, type[Head]] = {head.kind: head for head in (BoxHead, ChoiceHead)}
