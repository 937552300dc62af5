"""Training state as named host arrays, which is all that a checkpoint stores."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import numpy as np

from longrein_policy.errors import InputError
from longrein_policy.layers import Array

Tree = TypeVar("Tree")


def _branches(tree: Any) -> Mapping[str, Any] | None:
    return tree._asdict() if hasattr(tree, "_asdict") else tree if isinstance(tree, Mapping) else None


def flatten(tree: Any, prefix: str = "") -> dict[str, Array]:
    """Nested named tuples and dicts, as arrays named by their paths."""
    branches = _branches(tree)
    if branches is None:
        return {prefix.rstrip("/"): np.asarray(tree)}
    return {name: array for key, part in branches.items() for name, array in flatten(part, f"{prefix}{key}/").items()}


def unflatten(like: Tree, saved: Mapping[str, Array], prefix: str = "") -> Tree:
    """A tree of the form of `like`, with the saved values."""
    branches = _branches(like)
    if branches is not None:
        parts = {key: unflatten(part, saved, f"{prefix}{key}/") for key, part in branches.items()}
        return type(like)(**parts)
    name = prefix.rstrip("/")
    if name not in saved or saved[name].shape != np.shape(like):  # type: ignore[call-overload]
        raise InputError(f"The checkpoint's {name} does not fit. Has the environment changed since it was saved?")
    return saved[name].item() if type(like) is int else saved[name].copy()  # type: ignore[return-value]


class Branch(Mapping[str, Array]):
    """The arrays below one name. They are read only when asked for."""

    def __init__(self, saved: Mapping[str, Array], name: str) -> None:
        self._saved, self._prefix = saved, f"{name}/"

    def __getitem__(self, key: str) -> Array:
        return self._saved[self._prefix + key]

    def __iter__(self) -> Iterator[str]:
        return (key.removeprefix(self._prefix) for key in self._saved if key.startswith(self._prefix))

    def __len__(self) -> int:
        return sum(1 for _ in self)
