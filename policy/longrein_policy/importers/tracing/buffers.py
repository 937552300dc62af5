"""Track the tensors that a TorchScript module stores. One that `forward` changes is a hidden state."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from longrein_base.arrays import Array
from longrein_base.errors import InputError
from longrein_policy.importers.tracing.graph import Graph, Signal, Unknown
from longrein_policy.importers.tracing.signals import scattered

Place = tuple[Hashable, str]  # A tensor's owner, and its name there.


class Restart(Exception):
    """Something has been learnt that `forward` must be followed with from its start."""


class Buffers:
    """Serves one attempt to follow `forward`. `changes` lasts between attempts: it marks the elements that change."""

    def __init__(self, graph: Graph, changes: dict[Place, Array]) -> None:
        self._graph, self._changes = graph, changes
        self._stored: dict[Place, Array] = {}
        self._first: dict[Place, Signal] = {}
        self._current: dict[Place, Signal] = {}

    def read(self, place: Place, stored: Array) -> Any:
        self._stored[place] = stored
        if place in self._changes and place not in self._current:
            state = self._graph.add(None, None, [self._changes[place].sum()])
            self._current[place] = self._graph.lift(scattered(stored, (self._changes[place],), state))
            self._first[place] = self._current[place].copy()
        return self._current.get(place, stored)

    def assign(self, place: Place, stored: Any, value: Any) -> None:
        """Give a module's attribute another tensor."""
        if not isinstance(stored, np.ndarray) or not isinstance(value, Signal | np.ndarray | Unknown):
            raise InputError(f"it changes its attribute {place[1][:80]}, which Longrein cannot express.")
        if self.read(place, stored) is stored:
            self._learn(place)
        if isinstance(value, Unknown):
            value = self._graph.add(value, None, stored.shape)
        elif value.shape != stored.shape:
            raise ValueError(f"its buffer {place[1][:80]} of {stored.shape} is given {value.shape}")
        self._current[place] = self._graph.lift(value)

    def write(self, target: Any, value: Any) -> None:
        """Write into a tensor, and so into all of its views."""
        if isinstance(target, Signal):
            new = self._graph.add(value, None, target.shape) if isinstance(value, Unknown) else value
            target.elements[...] = self._graph.lift(new).elements
            return
        for place, stored in self._stored.items():
            if np.may_share_memory(stored, target):
                self._learn(place)
        if not isinstance(value, np.ndarray):
            raise InputError("it writes the observation into a large tensor or one of whole numbers.")
        target[...] = value

    def _learn(self, place: Place) -> None:
        stored = self._stored[place]
        if stored.dtype.kind != "f" or place in self._changes:
            raise InputError(f"it changes its buffer {place[1][:80]} of {stored.dtype}, which Longrein cannot express.")
        self._changes[place] = np.ones(stored.shape, bool)
        raise Restart

    def states(self) -> list[tuple[Signal, Signal]]:
        """Pair each buffer's changing elements with their next values, once `forward` has ended."""
        states = []
        for place, first in self._first.items():
            last = self._current[place]
            others = [x for other, x in self._stored.items() if other != place]
            lasts = [x.elements for other, x in self._current.items() if other != place]
            self._graph.spend([None] * len(others))
            if any(
                np.may_share_memory(*pair)
                for pair in [*((self._stored[place], x) for x in others), *((last.elements, x) for x in lasts)]
            ):
                raise InputError(f"its buffer {place[1][:80]} is shared with another, which Longrein cannot follow.")
            is_changed = self._changes[place] & (first.elements != last.elements)
            if (is_changed != self._changes[place]).any():
                self._changes[place] = is_changed
                raise Restart
            states.append(
                (Signal(self._graph, first.elements[is_changed]), Signal(self._graph, last.elements[is_changed]))
            )
        return states

    def not_zero(self) -> list[str]:
        """Name the buffers that are a state, and that the file stores with other values than zeros."""
        return [place[1] for place in self._first if self._stored[place][self._changes[place]].any()]
