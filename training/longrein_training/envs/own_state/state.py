"""Saves, restores and reverts all parts of an environment or a task."""

import json
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, cached_property, partial
from typing import Any

import gymnasium
import numpy as np

from longrein_base.arrays import Array
from longrein_base.errors import InputError
from longrein_training.envs.own_state.changes import apply_change, changed_entries, describe_change
from longrein_training.envs.own_state.parts import Part, Parts, child_path
from longrein_training.envs.own_state.plain_data import MISSING, Json
from longrein_training.envs.own_state.regroup import Choose, regrouped, regrouped_entries

Outside = Mapping[str, Array] | None  # The simulator's arrays by name, of which the object may hold views.
Setup = Mapping[str, Json]  # By path, the values that a new object sets in its first reset and step.
_SETUP = ""  # The key of their checksums in a saved state, which is no part's path.


class OwnState:
    """Tracks an object's attributes. Make it right after the environment or the task has been constructed."""

    def __init__(self, made: object) -> None:
        self.parts = Parts(made)
        self.cost = 0  # Roughly the microseconds that the last `save` took, by what it had to read and write.
        self.changed: set[int] = set()  # The ids of the objects that it found changed.
        self._all, self._saves = list(self.parts.by_path.values()), 0
        self._keep_setup({})

    @property
    def objects(self) -> list[Any]:
        return [part.live for part in self._all]

    def save(self, outside: Outside = None, quick: bool = False) -> Array:
        """Give what has changed since construction as JSON text, which is empty if nothing has.

        `quick` saves look ever more rarely at a large array that has never changed.
        """
        self._saves += 1
        skips_large = quick and self._saves.bit_count() > 1
        codec, size = self.parts.codec(outside), 0
        changes: dict[str, Json] = {_SETUP: self._setup_checksums} if self._setup_checksums else {}
        self.changed = set()
        for part in self._all:
            if skips_large and part.is_large and not part.has_changed:
                continue
            size += part.first.nbytes // 100 if isinstance(part.first, np.ndarray) else 5 * len(part.first)
            if change := describe_change(self.parts, part, codec):
                changes[part.path], part.has_changed = change, True
                self.changed.add(id(part.live))
        text = json.dumps(changes, separators=(",", ":")).encode() if changes else b""
        self.cost = len(self._all) + (size + 3 * len(text)) // 100
        return np.frombuffer(text, np.uint8)

    def restore(self, saved: Array, twin: Callable[[], "OwnState"] | None = None, outside: Outside = None) -> bool:
        """Put a saved state in place, and tell whether nothing of it is missing.

        `twin` gives the state of a second new object. Where the two differ, the constructor draws at random, and its
        value is no edit.
        """
        codec, by_path, is_whole = self.parts.codec(outside), self.parts.by_path, True
        contents = {path: part.first for path, part in by_path.items()}

        def is_edited(path: str, key: object, checksum: int) -> bool:
            now = self.parts.first_checksum(path, key)
            if now == checksum or by_path[path].is_class_level:
                return False
            return not twin or twin().parts.first_checksum(path, key) == now

        try:
            changes = json.loads(saved.tobytes() or b"{}")
            self._setup_checksums = dict(changes.get(_SETUP, {}))
            for path, change in changes.items():
                if path in by_path:
                    contents[path], fits = apply_change(by_path[path], change, codec, is_edited)
                    is_whole &= fits
            for path, content in contents.items():
                by_path[path].put(content)
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise InputError(f"The environment's state in the checkpoint cannot be read: {error!r}") from None
        return is_whole

    def regroup(self, earlier: Sequence[Array], earlier_count: int, choose: Choose) -> Array:
        """Make one saved state from those of the earlier shards that held this task's simulations."""
        states = [json.loads(saved.tobytes() or b"{}") for saved in earlier]
        for path in states[0].keys() & self.parts.by_path.keys():
            changes = [state.get(path, {}) for state in states]
            if "is" in changes[0]:
                values = [change.get("is") for change in changes]
                changes[0]["is"] = regrouped(values, self.setup.get(path), earlier_count, choose)
            if "set" in changes[0]:
                entries, fresh = [change.get("set", []) for change in changes], partial(self._set_up_in, path)
                changes[0]["set"] = regrouped_entries(entries, fresh, earlier_count, choose)
        return np.frombuffer(json.dumps(states[0]).encode(), np.uint8)

    def note_setup(self, outside: Outside = None, later: Setup | None = None) -> None:
        """Remember what the object has set since construction. Call it after a first seeded reset and step.

        To call it before the step, give as `later` what another object like it has set in that step.
        """
        instance_parts = [part for part in self._all if not part.is_class_level]
        so_far = {path: value for part in instance_parts for path, _, value in self._entries(part, outside)}
        self._keep_setup({**so_far, **(later or {})})

    def renew_setup(self, outside: Outside = None) -> None:
        """Replace restored values that an earlier form of the task set up once, and that this one sets up otherwise.

        Such a value, say a table that is built on first use, follows from the arguments or the code. A dict that was
        empty at construction and holds one is a cache, and loses its other entries too.
        """
        earlier = self._setup_checksums
        self._keep_setup(self.setup)
        self._forget_late_cached_properties()
        outdated = {path for path, checksum in self._setup_checksums.items() if earlier.get(path, checksum) != checksum}
        if not outdated:
            return
        for part in self._all:
            renewed = {
                key: self.parts.codec(outside).read_or_missing(self.setup[path])
                for path, key, value in self._entries(part, outside)
                if path in outdated and _checksum(value) == earlier[path]
            }
            renewed = {key: value for key, value in renewed.items() if value is not MISSING}
            if MISSING in renewed:
                part.put(renewed[MISSING])
            elif renewed:
                is_cache = isinstance(part.live, dict) and not part.first
                part.put(renewed if is_cache else part.content() | renewed)

    def changes_a_class(self) -> bool:
        """Tell whether a class attribute has changed, which all objects in a process share."""
        return any(part.is_class_level and describe_change(self.parts, part, self.parts.codec()) for part in self._all)

    def revert(self, classes: bool = True) -> None:
        """Put back the state from construction, with or without class attributes."""
        for part in self._all:
            if classes or not part.is_class_level:
                part.put(part.first)

    @contextmanager
    def reverted_afterwards(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.revert()

    def _set_up_in(self, path: str, key: object) -> Json:
        return self.setup.get(child_path(path, self.parts.by_path[path].live, key))

    def _forget_late_cached_properties(self) -> None:
        """Drop the numbers and arrays that a `cached_property` gave after the first step, so it derives them anew."""
        for part in self._all:
            attributes = {} if part.is_class_level else getattr(part.live, "__dict__", {})
            for key, value in list(attributes.items()):
                is_cached = isinstance(getattr(type(part.live), key, None), cached_property)
                is_late = (
                    is_cached and key not in part.first and child_path(part.path, part.live, key) not in self.setup
                )
                if is_late and isinstance(value, int | float | tuple | np.ndarray | np.generic):
                    del attributes[key]

    def _keep_setup(self, setup: Setup) -> None:
        self.setup, self._setup_checksums = setup, {path: _checksum(value) for path, value in setup.items()}

    def _entries(self, part: Part, outside: Outside) -> Iterator[tuple[str, object, Json]]:
        """List the path, the key and the written value of each entry of a part that has changed."""
        for key, value in changed_entries(self.parts, part, part.content()).items():
            path = part.path if key is MISSING else child_path(part.path, part.live, key)
            yield path, key, self.parts.codec(outside).write_or_mark_lost(value)


def twin_of(make: Callable[[], object]) -> Callable[[], OwnState]:
    """Give a function for `OwnState.restore`, which constructs a second object only if it is needed."""

    @cache
    def twin() -> OwnState:
        state = OwnState(made := make())
        if isinstance(made, gymnasium.Env):
            made.close()
        return state

    return twin


def _checksum(written: Json) -> int:
    return zlib.crc32(json.dumps(written).encode())
