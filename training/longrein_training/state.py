"""Training state as named host arrays, which is all that a checkpoint stores."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Protocol, TypeVar, runtime_checkable

import numpy as np

from longrein_base.arrays import Array
from longrein_base.errors import InputError

Tree = TypeVar("Tree")


@runtime_checkable
class SavesItself(Protocol):
    """A part of the state that changes in place, such as a replay buffer."""

    def save(self) -> dict[str, Array]: ...

    def restore(self, saved: Mapping[str, Array]) -> None: ...


def _children(tree: Any) -> Mapping[str, Any] | None:
    if hasattr(tree, "_asdict"):
        return tree._asdict()
    return tree if isinstance(tree, Mapping) else None


def flatten(tree: Any, path: str = "") -> dict[str, Array]:
    """Turn nested named tuples and dicts into arrays named by their paths. A part that is None has no arrays."""
    if tree is None:
        return {}
    if isinstance(tree, np.ndarray):  # The usual case, for which asking the protocol would cost the most.
        return {path: tree}
    children = tree.save() if isinstance(tree, SavesItself) else _children(tree)
    if children is None:
        return {path: np.asarray(tree)}
    arrays: dict[str, Array] = {}
    for key, child in children.items():
        arrays |= flatten(child, f"{path}/{key}" if path else key)
    return arrays


def unflatten(like: Tree, saved: Mapping[str, Array], path: str) -> Tree:
    """Give a tree of the form of `like`, with the values that are saved below `path`."""
    if like is None:
        return like
    if isinstance(like, SavesItself):
        like.restore(Subtree(saved, path))
        return like
    if (children := _children(like)) is not None:
        return type(like)(**{key: unflatten(child, saved, f"{path}/{key}") for key, child in children.items()})
    array: Any = saved.get(path)
    if array is None or array.shape != getattr(like, "shape", ()):
        raise InputError(f"The checkpoint's {path} does not fit. Has the environment changed since it was saved?")
    return array.item() if type(like) in (int, float) else array.copy()


def save_attributes(owner: object, names: Iterable[str]) -> dict[str, Array]:
    return flatten({name: getattr(owner, name) for name in names})


def restore_attributes(owner: object, names: Iterable[str], saved: Mapping[str, Array]) -> None:
    for name in names:
        setattr(owner, name, unflatten(getattr(owner, name), saved, name))


class Subtree(Mapping[str, Array]):
    """The arrays below one name. They are read only when asked for."""

    def __init__(self, saved: Mapping[str, Array], name: str) -> None:
        self._saved, self._prefix = saved, f"{name}/"

    def __getitem__(self, key: str) -> Array:
        return self._saved[self._prefix + key]

    def __iter__(self) -> Iterator[str]:
        return (key.removeprefix(self._prefix) for key in self._saved if key.startswith(self._prefix))

    def __len__(self) -> int:
        return sum(1 for _ in self)
