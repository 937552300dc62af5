"""Finds the objects that an environment or a task can change in place, and remembers what they held at first."""

import zlib
from collections import ChainMap, deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from enum import Enum
from functools import cache, partial
from types import CellType, FunctionType, MethodType
from typing import Any
from weakref import WeakValueDictionary

import gymnasium
import mujoco
import numpy as np

from longrein_base.arrays import Array
from longrein_training.envs.own_state import plain_data
from longrein_training.envs.own_state.plain_data import GENERATORS, MISSING, SCALARS, Codec, is_own, is_record
from longrein_training.envs.tasks.task import MujocoTask

_NO_STATE = ("spec", "_cached_spec", "_saved_kwargs", "mujoco_renderer")  # Gymnasium's records, and its window.
_ASSETS = ("_", "mesh_", "tex_", "bvh_", "oct_")  # Fields of an MjModel.
_LARGE_BYTES = 2**18
_SEQUENCES = (list, deque, set)
_copies: WeakValueDictionary[int, Array] = WeakValueDictionary()  # Environments that share an array share its copy.


class Part:
    """Holds a live object, and a shallow copy of what it held at construction."""

    def __init__(self, path: str, live: Any, is_class_level: bool) -> None:
        self.path, self.live, self.is_class_level = path, live, is_class_level
        self.first, self.has_changed = self.content(), False
        self.is_large = isinstance(live, np.ndarray) and live.nbytes > _LARGE_BYTES
        if isinstance(live, np.ndarray):
            known = _copies.get(id(live))
            self.first = _copies[id(live)] = known if known is not None and same_bits(known, live) else live.copy()

    def content(self) -> Any:
        """Give entries or attributes as a dict, items as a list, an array itself, or a generator's state in a tuple."""
        live = self.live
        if isinstance(live, np.ndarray):
            return live
        if isinstance(live, dict):
            return dict(live.items())
        if isinstance(live, _SEQUENCES):
            return sorted(live, key=repr) if isinstance(live, set) else list(live)
        if isinstance(live, GENERATORS):
            return (plain_data.state_of(live),)
        if isinstance(live, type):
            own = [(key, value) for key, value in vars(live).items() if not key.startswith(("__", "_abc_"))]
            return {key: value for key, value in own if not hasattr(value, "__get__")}  # Methods are no state.
        if isinstance(live, CellType):
            with suppress(ValueError):  # The variable has no value yet.
                return {"cell_contents": live.cell_contents}
        if isinstance(live, mujoco.MjOption):
            return {key: getattr(live, key) for key in _fields(mujoco.MjOption)}
        attributes = plain_data.attributes_of(live)
        if isinstance(live, gymnasium.Env):
            for key in _NO_STATE:
                attributes.pop(key, None)
        return attributes

    def put(self, content: Any) -> None:
        """Make the live object hold that content."""
        live = self.live
        if isinstance(live, np.ndarray):
            if not same_bits(live, content):
                live[...] = content
        elif isinstance(live, dict):
            live.clear()
            for key, value in content.items():
                live[key] = value
        elif isinstance(live, _SEQUENCES):
            live.clear()
            (live.update if isinstance(live, set) else live.extend)(content)
        elif isinstance(live, GENERATORS):
            plain_data.set_state(live, content[0])
        else:
            now = self.content()
            for key in now.keys() - content.keys():
                (delattr if isinstance(live, type) else object.__delattr__)(live, key)
            assign: Any = setattr if isinstance(live, type | CellType | mujoco.MjOption) else plain_data.set_attribute
            for key, value in content.items():
                if now.get(key, MISSING) is not value and not key.startswith("__"):
                    assign(live, key, value)


class Parts:
    """Walks a newly constructed environment or task, with its wrappers and classes, and gives each object a path."""

    def __init__(self, made: object) -> None:
        layers = [made]
        while isinstance(layers[0], gymnasium.Wrapper):
            layers.insert(0, layers[0].env)
        self._packages = frozenset(kind.__module__.partition(".")[0] for one in layers for kind in type(one).__mro__)
        self._is_task = isinstance(made, MujocoTask)
        self.by_path: dict[str, Part] = {}
        self.named: dict[str, Any] = {}  # By path, every object that was found, also those that are no part.
        self._names: dict[int, str] = {}  # Their paths, by id.
        self._checksums: dict[int, int] = {}
        self._walk(layers)

    def codec(self, outside: Mapping[str, Array] | None = None) -> Codec:
        """Make a codec that refers to these objects by path. `outside` names the simulator's arrays, for views."""
        if not outside:
            return Codec(self.named, self._names, self._packages)
        named = {f"sim/{name}": plain_data.owner_of(array) for name, array in outside.items()}
        names = {id(array): name for name, array in named.items()}
        return Codec(ChainMap(named, self.named), ChainMap(names, self._names), self._packages)

    def first_checksum(self, path: str, key: object = MISSING) -> int | None:
        """Compute a checksum of what a part, or one of its entries, held at construction."""
        if not (part := self.by_path.get(path)):
            return None
        if key is MISSING:
            return self._checksum(part.live)
        value = part.first.get(key, MISSING)
        if value is MISSING and isinstance(key, str):  # A default in the class stands for the attribute.
            owners = map(self._part_of, type(part.live).__mro__)
            value = next((owner.first[key] for owner in owners if owner and key in owner.first), None)
        return 0 if value is None or value is MISSING else self._checksum(value)

    def within(self, layer: object) -> list[Part]:
        """List the parts that are reached from one wrapper or from the innermost environment, with its classes."""
        roots = [part.path for part in map(self._part_of, (layer, *type(layer).__mro__)) if part]
        below = tuple(f"{root}." for root in roots)
        return [part for path, part in self.by_path.items() if path in roots or path.startswith(below)]

    def _part_of(self, value: object) -> Part | None:
        return self.by_path.get(self._names.get(id(value), ""))

    def _checksum(self, value: Any) -> int:
        if type(value) in SCALARS or isinstance(value, np.generic | bytes | Enum):
            return zlib.crc32(repr(value).encode())
        if id(value) not in self._checksums:
            self._checksums[id(value)] = 0  # It may hold itself. What cannot be saved, and a generator, stay at 0.
            part = self._part_of(value)
            first = part.first if part else value
            if part and isinstance(first, np.ndarray):
                self._checksums[id(value)] = zlib.crc32(first.tobytes(), zlib.crc32(repr(first.shape).encode()))
            elif (part or isinstance(value, tuple)) and not isinstance(value, (*GENERATORS, gymnasium.Env, MujocoTask)):
                items = [*first, *first.values()] if isinstance(first, dict) else first
                sums = [value.maxlen if type(value) is deque else None, *map(self._checksum, items)]
                self._checksums[id(value)] = zlib.crc32(repr(sums).encode())
        return self._checksums[id(value)]

    def _walk(self, layers: list[Any]) -> None:
        """Go breadth first, and through classes last, so that an object gets its shortest path from an instance."""
        queue: deque[tuple[str, Any, bool]] = deque()
        for index, layer in enumerate(layers):  # A wrapper's path is its class, so another can be added or removed.
            earlier = sum(type(one).__name__ == type(layer).__name__ for one in layers[1:index])
            queue.append((type(layer).__name__ + "'" * earlier if index else "self", layer, False))
        classes: deque[tuple[str, Any, bool]] = deque()
        while queue or classes:
            path, value, is_class_level = (queue or classes).popleft()
            if id(value) in self._names or path in self.named or isinstance(value, np.generic | bytes | Enum):
                continue
            if not isinstance(value, tuple | frozenset):
                self._name(path, value)
            children = entries_of(value) if isinstance(value, tuple) else self._captured_by(value)
            if isinstance(value, mujoco.MjData):  # A replay restores it, but there may be views of its arrays.
                for key, array in _arrays(value):
                    self._name(f"{path}.{key}", array)
            elif isinstance(value, mujoco.MjModel) and not self._is_task:
                children = _arrays(value)
            elif any(value is layer for layer in layers) or self._is_part(value, is_class_level):
                part = self.by_path[path] = Part(path, value, is_class_level)
                children = entries_of(part.first) if isinstance(part.first, dict | list) else ()
                if isinstance(value, gymnasium.Space):  # Its bounds are replaced, if anything, and not written.
                    children = [(key, one) for key, one in children if not isinstance(one, np.ndarray)]
                kinds = () if isinstance(value, type) else filter(self._is_users, type(value).__mro__)
                classes += [(f"{kind.__module__}:{kind.__qualname__}", kind, True) for kind in kinds]
            queue += [
                (child_path(path, value, key), one, is_class_level) for key, one in children if type(one) not in SCALARS
            ]

    def _name(self, path: str, value: object) -> None:
        self.named[path], self._names[id(value)] = value, path

    def _captured_by(self, value: object) -> Iterable[tuple[Any, Any]]:
        """List what a callable carries along: a method's object, a partial's arguments or a closure's variables."""
        if isinstance(value, MethodType):
            return [("__self__", value.__self__)]
        if isinstance(value, partial):
            return [("func", value.func), ("args", value.args), ("keywords", value.keywords)]
        if isinstance(value, FunctionType) and self._is_users(value):
            return zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        return ()

    def _is_users(self, defined: type | FunctionType) -> bool:
        module = defined.__module__ or ""
        return is_own(module, self._packages) and not module.startswith("gymnasium.")

    def _is_part(self, value: object, is_class_level: bool) -> bool:
        if isinstance(value, np.ndarray):
            return value.flags.writeable and not (value.dtype.hasobject or isinstance(value, np.memmap))
        if isinstance(value, type):
            return is_class_level and self._is_users(value) and not issubclass(value, Enum)
        if is_class_level and isinstance(value, gymnasium.Env | MujocoTask):  # A class may list its other objects.
            return False
        kind: Any = type(value)
        is_container = isinstance(value, (dict, *_SEQUENCES, CellType, mujoco.MjOption))
        return is_container or kind in GENERATORS or is_record(kind, self._packages)


def entries_of(content: Any) -> Iterable[tuple[Any, Any]]:
    return content.items() if isinstance(content, dict) else enumerate(content)


def child_path(path: str, parent: object, key: object) -> str:
    return f"{path}[{key!r}]" if isinstance(parent, (dict, tuple, *_SEQUENCES)) else f"{path}.{key}"


def same_bits(one: Array, other: Array) -> bool:
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    if one.nbytes > _LARGE_BYTES and one.itemsize in (1, 2, 4, 8):  # This makes no copies.
        return np.array_equal(one.view(f"u{one.itemsize}"), other.view(f"u{one.itemsize}"))
    return one.tobytes() == other.tobytes()


@cache
def _fields(kind: type) -> list[str]:
    return [name for name in dir(kind) if isinstance(getattr(kind, name), property) and not name.startswith(_ASSETS)]


def _arrays(struct: Any) -> list[tuple[str, Any]]:
    """List the options and the arrays of an MjModel, without its assets, or the arrays of an MjData."""
    values = ((name, getattr(struct, name)) for name in _fields(struct.__class__))
    return [(name, one) for name, one in values if name == "opt" or (isinstance(one, np.ndarray) and one.size)]
