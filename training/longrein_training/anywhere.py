"""Lets one function run in NumPy on the host's arrays, and as compiled code on a device's.

Such a function is pure, takes its library from `namespace`, and keeps its arrays' shapes fixed. It branches and loops
by `when` and `scan`. Nothing here imports JAX for the host's arrays.
"""

import sys
from collections.abc import Callable, Sequence
from functools import cache, wraps
from typing import Any, ParamSpec, TypeVar

import numpy as np

from longrein_base.arrays import Array

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def is_on_device(*arrays: object) -> bool:
    """Tell whether any of the arrays is JAX's. A tuple of arrays counts as its first."""
    jax = sys.modules.get("jax")
    for array in arrays:
        if isinstance(array, tuple) and array:
            array = array[0]
        if jax and not isinstance(array, np.ndarray | np.generic) and isinstance(array, jax.Array):
            return True
    return False


def namespace(*arrays: object) -> Any:
    """Give `jax.numpy` if any of the arrays is JAX's, and otherwise `numpy`."""
    return sys.modules["jax.numpy"] if is_on_device(*arrays) else np


def anywhere(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Compile a function for the calls that give it a device's arrays. Its keyword arguments are constants there.

    It then has float64, as NumPy does. Outside such functions, a device's float64 arrays may only be stored or fetched.
    """

    @cache
    def compiled(constants: tuple[str, ...]) -> Callable[..., Result]:
        return sys.modules["jax"].jit(function, static_argnames=constants)

    @wraps(function)
    def call(*arrays: Parameters.args, **constants: Parameters.kwargs) -> Result:
        if not is_on_device(*arrays):
            return function(*arrays, **constants)
        with sys.modules["jax"].enable_x64():
            return compiled(tuple(constants))(*arrays, **constants)

    return call


def when(condition: Any, compute: Callable[[], Result], otherwise: Result) -> Result:
    """Give what `compute` does if the condition holds, and spare that work if not. Both have the same form."""
    if is_on_device(condition):
        return sys.modules["jax"].lax.cond(condition, compute, lambda: otherwise)
    return compute() if condition else otherwise


def scan(step: Callable[..., tuple[Array, Array]], carry: Array, inputs: Sequence[Array]) -> tuple[Array, Array]:
    """Call `carry, output = step(carry, *inputs)` along the inputs' first axis. Give the last carry and all outputs."""
    if is_on_device(*inputs):
        return sys.modules["jax"].lax.scan(lambda carry, now: step(carry, *now), carry, inputs)
    outputs = []
    for now in zip(*inputs, strict=True):
        carry, output = step(carry, *now)
        outputs.append(output)
    return carry, np.array(outputs)
