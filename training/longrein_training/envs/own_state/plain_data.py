"""Writes and reads plain data as JSON, bit for bit. Reading imports nothing and runs no user code."""

import random
import sys
import sysconfig
from abc import ABC
from base64 import b64decode, b64encode
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Collection, Mapping
from dataclasses import is_dataclass
from enum import Enum
from functools import cache
from inspect import isfunction
from types import MemberDescriptorType, MethodType, SimpleNamespace
from typing import Any, Generic

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

Json = Any
MISSING = object()
SCALARS = frozenset({type(None), bool, int, float, str})
GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_SEQUENCES: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset, deque)}
_MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (dict, OrderedDict, Counter, defaultdict)}
_FACTORIES = {kind.__name__: kind for kind in (int, float, bool, str, list, dict, set, deque)}  # Of a defaultdict.
_BIT_GENERATORS = {name: getattr(np.random, name) for name in ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")}
# Other libraries' classes that are no more than their attributes.
_NAMESPACES = {("argparse", "Namespace"), ("ml_collections", "ConfigDict"), ("stable_baselines3", "RunningMeanStd")}
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


class NotPlainError(Exception):
    """A value cannot be written, or what it refers to no longer exists."""


@cache
def is_own(module: str, packages: frozenset[str]) -> bool:
    """Tell whether a module is the user's or in one of the environment's `packages`, and not another library's."""
    package = module.partition(".")[0]
    if package == "longrein_training" or package in sys.stdlib_module_names:
        return False
    file = getattr(sys.modules.get(package), "__file__", None) or getattr(sys.modules.get(module), "__file__", "")
    return package in packages or not (file or "").startswith(_LIBRARIES)


@cache
def is_record(kind: Any, packages: frozenset[str]) -> bool:
    """Tell whether the objects of a class are no more than their attributes."""
    if kind is SimpleNamespace or (kind.__module__.partition(".")[0], kind.__name__) in _NAMESPACES:
        return True
    bases = set(kind.__mro__) - {object, ABC, Generic}
    is_python = kind.__new__ is object.__new__ and kind is not object
    return is_python and all(is_own(base.__module__, packages) or is_dataclass(base) for base in bases)


@cache
def _slots(kind: Any) -> tuple[str, ...]:
    owners = [vars(base) for base in kind.__mro__ if "__slots__" in vars(base)]
    return tuple(name for owner in owners for name, slot in owner.items() if isinstance(slot, MemberDescriptorType))


def attributes_of(record: Any) -> dict[str, Any]:
    attributes = dict(getattr(record, "__dict__", ()))
    for name in _slots(record.__class__):
        if hasattr(record, name):
            attributes[name] = getattr(record, name)
    return attributes


def set_attribute(record: Any, name: str, value: object) -> None:
    """Set an attribute without running a property or `__setattr__`, which a frozen dataclass has."""
    if name in _slots(record.__class__):
        object.__setattr__(record, name, value)
    else:
        vars(record)[name] = value


def state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.bit_generator.state


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.bit_generator.state = state


def owner_of(array: Any) -> Any:
    """Find the array whose memory a view shows."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def label(value: object) -> str:
    """Name a function, or else the value's class."""
    return str(getattr(value if callable(value) else None, "__qualname__", type(value).__qualname__))


def is_lost(written: Json) -> bool:
    return isinstance(written, list) and written[0] == "lost"


class Codec:
    """Writes or reads values that may share objects. `named` objects exist on both sides, and go by their names."""

    def __init__(self, named: Mapping[str, Any], names: Mapping[int, str], packages: frozenset[str]) -> None:
        self._named, self._names, self._packages = named, names, packages
        self._written: dict[int, tuple[int, object]] = {}  # By id, the number of each object that can change.
        self._read: dict[int, object] = {}

    def write_or_mark_lost(self, value: object) -> Json:
        count = len(self._written)
        try:
            return self.write(value)
        except (NotPlainError, RecursionError):
            while len(self._written) > count:  # Nothing else may refer to what is left out.
                self._written.popitem()
            return ["lost", label(value)]

    def read_or_missing(self, written: Json) -> Any:
        try:
            return self.read(written)
        except NotPlainError:
            return MISSING

    def write(self, value: Any) -> Json:
        kind = type(value)
        if kind in SCALARS:
            return value
        if id(value) in self._names:
            return ["named", self._names[id(value)]]
        if id(value) in self._written:
            return ["again", self._written[id(value)][0]]
        if isinstance(value, np.generic) and not value.dtype.hasobject:
            return ["scalar", dtype_to_descr(value.dtype), as_text(np.asarray(value))]
        if kind in (bytes, complex):
            return ["bytes", as_text(value)] if kind is bytes else ["complex", value.real, value.imag]
        if kind in (range, slice):
            return [kind.__name__, self.write_all([value.start, value.stop, value.step])]
        if kind in (tuple, frozenset):
            return [kind.__name__, self.write_all(value)]
        if isinstance(value, Enum) and value.name in kind.__members__:
            return ["member", self._class_name(kind), value.name]
        if isinstance(value, tuple) and hasattr(kind, "_fields"):
            return ["namedtuple", self._class_name(kind), self.write_all(value)]
        if kind is MethodType and self._method(value.__self__, value.__name__) == value:
            return ["method", self.write(value.__self__), value.__name__]
        if (
            kind.__module__.startswith("jaxlib")
            and isinstance(value, sys.modules["jax"].Array)
            and value.dtype.kind != "V"
        ):
            return ["jax", self.write(np.array(value))]
        number = len(self._written)
        self._written[id(value)] = number, value
        return ["new", number, *self._write_mutable(value)]

    def write_all(self, values: Collection[Any]) -> list[Json]:
        if isinstance(values, set | frozenset):
            values = sorted(values, key=repr)
        return list(values) if SCALARS.issuperset(map(type, values)) else list(map(self.write, values))

    def read(self, data: Json) -> Any:
        match data:
            case ["named", name] if name in self._named:
                return self._named[name]
            case ["again", number] if number in self._read:
                return self._read[number]
            case ["scalar", descr, text]:
                return np.frombuffer(b64decode(text), _dtype(descr))[0]
            case ["bytes", text]:
                return b64decode(text)
            case ["complex", real, imaginary]:
                return complex(real, imaginary)
            case ["range" | "slice" as kind, items]:
                return (range if kind == "range" else slice)(*self.read_all(items))
            case ["tuple" | "frozenset" as kind, items]:
                return _SEQUENCES[kind](self.read_all(items))
            case ["member", name, member] if member in getattr(self._class(name), "__members__", ()):
                return self._class(name)[member]
            case ["namedtuple", name, items] if len(getattr(self._class(name), "_fields", ())) == len(items):
                return tuple.__new__(self._class(name), self.read_all(items))
            case ["method", owner, name]:
                return self._method(self.read(owner), name)
            case ["jax", array] if "jax" in sys.modules:
                return sys.modules["jax"].numpy.asarray(self.read(array))
            case ["new", number, *rest]:
                return self._read_mutable(number, rest)
            case list():
                raise NotPlainError
        return data

    def read_all(self, items: list[Json]) -> list[Any]:
        return list(map(self.read, items))

    def _write_mutable(self, value: Any) -> list[Json]:
        kind: Any = type(value)
        if kind is np.ndarray and not value.dtype.hasobject:
            form, owner = [dtype_to_descr(value.dtype), value.shape], owner_of(value)
            if id(owner) in self._names and owner.flags.c_contiguous and value.size:
                return ["view", *form, self._names[id(owner)], value.ctypes.data - owner.ctypes.data, value.strides]
            order = "F" if value.flags.fnc else "C"  # It decides in which order NumPy sums.
            return ["array", *form, order, as_text(value.tobytes(order))]
        if kind in (list, set, deque):
            return [kind.__name__, getattr(value, "maxlen", None), self.write_all(value)]
        if kind in _MAPPINGS.values():
            factory: Any = getattr(value, "default_factory", None)
            made = factory.__name__ if factory in _FACTORIES.values() else self.write(factory)
            return [kind.__name__, made, self.write_all(list(value)), self.write_all(list(value.values()))]
        if kind in GENERATORS:
            return [kind.__name__, self.write(state_of(value))]
        if is_record(kind, self._packages):
            attributes = attributes_of(value)
            return ["record", self._class_name(kind), list(attributes), self.write_all(list(attributes.values()))]
        raise NotPlainError

    def _read_mutable(self, number: int, data: list[Json]) -> Any:
        """Read an object that can change. It is made before its contents, which may refer to it."""
        made: Any
        match data:
            case ["view", descr, shape, name, offset, strides] if isinstance(self._named.get(name), np.ndarray):
                made = np.ndarray(shape, _dtype(descr), self._named[name], offset, strides)
            case ["array", descr, shape, order, text]:
                made = np.frombuffer(b64decode(text), _dtype(descr)).reshape(shape, order=order).copy(order)
            case ["list" | "set" | "deque" as kind, maxlen, items]:
                made = self._read[number] = deque(maxlen=maxlen) if kind == "deque" else _SEQUENCES[kind]()
                (made.update if kind == "set" else made.extend)(self.read_all(items))
            case ["dict" | "OrderedDict" | "Counter" | "defaultdict" as kind, factory, keys, values]:
                made = self._read[number] = _MAPPINGS[kind]()
                if factory:
                    made.default_factory = _FACTORIES[factory] if isinstance(factory, str) else self.read(factory)
                for key, value in zip(self.read_all(keys), self.read_all(values), strict=True):
                    made[key] = value
            case ["Generator" | "RandomState" | "Random" as kind, written]:
                state = self.read(written)
                if kind == "Random":
                    made = random.Random(0)
                else:
                    made = getattr(np.random, kind)(_BIT_GENERATORS[state["bit_generator"]](0))
                set_state(made, state)
            case ["record", name, keys, values] if is_record(kind := self._class(name), self._packages):
                made = self._read[number] = SimpleNamespace() if kind is SimpleNamespace else object.__new__(kind)
                for key, value in zip(keys, self.read_all(values), strict=True):
                    set_attribute(made, key, value)
            case _:
                raise NotPlainError
        self._read[number] = made
        return made

    def _method(self, owner: object, name: str) -> MethodType:
        """Find a method that the user wrote, such as the reward of a curriculum's stage."""
        own_classes = [kind for kind in type(owner).__mro__ if is_own(kind.__module__, self._packages)]
        found = [vars(kind)[name] for kind in own_classes if name in vars(kind)]
        if id(owner) not in self._names or name.startswith("__") or not (found and isfunction(found[0])):
            raise NotPlainError
        return MethodType(found[0], owner)

    def _class_name(self, kind: type) -> str:
        name = f"{kind.__module__}:{kind.__qualname__}"
        if self._class(name) is not kind:
            raise NotPlainError
        return name

    def _class(self, name: str) -> Any:
        """Find a class that is loaded already. One with `__del__` would act on whatever a checkpoint gave it."""
        module, _, path = name.partition(":")
        found: Any = sys.modules.get(module)
        for part in path.split("."):
            found = getattr(found, "__dict__", {}).get(part)
        found = self._named.get(name, found)
        if not isinstance(found, type) or hasattr(found, "__del__"):
            raise NotPlainError
        return found


def as_text(data: Any) -> str:
    return b64encode(data if isinstance(data, bytes) else data.tobytes()).decode()


def _dtype(descr: Json) -> np.dtype[Any]:
    dtype = descr_to_dtype(descr)
    if dtype.hasobject:  # Its bytes would be taken for pointers.
        raise NotPlainError
    return dtype
