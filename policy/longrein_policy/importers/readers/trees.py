"""Define the tree that every reader gives, and the limits that make it safe to walk."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from longrein_base.arrays import Array

MAX_BYTES = 2**30
MAX_VALUES = 1_000_000  # An array is one value.
MAX_DEPTH = 200
_SEARCH_DEPTH = 40


class Unreadable(ValueError):
    """The content is damaged or past a limit. The message continues a sentence that starts with the file's name."""


@dataclass(eq=False, slots=True)
class Instance:
    """Stands for a class, function or object that a file names. It is never imported or called."""

    name: str  # With its module: gymnasium.spaces.box.Box
    args: list[Any] = field(default_factory=list, repr=False)
    state: Any = field(default=None, repr=False)
    items: dict[Any, Any] = field(default_factory=dict, repr=False)


def kind_of(node: Any) -> str:
    """Return an Instance's name without its module. It is empty for any other value."""
    return node.name.rpartition(".")[2] if isinstance(node, Instance) else ""


def fields_of(node: Any) -> dict[Any, Any]:
    """Return a dict's items or an object's attributes. They are empty for any other value."""
    content = node.state if isinstance(node, Instance) else node
    return content if isinstance(content, dict) else {}


def walk(node: Any) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield every container and array in the tree's top levels, with its path, parents first."""
    stack: list[tuple[tuple[str, ...], Any]] = [((), node)]
    while stack:
        path, node = stack.pop()
        yield path, node
        parts = node.args if isinstance(node, Instance) else node
        positional = enumerate(parts) if isinstance(parts, list | tuple) else ()
        for key, child in reversed([*positional, *fields_of(node).items()]):
            if len(path) < _SEARCH_DEPTH and isinstance(child, dict | list | tuple | Instance | np.ndarray):
                keys = key if isinstance(key, tuple) else (key,)
                stack.append(((*path, *map(str, keys)), child))


def expansion_limit(file_size: int) -> int:
    """Compute how many bytes a file may unpack to. Weights hardly compress, and real files share few parts."""
    return min(2**26 + 32 * file_size, 4 * MAX_BYTES)


def settle(root: Any, file_size: int, simplify: Callable[[Instance], Any] = lambda node: node) -> Any:
    """Copy a tree without its cycles, passing each Instance through `simplify`. Refuse one that is too deep or large.

    A shared part counts each time that it occurs, so a small file cannot make a later walk take for ever.
    """
    done: dict[int, tuple[Any, int, int]] = {}  # By id, each node's copy, its number of values and its size.
    values = size = 0

    def spend(more_values: int, more_size: int) -> None:
        nonlocal values, size
        values, size = values + more_values, size + more_size
        if values > MAX_VALUES or size > expansion_limit(file_size):
            raise Unreadable(f"expands past the limit of {MAX_VALUES:,} values or {expansion_limit(file_size):,} bytes")

    def visit(node: Any, depth: int) -> Any:
        if not isinstance(node, dict | list | tuple | Instance):
            spend(1, len(node) if isinstance(node, str | bytes | bytearray) else getattr(node, "nbytes", 0))
            return node
        if id(node) in done:
            spend(*done[id(node)][1:])
            return done[id(node)][0]
        if depth > MAX_DEPTH:
            raise Unreadable(f"is nested deeper than the limit of {MAX_DEPTH} levels")
        done[id(node)] = None, 1, 0  # A reference back to a parent becomes None.
        before = values, size
        copy: Any
        if isinstance(node, Instance):
            parts = (visit(part, depth + 1) for part in (node.args, node.state, node.items))
            copy = simplify(Instance(node.name, *parts))
        elif isinstance(node, dict):
            copy = {visit(key, depth + 1): visit(value, depth + 1) for key, value in node.items()}
        else:
            copy = type(node)([visit(value, depth + 1) for value in node])
        spend(1, getattr(copy, "nbytes", 0))
        done[id(node)] = copy, values - before[0], size - before[1]
        return copy

    return visit(root, 0)


def array_from(data: Any, dtype: str, shape: Any = None, order: Any = "C") -> Array:
    """Read an array from raw bytes. bfloat16, which NumPy lacks, becomes float32."""
    if dtype == "bfloat16":
        flat: Array = (np.frombuffer(data, "<u2").astype("<u4") << 16).view("<f4")
    elif np.dtype(dtype).kind in "fiub":
        flat = np.frombuffer(data, dtype)
    else:
        raise Unreadable(f"holds an array of the type {dtype[:40]}")
    if shape is None:
        return flat
    is_plausible = len(shape) <= 32 and all(isinstance(n, int) and 0 <= n < 2**40 for n in shape)
    if not is_plausible or math.prod(shape) != flat.size:
        raise Unreadable("is damaged: an array does not have the size that it states")
    return flat.reshape(shape, order=order)
