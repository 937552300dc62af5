"""Record what a program computes for one observation, as a graph of layers.

Constants are arrays, and whatever depends on an input is a Signal. A ValueError other than InputError means that
shapes do not fit.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from longrein_base.arrays import Array
from longrein_base.errors import InputError
from longrein_policy.layers import GRU, LSTM, Layer

MAX_WIDTH = 2**20
MAX_STEPS = 1000
# An element is clip(value * scale + offset, low, high), where `value` is the number of one of the graph's values.
ELEMENT = np.dtype([("value", np.int32), *((name, np.float64) for name in ("scale", "offset", "low", "high"))])
NO_VALUE = -1  # A constant has this value, and a scale of 0. Tables by value have one more place for it.


@dataclass(frozen=True)
class Unknown:
    """Stands for a step that is no layer, or for a result of unknown shape. The action must not depend on it."""

    name: str
    reason: str | None = None  # A message that says more than the name.

    def refusal(self) -> InputError:
        return InputError(self.reason or f"its action depends on {self.name[:200]}, which Longrein cannot express.")


@dataclass(frozen=True, eq=False)
class Node:
    step: Layer | Unknown | None  # None for an input.
    inputs: Array  # Elements.
    values: Array  # The numbers of its results.


@dataclass(eq=False)
class Signal:
    """Stands for a tensor that may depend on an input.

    Slicing, joining, scaling and clipping only make other elements, and add no node. A view shares its elements with
    its tensor, as in torch, so that writing into one changes the other.
    """

    graph: "Graph" = field(repr=False)
    elements: Array = field(repr=False)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.elements.shape

    @property
    def size(self) -> int:
        return self.elements.size

    @property
    def values(self) -> Array:
        return self.elements["value"].ravel()

    def copy(self) -> "Signal":
        return Signal(self.graph, self.elements.copy())


Tensor = Signal | Array


@dataclass(frozen=True)
class Cell:
    """Records one step of a GRU or an LSTM, which the graph holds spelt out."""

    layer: GRU | LSTM | None  # None for a variant that is no layer of the policy file.
    inputs: Array  # Elements, like the next two.
    state: Array
    next_state: Array


class Graph:
    """Holds the nodes in the order of their making. A budget keeps a small file from making large tensors."""

    def __init__(self, weights: int) -> None:
        self.nodes: list[Node] = []
        self.cells: list[Cell] = []
        self.lineages: dict[bytes, Any] = {}  # See curves.py.
        self.size = 0  # The number of values.
        self._ends: list[int] = []
        self._budget = 2**24 + 8 * weights

    def add(self, step: Layer | Unknown | None, inputs: Array | None, shape: Sequence[int]) -> Signal:
        """Add a node, and return its results in this shape."""
        if len(self.nodes) >= MAX_STEPS:
            raise InputError(f"its network has more than the limit of {MAX_STEPS:,} steps.")
        values = np.arange(self.size, self.size + math.prod(bounded(shape)))
        self.spend([values, inputs, *(vars(step).values() if step else ())])
        self.nodes.append(Node(step, plain([]) if inputs is None else inputs.flatten(), values))
        self.size += len(values)
        self._ends.append(self.size)
        return Signal(self, plain(values.reshape(shape)))

    def spend(self, value: Any) -> None:
        for part in flattened(value):
            self._budget -= 20 + getattr(part, "size", 0) * (2 if isinstance(part, Signal) else 1)
            if self._budget < 0:
                raise InputError("it computes far more than a network with its weights would.")

    def lift(self, x: Any) -> Signal:
        """Make a constant a signal."""
        if isinstance(x, Signal):
            return x
        elements = plain(np.full(bounded(np.shape(x)), NO_VALUE))
        elements["scale"], elements["offset"] = 0, x
        return Signal(self, elements)

    def makers(self, elements: Array) -> list[Node]:
        """Find the nodes whose results these elements read."""
        values = elements["value"][elements["value"] != NO_VALUE]
        return [self.nodes[index] for index in np.unique(np.searchsorted(self._ends, values, "right"))]

    def needed(self, elements: Array, replaced: Mapping[Node, Node] | None = None) -> list[Node]:
        """Find in order the nodes that these elements depend on, with any node of `replaced` exchanged for another."""
        wanted, nodes = set(self.makers(elements)), []
        for node in reversed(self.nodes):
            if node in wanted:
                nodes.append((replaced or {}).get(node, node))
                wanted.update(self.makers(nodes[-1].inputs))
        return nodes[::-1]

    def is_read(self, elements: Array, nodes: Sequence[Node]) -> Array:
        """Tell for each value whether these elements or nodes read it."""
        table = np.zeros(self.size + 1, bool)
        for read in (elements, *(node.inputs for node in nodes)):
            table[read["value"]] = True
        return table


def plain(values: Any) -> Array:
    """Make the elements that are these values as they stand."""
    elements = np.full(np.shape(values), np.array((0, 1, 0, -np.inf, np.inf), ELEMENT))
    elements["value"] = values
    return elements


def is_plain(elements: Array) -> bool:
    return bool((elements == plain(elements["value"])).all())


def evaluated(elements: Array, value: float) -> Array:
    """Compute the elements, if each of their values were this one."""
    return np.clip(value * elements["scale"] + elements["offset"], elements["low"], elements["high"])


def bounded(shape: Sequence[int], limit: int = MAX_WIDTH) -> tuple[int, ...]:
    """Refuse a shape of more than `limit` values, before anything of that size is allocated."""
    if len(shape) > 32 or math.prod(max(int(n), 1) for n in shape) > limit:
        raise InputError(f"it computes a tensor of more than the limit of {limit:,} values.")
    return tuple(int(n) for n in shape)


def flattened(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for part in value:
            yield from flattened(part)
    else:
        yield value
