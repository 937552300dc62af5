"""What an environment or a task keeps in its own attributes, such as a curriculum's level.

Each object that it can change in place is a *part*, known by its path from `self` at construction. A saved state
lists what has changed in each part since. With each change goes a checksum of the value that it replaced, so that a
resume can tell where the constructor now gives another, which then stands.
"""

import json
import logging
import pickle
import re
import sys
import threading
import warnings
import zlib
from collections import ChainMap, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from enum import Enum
from functools import cache
from operator import is_
from types import ModuleType
from typing import Any
from weakref import WeakValueDictionary

import gymnasium
import mujoco
import numpy as np

from longrein_base.arrays import Array
from longrein_base.errors import InputError
from longrein_training.envs import plain_data
from longrein_training.envs.plain_data import GENERATORS, SCALARS, Codec, Json, NotPlainError, is_own, is_record
from longrein_training.envs.tasks.task import MujocoTask

_MISSING = object()
_NO_STATE = {"spec", "_cached_spec", "_saved_kwargs", "mujoco_renderer"}  # Gymnasium's records, and its window.
_ASSETS = ("_", "mesh_", "tex_", "bvh_", "oct_")  # Fields of an MjModel.
# These keep nothing from one episode to the next that a resume would miss.
_HARMLESS = (
    *(type, ModuleType, Enum, re.Pattern, logging.Logger, type(threading.Lock()), type(threading.RLock())),
    *(gymnasium.Env, MujocoTask, mujoco.MjModel, mujoco.MjData, mujoco.MjSpec),
)
_LARGE_BYTES = 2**18
_copies: WeakValueDictionary[int, Array] = WeakValueDictionary()  # Environments that share an array share its copy.


class _Part:
    """An object, with a shallow copy of what it held at construction."""

    def __init__(self, path: str, live: Any, is_class_level: bool) -> None:
        self.path, self.live, self.is_class_level = path, live, is_class_level
        self.first, self.has_changed = self.content(), False
        self.is_large = isinstance(live, np.ndarray) and live.nbytes > _LARGE_BYTES
        if isinstance(live, np.ndarray):
            known = _copies.get(id(live))
            self.first = _copies[id(live)] = known if known is not None and _same_bits(known, live) else live.copy()

    def content(self) -> Any:
        """Give the entries as a dict, the items as a list, an array itself, or a generator's state in a tuple."""
        live = self.live
        if isinstance(live, np.ndarray):
            return live
        if isinstance(live, dict):
            return dict(live.items())
        if isinstance(live, list | deque | set):
            return sorted(live, key=repr) if isinstance(live, set) else list(live)
        if isinstance(live, GENERATORS):
            return (plain_data.state_of(live),)
        if isinstance(live, type):
            data = {key: value for key, value in vars(live).items() if not hasattr(value, "__get__")}  # No methods.
            return {key: value for key, value in data.items() if not key.startswith(("__", "_abc_"))}
        if isinstance(live, mujoco.MjOption):
            return {key: getattr(live, key) for key in _fields(mujoco.MjOption)}
        attributes = plain_data.attributes_of(live)
        if isinstance(live, gymnasium.Env):
            return {key: value for key, value in attributes.items() if key not in _NO_STATE}
        return attributes

    def put(self, content: Any) -> None:
        live = self.live
        if isinstance(live, np.ndarray):
            if not _same_bits(live, content):
                live[...] = content
        elif isinstance(live, dict):
            live.clear()
            for key, value in content.items():
                live[key] = value
        elif isinstance(live, list | deque | set):
            live.clear()
            (live.update if isinstance(live, set) else live.extend)(content)
        elif isinstance(live, GENERATORS):
            plain_data.set_state(live, content[0])
        else:
            now = self.content()
            for key in now.keys() - content.keys():
                (delattr if isinstance(live, type) else object.__delattr__)(live, key)
            assign: Any = setattr if isinstance(live, type | mujoco.MjOption) else plain_data.set_attribute
            for key, value in content.items():
                if now.get(key, _MISSING) is not value and not key.startswith("__"):
                    assign(live, key, value)


class OwnState:
    """Make it right after the environment or the task has been constructed."""

    def __init__(self, made: object) -> None:
        layers = [made]
        while isinstance(layers[0], gymnasium.Wrapper):
            layers.insert(0, layers[0].env)
        self._packages = frozenset(kind.__module__.partition(".")[0] for one in layers for kind in type(one).__mro__)
        self._is_task = isinstance(made, MujocoTask)
        self._named: dict[str, Any] = {}
        self._names: dict[int, str] = {}
        self._parts: dict[str, _Part] = {}
        self._checksums: dict[int, int] = {}
        self._saves = 0
        self.cost = 0  # Roughly the microseconds that the last `save` took, by what it had to read and write.
        self.changed: set[int] = set()  # The ids of the parts that it found changed.
        self._find_parts(layers)

    @property
    def objects(self) -> list[Any]:
        return [part.live for part in self._parts.values()]

    def save(self, outside: Mapping[str, Array] | None = None, quick: bool = False) -> Array:
        """Give what has changed since construction as JSON text, which is empty if nothing has.

        `outside` names the simulator's arrays, of which the object may hold views. `quick` saves look ever more
        rarely at a large array that has never changed.
        """
        self._saves += 1
        skips_large = quick and self._saves.bit_count() > 1
        codec, changes, size = self._codec(outside), {}, 0
        for path, part in self._parts.items():
            if skips_large and part.is_large and not part.has_changed:
                continue
            size += part.first.nbytes // 100 if isinstance(part.first, np.ndarray) else 5 * len(part.first)
            if change := self._change(part, codec):
                changes[path], part.has_changed = change, True
        text = json.dumps(changes, separators=(",", ":")).encode() if changes else b""
        self.cost = len(self._parts) + (size + 3 * len(text)) // 100
        self.changed = {id(self._parts[path].live) for path in changes}
        return np.frombuffer(text, np.uint8)

    def restore(
        self, saved: Array, twin: Callable[[], "OwnState"] | None = None, outside: Mapping[str, Array] | None = None
    ) -> bool:
        """Put a saved state in place, and tell whether nothing of it is missing.

        `twin` gives the state of a second new object. Where the two differ, the constructor draws at random, and its
        value is no edit.
        """
        codec, is_whole = self._codec(outside), True
        contents = {path: part.first for path, part in self._parts.items()}

        def is_edited(path: str, key: object, checksum: int) -> bool:
            now = self._first_checksum(path, key)
            if now == checksum or self._parts[path].is_class_level:
                return False
            return not twin or twin()._first_checksum(path, key) == now

        try:
            for path, change in json.loads(saved.tobytes() or b"{}").items():
                if part := self._parts.get(path):
                    contents[path], fits = self._changed_content(part, change, codec, is_edited)
                    is_whole &= fits
            for path, content in contents.items():
                self._parts[path].put(content)
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise InputError(f"The environment's state in the checkpoint cannot be read: {error!r}") from None
        return is_whole

    def changes_a_class(self) -> bool:
        """Tell whether a class attribute has changed, which all objects in a process share."""
        return any(part.is_class_level and self._change(part, self._codec()) for part in self._parts.values())

    def revert(self, classes: bool = True) -> None:
        """Put back the state from construction, with or without class attributes."""
        for part in self._parts.values():
            if classes or not part.is_class_level:
                part.put(part.first)

    @contextmanager
    def reverted_afterwards(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.revert()

    def fingerprints(self) -> dict[str, object]:
        """Give, by path, a value for each object that cannot be saved. It differs if the object may have changed."""
        found = {path: one for path, one in self._named.items() if path not in self._parts}
        for part in self._parts.values():
            if isinstance(content := part.content(), dict | list):
                entries = content.items() if isinstance(content, dict) else enumerate(content)
                found |= {_child(part.path, part.live, key): one for key, one in entries if not self._is_plain(one)}
        for module in {one.__module__ for one in self.objects if isinstance(one, type)}:
            variables = getattr(sys.modules.get(module), "__dict__", {})
            found |= {f"the global {module}.{name}": one for name, one in variables.items() if _is_number(one)}
        return {
            f"{path} ({type(one).__name__})": _fingerprint(one)
            for path, one in found.items()
            if not isinstance(one, _HARMLESS) and not type(one).__module__.startswith("longrein_training")
            if not (isinstance(one, np.ndarray) and not one.dtype.hasobject)
        }

    def warnings(self, earlier: Mapping[str, object]) -> list[str]:
        """Name what cannot be saved, and may have changed since those fingerprints were taken."""
        lost = [name for name, now in self.fingerprints().items() if earlier.get(name) != now]
        if not lost:
            return []
        names = ", ".join(lost[:5]) + (f" and {len(lost) - 5} more" if lost[5:] else "")
        return [
            f"no checkpoint can hold {names}, so a resume loses whatever lasts there from one episode to the next. "
            "Keep that in attributes: numbers, arrays, containers of them, or objects of your own classes."
        ]

    def _find_parts(self, layers: list[Any]) -> None:
        queue: deque[tuple[str, Any, bool]] = deque()
        for index, layer in enumerate(layers):  # By its class, so that another wrapper can be added or removed.
            earlier = sum(type(one).__name__ == type(layer).__name__ for one in layers[1:index])
            queue.append((type(layer).__name__ + "'" * earlier if index else "self", layer, False))
        classes: deque[tuple[str, Any, bool]] = deque()
        while queue or classes:
            path, value, is_class_level = (queue or classes).popleft()
            if id(value) in self._names or path in self._named or isinstance(value, np.generic | bytes | Enum):
                continue
            children: Any = ()
            if isinstance(value, tuple | frozenset):
                children = enumerate(value) if isinstance(value, tuple) else ()
            else:
                self._named[path], self._names[id(value)] = value, path
            if isinstance(value, mujoco.MjData) or (isinstance(value, mujoco.MjModel) and not self._is_task):
                children = _arrays(value)
                if isinstance(value, mujoco.MjData):  # A replay restores it, but there may be views of its arrays.
                    self._named |= {f"{path}.{key}": array for key, array in children}
                    self._names |= {id(array): f"{path}.{key}" for key, array in children}
            elif any(value is layer for layer in layers) or self._is_part(value, is_class_level):
                part = self._parts[path] = _Part(path, value, is_class_level)
                if isinstance(part.first, dict | list):
                    children = part.first.items() if isinstance(part.first, dict) else enumerate(part.first)
                if isinstance(value, gymnasium.Space):  # Its bounds are replaced, if anything, and not written.
                    children = [(key, one) for key, one in children if not isinstance(one, np.ndarray)]
                kinds = () if isinstance(value, type) else type(value).__mro__
                classes += [
                    (f"{kind.__module__}:{kind.__qualname__}", kind, True) for kind in kinds if self._is_users(kind)
                ]
            queue += [
                (_child(path, value, key), one, is_class_level) for key, one in children if type(one) not in SCALARS
            ]

    def _is_users(self, kind: type) -> bool:
        return is_own(kind, self._packages) and not kind.__module__.startswith("gymnasium.")

    def _is_part(self, value: object, is_class_level: bool) -> bool:
        if isinstance(value, np.ndarray):
            return value.flags.writeable and not (value.dtype.hasobject or isinstance(value, np.memmap))
        if isinstance(value, type):
            return is_class_level and self._is_users(value) and not issubclass(value, Enum)
        if is_class_level and isinstance(value, gymnasium.Env | MujocoTask):  # A class may list its other objects.
            return False
        kind: Any = type(value)
        is_container = isinstance(value, dict | list | deque | set | mujoco.MjOption)
        return is_container or kind in GENERATORS or is_record(kind, self._packages)

    def _codec(self, outside: Mapping[str, Array] | None = None) -> Codec:
        if not outside:
            return Codec(self._named, self._names, self._packages)
        named = {f"sim/{name}": plain_data.owner_of(array) for name, array in outside.items()}
        names = {id(array): name for name, array in named.items()}
        return Codec(ChainMap(named, self._named), ChainMap(names, self._names), self._packages)

    def _is_plain(self, value: object) -> bool:
        return not _is_lost(_written(self._codec(), value))

    def _change(self, part: _Part, codec: Codec) -> Json:
        """Describe how a part differs from what it was, or give None."""
        first, now = part.first, part.content()
        if not isinstance(now, dict):
            if isinstance(now, np.ndarray):
                is_same = _same_bits(now, first)
            elif isinstance(now, tuple):
                is_same = _written(self._codec(), now) == _written(self._codec(), first)
            else:
                is_same = len(now) == len(first) and (all(map(is_, now, first)) or all(map(_is_same, now, first)))
            if is_same:
                return None
            value = now.copy() if isinstance(now, np.ndarray) else now
            return {"was": self._first_checksum(part.path), "is": _written(codec, value)}
        keys = [key for key, value in now.items() if (old := first.get(key, _MISSING)) is not value
                and not _is_same(value, old)]  # fmt: skip
        change: Json = {}
        if keys:
            change["set"] = [
                [_written(codec, key), self._first_checksum(part.path, key), _written(codec, now[key])] for key in keys
            ]
            change["numbers"] = [[key, first[key]] for key in keys if type(key) is str and _is_number(first.get(key))]
        if gone := [key for key in first if key not in now]:
            change["gone"] = _written(codec, gone)
        if isinstance(part.live, dict) and list(now)[: len(first)] != list(first):
            change["order"] = _written(codec, list(now))
        return change

    def _changed_content(
        self, part: _Part, change: Json, codec: Codec, is_edited: Callable[[str, object, int], bool]
    ) -> tuple[Any, bool]:
        """Give what the part is to hold, and whether nothing of the change is missing from that."""
        first, now = part.first, part.content()
        if isinstance(first, dict) == ("is" in change):  # The constructor now puts another kind of thing here.
            return first, True
        if not isinstance(first, dict):
            content = _read(codec, change["is"])
            if is_edited(part.path, _MISSING, change["was"]):
                return first, True
            return (now, _label(now) == change["is"][1]) if content is _MISSING else (content, True)
        checksums = {key: checksum for key, checksum, _ in change.get("set", ()) if isinstance(key, str)}
        # A number that the constructor draws at random is taken over, so that an earlier state can build on it.
        first |= {key: one for key, one in change.get("numbers", ()) if not is_edited(part.path, key, checksums[key])}
        content, is_whole = dict(first), True
        for written_key, checksum, written in change.get("set", ()):
            key, value = _read(codec, written_key), _read(codec, written)
            if key is _MISSING or is_edited(part.path, key, checksum):
                continue
            if value is _MISSING:  # What the object has made for itself by now is the best that there is.
                value = now.get(key, _MISSING)
                is_whole &= written == ["lost", _label(value)]
            if value is not _MISSING:
                content[key] = value
        gone, order = (_read(codec, change.get(name, ["tuple", []])) for name in ("gone", "order"))
        keys = [*(() if order is _MISSING else order), *content]
        removed = set(() if gone is _MISSING else gone)
        return {key: content[key] for key in keys if key in content and key not in removed}, is_whole

    def _first_checksum(self, path: str, key: object = _MISSING) -> int | None:
        """Sum up what a part, or one of its entries, held at construction."""
        if not (part := self._parts.get(path)):
            return None
        if key is _MISSING:
            return self._checksum(part.live)
        value = part.first.get(key, _MISSING)
        if value is _MISSING and isinstance(key, str):  # A default in the class stands for the attribute.
            owners = (self._parts.get(self._names.get(id(kind), "")) for kind in type(part.live).__mro__)
            value = next((owner.first[key] for owner in owners if owner and key in owner.first), None)
        return 0 if value is None or value is _MISSING else self._checksum(value)

    def _checksum(self, value: Any) -> int:
        if type(value) in SCALARS or isinstance(value, np.generic | bytes | Enum):
            return zlib.crc32(repr(value).encode())
        if id(value) not in self._checksums:
            self._checksums[id(value)] = 0  # It may hold itself. What cannot be saved, and a generator, stay at 0.
            part = self._parts.get(self._names.get(id(value), ""))
            first = part.first if part else value if isinstance(value, tuple) else None
            if isinstance(first, np.ndarray):
                self._checksums[id(value)] = zlib.crc32(first.tobytes(), zlib.crc32(repr(first.shape).encode()))
            elif first is not None and not isinstance(value, (*GENERATORS, gymnasium.Env, MujocoTask)):
                items = [*first, *first.values()] if isinstance(first, dict) else first
                sums = [getattr(value, "maxlen", None) if type(value) is deque else None, *map(self._checksum, items)]
                self._checksums[id(value)] = zlib.crc32(repr(sums).encode())
        return self._checksums[id(value)]


def twin_of(make: Callable[[], object]) -> Callable[[], OwnState]:
    """Give a function for `OwnState.restore`, which constructs a second object only if it is needed."""

    @cache
    def twin() -> OwnState:
        state = OwnState(made := make())
        if isinstance(made, gymnasium.Env):
            made.close()
        return state

    return twin


def _child(path: str, parent: object, key: object) -> str:
    return f"{path}[{key!r}]" if isinstance(parent, dict | list | deque | set | tuple) else f"{path}.{key}"


@cache
def _fields(kind: type) -> list[str]:
    return [name for name in dir(kind) if isinstance(getattr(kind, name), property) and not name.startswith(_ASSETS)]


def _arrays(struct: Any) -> list[tuple[str, Any]]:
    """List the options and the arrays of an MjModel, without its assets, or the arrays of an MjData."""
    values = ((name, getattr(struct, name)) for name in _fields(struct.__class__))
    return [(name, one) for name, one in values if name == "opt" or (isinstance(one, np.ndarray) and one.size)]


def _same_bits(one: Array, other: Array) -> bool:
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    if one.nbytes > _LARGE_BYTES and one.itemsize in (1, 2, 4, 8):  # This makes no copies.
        return np.array_equal(one.view(f"u{one.itemsize}"), other.view(f"u{one.itemsize}"))
    return one.tobytes() == other.tobytes()


def _is_same(one: Any, other: Any) -> bool:
    """Tell whether two values are one object, or equal in every bit and unchangeable."""
    if one is other or type(one) is not type(other):
        return one is other
    if isinstance(one, tuple):
        return len(one) == len(other) and all(map(_is_same, one, other))
    return (type(one) in SCALARS or isinstance(one, np.generic | bytes)) and repr(one) == repr(other)


def _written(codec: Codec, value: object) -> Json:
    count = len(codec.written)
    try:
        return codec.write(value)
    except (NotPlainError, RecursionError):
        while len(codec.written) > count:  # Nothing else may refer to what is left out.
            codec.written.popitem()
        return ["lost", _label(value)]


def _is_number(value: object) -> bool:
    return type(value) in (int, float)


def _is_lost(written: Json) -> bool:
    return isinstance(written, list) and written[0] == "lost"


def _read(codec: Codec, written: Json) -> Any:
    with suppress(NotPlainError):
        return codec.read(written)
    return _MISSING


def _label(value: object) -> str:
    """Name a function, or else the value's class."""
    return str(getattr(value if callable(value) else None, "__qualname__", type(value).__qualname__))


def _fingerprint(value: object) -> object:
    """The pickle is only compared. An iterator, and what has no pickle, are equal to nothing."""
    if code := getattr(value, "__code__", None):
        with suppress(ValueError):  # A cell may be empty.
            held = [cell.cell_contents for cell in getattr(value, "__closure__", None) or ()]
            return code, [repr(one) for one in held if type(one) in (int, float, list, dict, np.ndarray)]
    if not isinstance(value, Iterator):
        with suppress(Exception), warnings.catch_warnings(action="ignore"):
            return zlib.crc32(pickle.dumps(value))
    return _label(value) if callable(value) else object()
