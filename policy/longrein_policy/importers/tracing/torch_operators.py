"""Apply the functions of torch and torch.nn.functional to signals and constants, as TorchScript's code calls them."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from longrein_base.errors import InputError
from longrein_policy.importers.tracing import signals
from longrein_policy.importers.tracing.arithmetic import activation, batch_norm, clipped, elementwise, joined
from longrein_policy.importers.tracing.signals import Signal, Tensor, bounded, constant, opaque, rearranged

FLOAT32 = 6  # TorchScript writes types as numbers.
_TYPES = {FLOAT32: np.float32, 7: np.float64, 3: np.int32, 4: np.int64}


def _arithmetic(name: str, *operands: Any, alpha: float = 1) -> Any:
    if alpha != 1:
        operands = operands[0], elementwise("mul", operands[1], alpha)
    result = elementwise(name, *operands)
    return result.item() if all(isinstance(x, int | float) for x in operands) else result


def _linear(x: Tensor, weight: Any, bias: Any = None) -> Tensor:
    product = signals.matmul(x, constant(weight, "linear layer").T)
    return product if bias is None else elementwise("add", product, bias)


def _layer_norm(x: Tensor, shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any) -> Tensor:
    return signals.layer_norm(x, math.prod(bounded(shape)), weight, bias, eps)


def _softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    if threshold < 20:
        return opaque("a softplus with a low threshold", x.shape)
    return elementwise("div", activation(elementwise("mul", x, beta), "softplus"), beta)


def _flatten(x: Tensor, start: int = 0, end: int = -1) -> Tensor:
    return _reshape(x, [*x.shape[:start], -1, *x.shape[end:][1:]])


def _reshape(x: Tensor, shape: Any) -> Tensor:
    return rearranged(x, lambda array: array.reshape(shape))


def _squeeze(x: Tensor, axis: int | None = None) -> Tensor:
    return x if axis is not None and x.shape[axis] != 1 else rearranged(x, lambda array: array.squeeze(axis))


def _to(x: Tensor, *arguments: Any, dtype: int | None = None, **_: Any) -> Tensor:
    number = next((value for value in (dtype, *arguments) if type(value) is int), None)
    return x if number is None else signals.cast(x, _TYPES.get(number))


def _broadcast(parts: list[Tensor]) -> list[Tensor]:
    shape = np.broadcast_shapes(*(x.shape for x in parts))
    return [signals.expanded(x, shape) for x in parts]


def _compare(function: Callable[[Any, Any], bool], left: Any, right: Any) -> bool:
    if not all(isinstance(x, int | float | str) for x in (left, right)):
        raise InputError("its forward compares tensors, which Longrein cannot express.")
    return function(left, right)


_ACTIVATIONS = ("tanh", "relu", "sigmoid", "selu", "mish", "softsign")
_ARITHMETIC = ("add", "sub", "mul", "div", "neg", "pow", "abs", "exp", "log", "sqrt", "rsqrt", "reciprocal", "erf")

# These give their first operand in another shape, or a fact about it, and use none of its values.
VIEWS: dict[str, Callable[..., Any]] = {
    "size": lambda x, axis=None: list(x.shape) if axis is None else x.shape[axis],
    "dim": lambda x: len(x.shape),
    "detach": lambda x: x,
    "contiguous": lambda x, **_: x,
    "reshape": _reshape,
    "view": _reshape,
    "flatten": _flatten,
    "unflatten": lambda x, axis, sizes: _reshape(x, [*x.shape[:axis], *sizes, *x.shape[axis:][1:]]),
    "squeeze": _squeeze,
    "unsqueeze": lambda x, axis: rearranged(x, lambda array: np.expand_dims(array, axis)),
    "t": lambda x: rearranged(x, np.transpose),
    "transpose": lambda x, first, second: rearranged(x, lambda array: array.swapaxes(first, second)),
    "slice": lambda x, axis=0, start=None, end=None, step=1: signals.sliced(x, axis, slice(start, end, step)),
    "select": lambda x, axis, index: signals.sliced(x, axis, int(index)),
}
OPERATORS: dict[str, Callable[..., Any]] = {
    **VIEWS,
    **{name: partial(_arithmetic, name) for name in _ARITHMETIC},
    **{name: partial(activation, function=name) for name in _ACTIVATIONS},
    **{name: partial(_compare, getattr(operator, name)) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "__not__": operator.not_,
    "__is__": operator.is_,
    "__isnot__": operator.is_not,
    "silu": partial(activation, function="swish"),
    "elu": lambda x, alpha=1.0: activation(x, "elu", alpha),
    "celu": lambda x, alpha=1.0: elementwise("mul", activation(elementwise("div", x, alpha), "elu"), alpha),
    "leaky_relu": lambda x, slope=0.01: activation(x, "leaky_relu", slope),
    "gelu": lambda x, approximate="none": activation(x, "gelu_tanh" if approximate == "tanh" else "gelu"),
    "softplus": _softplus,
    "hardtanh": lambda x, low=-1.0, high=1.0: clipped(x, low, high),
    "clamp": clipped,
    "clip": clipped,
    "maximum": partial(elementwise, "max"),
    "minimum": partial(elementwise, "min"),
    "softmax": lambda x, axis, *_: signals.softmax(x, axis),
    "log_softmax": lambda x, axis, *_: signals.softmax(x, axis),
    "argmax": lambda x, axis=None, keepdim=False: signals.reduced("argmax", x, axis, keepdim),
    "logsumexp": lambda x, axes, keepdim=False: signals.reduced("logsumexp", x, axes, keepdim),
    "linear": _linear,
    "matmul": signals.matmul,
    "mm": signals.matmul,
    "addmm": lambda bias, x, weight, beta=1, alpha=1: _linear(x, alpha * weight.T, beta * bias),
    "layer_norm": _layer_norm,
    "batch_norm": lambda x, scale, bias, mean, var, _, __, eps, ___: batch_norm(x, scale, bias, mean, var, eps),
    "dropout": lambda x, *_: x,
    "clone": lambda x, **_: x.then() if isinstance(x, Signal) else constant(x, "clone").copy(),
    "to": _to,
    "ones_like": lambda x, **_: np.ones(x.shape, np.float32),
    "zeros_like": lambda x, **_: np.zeros(x.shape, np.float32),
    "broadcast_tensors": _broadcast,
    "cat": lambda parts, axis=0: joined(parts, axis),
    "chunk": lambda x, count, axis=0: signals.split(x, axis, -(-x.shape[axis] // count)),
    "split": lambda x, sizes, axis=0: signals.split(x, axis, sizes),
    "split_with_sizes": lambda x, sizes, axis=0: signals.split(x, axis, sizes),
    "index_select": lambda x, axis, indices: signals.gathered(x, indices, axis),
    "expand": lambda x, shape, **_: signals.expanded(x, [1 if size == -1 else size for size in shape]),
}
