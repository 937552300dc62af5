"""The registry of algorithms. Each is a folder, whose `SPEC` declares it without importing JAX."""

from collections.abc import Callable
from importlib import import_module

from longrein_training.algorithms.protocol import AlgorithmSpec

_FOLDERS = ("ppo", "sac", "distill")
ALGORITHMS: dict[str, AlgorithmSpec] = {name: import_module(f"{__name__}.{name}").SPEC for name in _FOLDERS}


def algorithms_that(can: Callable[[AlgorithmSpec], bool]) -> str:
    """Name the algorithms that can do something, for an error's advice."""
    return " or ".join(f"algo={name}" for name, algorithm in ALGORITHMS.items() if can(algorithm))
