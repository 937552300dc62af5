"""Apply the functions of torch and torch.nn.functional to signals and constants, as TorchScript's code calls them."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from longrein_base.errors import InputError
from longrein_policy.importers.state_dicts import recurrent_layer
from longrein_policy.importers.tracing import arithmetic, signals
from longrein_policy.importers.tracing.arithmetic import activation, clipped, elementwise, linear, reduced
from longrein_policy.importers.tracing.graph import Signal, Tensor, Unknown, bounded, flattened
from longrein_policy.importers.tracing.memory import run_cell
from longrein_policy.importers.tracing.signals import constant, rearranged, reshaped, sliced

FLOAT32 = 6  # TorchScript writes types as numbers.
TYPES = {FLOAT32: np.float32, 7: np.float64, 3: np.int32, 4: np.int64, 11: np.bool_}


def _arithmetic(name: str, *operands: Any, alpha: float = 1) -> Any:
    return elementwise(name, *(operands if alpha == 1 else (operands[0], elementwise("mul", operands[1], alpha))))


def _transposed(x: Tensor, first: int = 0, second: int = -1) -> Tensor:
    return rearranged(x, lambda array: array.swapaxes(first, second))


def _layer_norm(x: Tensor, shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any) -> Tensor:
    return signals.layer_norm(x, math.prod(bounded(shape)), weight, bias, eps)


def _softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    if threshold < 20:
        return signals.opaque("a softplus with a low threshold", x)
    return elementwise("div", activation(elementwise("mul", x, beta), "softplus"), beta)


def _flatten(x: Tensor, start: int = 0, end: int = -1) -> Tensor:
    return reshaped(x, [*x.shape[:start], -1, *x.shape[end:][1:]])


def _squeeze(x: Tensor, axis: int | None = None) -> Tensor:
    return rearranged(x, lambda array: array if axis is not None and x.shape[axis] != 1 else array.squeeze(axis))


def _narrow(x: Tensor, axis: int, start: Any, length: int) -> Tensor:
    start = int(start) + (x.shape[axis] if start < 0 else 0)
    if not 0 <= start <= x.shape[axis] - length:
        raise signals.MisfitError(abs(start) + length, x.shape[axis])
    return sliced(x, axis, slice(start, start + length))


def _to(x: Tensor, *arguments: Any, dtype: int | None = None, **_: Any) -> Tensor:
    """Cast a tensor to a type, or to another tensor's. As in torch, the result is a copy if the type is another."""
    like = next((value for value in arguments if isinstance(value, Signal | np.ndarray)), None)
    number = next((value for value in (dtype, *arguments) if type(value) is int), None)
    if like is None and number is None:
        return x
    new_type = TYPES.get(number or 0) if like is None else getattr(like, "dtype", np.dtype("float32")).type
    result = signals.cast(x, new_type if new_type in TYPES.values() else None)
    copies = new_type is np.float64 or [value for value in arguments if type(value) is bool][1:] == [True]
    return result.copy() if copies else result


def _contiguous(x: Tensor, **_: Any) -> Tensor:
    return x if (x.elements if isinstance(x, Signal) else x).flags.c_contiguous else x.copy()


def _filled(shape: Any, value: Any, dtype: int | None = None, **_: Any) -> Any:
    if dtype is not None and dtype not in TYPES:
        raise TypeError(dtype)
    return np.full(bounded(shape), value, TYPES[dtype] if dtype else np.int64 if type(value) is int else np.float32)


def _like(x: Tensor, value: Any, shape: Any = None, dtype: int | None = None, **_: Any) -> Tensor:
    filled = _filled(x.shape if shape is None else shape, value, dtype)
    return filled if dtype else filled.astype(getattr(x, "dtype", np.float32))


def _tensor(values: Any, dtype: int | None = None, **_: Any) -> Tensor:
    if not all(isinstance(value, int | float) for value in flattened(values)) or dtype not in (None, *TYPES):
        raise TypeError(values)
    array = np.array(values)
    return array.astype(TYPES[dtype or FLOAT32] if dtype or array.dtype.kind == "f" else array.dtype)


def _arange(*limits: int, dtype: int | None = None, **_: Any) -> Tensor:
    bounded([len(range(*limits))])
    return np.arange(*limits).astype(TYPES.get(dtype or 4))


def _index_of(indices: list[Any]) -> tuple[Any, ...]:
    """Turn the index of torch.index, where None stands for a whole axis, into NumPy's."""
    return tuple(slice(None) if index is None else constant(index, "indices") for index in indices)


def _index(x: Tensor, indices: list[Any]) -> Tensor:
    index = _index_of(indices)
    shape = np.broadcast_shapes(*(part.shape for part in index if isinstance(part, np.ndarray) and part.dtype != bool))
    bounded([*shape, *(n for axis, n in enumerate(x.shape) if axis >= len(index) or indices[axis] is None)])
    return rearranged(x, lambda array: array[index])


def _index_put(x: Tensor, indices: list[Any], values: Any, accumulates: bool = False) -> Tensor:
    if accumulates:
        raise TypeError(accumulates)
    return signals.scattered(x, _index_of(indices), signals.expanded(values, _index(x, indices).shape))


def _extreme(name: str, x: Tensor, other: Any = None, keepdim: bool = False) -> Any:
    """Follow torch.min or torch.max: of two tensors, of all of one, or along an axis, which gives the places too."""
    if isinstance(other, Signal | np.ndarray):
        return elementwise(name, x, other)
    result = reduced(name, x, other, keepdim)
    return result if other is None else [result, Unknown(f"the indices of {name}")]


def _norm(x: Tensor, order: Any = 2, axes: Any = None, keepdim: bool = False, dtype: None = None) -> Tensor:
    if order not in (None, 1, 2) or dtype is not None:
        raise TypeError(order)
    return reduced("sum", elementwise("abs", x), axes, keepdim) if order == 1 else reduced("norm", x, axes, keepdim)


def _pad(x: Tensor, counts: list[int], mode: str = "constant", value: float | None = None) -> Tensor:
    if mode != "constant":
        raise TypeError(mode)
    for axis, (before, after) in enumerate(zip(counts[::2], counts[1::2], strict=True)):
        x = signals.padded(x, -1 - axis, before, after, value or 0.0)
    return x


def _conv(
    x: Tensor,
    weight: Any,
    bias: Any = None,
    stride: Any = (1,),
    padding: Any = (0,),
    dilation: Any = (1,),
    groups: int = 1,
) -> Tensor:
    if len(weight.shape) != 3 or isinstance(padding, str):
        raise TypeError(padding)
    batch = reshaped(x, [-1, *x.shape[-2:]])
    y = signals.conv1d(batch, weight, bias, stride[0], [padding[0]] * 2, dilation[0], groups)
    return reshaped(y, [*x.shape[:-2], *y.shape[1:]])


def _convolution(x: Tensor, *arguments: Any) -> Tensor:
    *first, is_transposed, _, groups = arguments[:8]
    if is_transposed:
        raise TypeError(is_transposed)
    return _conv(x, *first, groups=groups)  # type: ignore[misc]


def _cell(x: Tensor, state: Any, *weights: Any) -> Any:
    layer = recurrent_layer(*(constant(array, "recurrent weights") for array in weights if array is not None))
    _, *states = run_cell(layer, reshaped(x, [1, *x.shape]), list(flattened(state)))
    return states if len(states) > 1 else states[0]


def _recurrent(x: Tensor, state: Any, weights: list[Any], has_biases: bool, *details: Any) -> list[Tensor]:
    """Follow torch.gru or torch.lstm to its output, its next hidden state, and for an LSTM its next cell state."""
    depth, _, _, is_bidirectional, is_batch_first = details
    count = 4 if has_biases else 2
    if is_bidirectional or len(weights) != count * depth:
        raise InputError("its recurrent layer is bidirectional or has projections, which Longrein cannot express.")
    x, following = _transposed(x, 0, 1) if is_batch_first else x, []
    for level in range(depth):
        layer = recurrent_layer(*(constant(array, "recurrent weights") for array in weights[level * count :][:count]))
        x, *states = run_cell(layer, x, [sliced(first, 0, level) for first in flattened(state)])
        following.append(states)
    return [_transposed(x, 0, 1) if is_batch_first else x, *map(signals.stacked, zip(*following, strict=True))]


def _broadcast(parts: list[Tensor]) -> list[Tensor]:
    shape = np.broadcast_shapes(*(x.shape for x in parts))
    return [signals.expanded(x, shape) for x in parts]


_ACTIVATIONS = ("tanh", "relu", "sigmoid", "selu", "mish", "softsign")
_ARITHMETIC = ("add", "sub", "mul", "div", "neg", "pow", "abs", "where")
_FUNCTIONS = ("exp", "log", "sin", "cos", "sqrt", "rsqrt", "reciprocal", "erf")

# These take no tensors, but numbers, text and lists.
PLAIN: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge", "add", "sub", "neg", "floordiv")},
    "mul": lambda a, b: +a * +b,  # The signs refuse a list or a text, which could grow without bound.
    "div": operator.truediv,
    "remainder": lambda a, b: +a % b,
    "sqrt": math.sqrt,
    "__not__": operator.not_,
    "__contains__": operator.contains,
    "__range_length": lambda *limits: len(range(*limits)),
    "__derive_index": lambda index, start, step: +start + index * +step,
    "slice": lambda values, start=None, end=None, step=1: values[start:end:step],
    "list": list,
    "format": lambda text, *_: text,
    "device": lambda *_: None,
}
# These give their first operand in another shape, or a fact about it. Writing into the result may change that operand.
VIEWS: dict[str, Callable[..., Any]] = {
    "size": lambda x, axis=None: list(x.shape) if axis is None else x.shape[axis],
    "dim": lambda x: len(x.shape),
    "numel": lambda x: x.size,
    "len": lambda x: x.shape[0] if isinstance(x, Signal) else len(x),
    "detach": lambda x: rearranged(x, np.asarray),
    "contiguous": _contiguous,
    "dropout": lambda x, *_: x,
    "cpu": lambda x: x,
    "to": _to,
    "type_as": _to,
    "reshape": reshaped,
    "view": reshaped,
    "flatten": _flatten,
    "unflatten": lambda x, axis, sizes: reshaped(x, [*x.shape[:axis], *sizes, *x.shape[axis:][1:]]),
    "squeeze": _squeeze,
    "unsqueeze": lambda x, axis: rearranged(x, lambda array: np.expand_dims(array, axis)),
    "t": _transposed,
    "numpy_T": lambda x: rearranged(x, np.transpose),
    "transpose": _transposed,
    "permute": lambda x, axes: rearranged(x, lambda array: array.transpose(axes)),
    "slice": lambda x, axis=0, start=None, end=None, step=1: sliced(x, axis, slice(start, end, step)),
    "select": lambda x, axis, index: sliced(x, axis, int(index)),
    "narrow": _narrow,
    "chunk": lambda x, count, axis=0: signals.split(x, axis, -(-x.shape[axis] // count)),
    "split": lambda x, sizes, axis=0: signals.split(x, axis, sizes),
    "split_with_sizes": lambda x, sizes, axis=0: signals.split(x, axis, sizes),
    "unbind": lambda x, axis=0: [sliced(part, axis, 0) for part in signals.split(x, axis, 1)],
    "expand": lambda x, shape, **_: signals.expanded(x, [1 if size == -1 else size for size in shape]),
    "expand_as": lambda x, other: signals.expanded(x, other.shape),
    "broadcast_tensors": _broadcast,
}
OPERATORS: dict[str, Callable[..., Any]] = {
    **VIEWS,
    **{name: partial(_arithmetic, name) for name in (*_ARITHMETIC, *_FUNCTIONS)},
    **{name: partial(activation, function=name) for name in _ACTIVATIONS},
    "rsub": lambda x, y, alpha=1: _arithmetic("sub", y, x, alpha=alpha),
    "square": lambda x: elementwise("mul", x, x),
    "floor_divide": lambda x, y: np.asarray(constant(np.asarray(x), "shapes") // y),
    "silu": partial(activation, function="swish"),
    "elu": lambda x, alpha=1.0: activation(x, "elu", alpha),
    "celu": lambda x, alpha=1.0: elementwise("mul", activation(elementwise("div", x, alpha), "elu"), alpha),
    "leaky_relu": lambda x, slope=0.01: activation(x, "leaky_relu", slope),
    "prelu": lambda x, slope: arithmetic.prelu(x, reshaped(slope, [-1, *[1] * (len(x.shape) - 2)])),
    "gelu": lambda x, approximate="none": activation(x, "gelu_tanh" if approximate == "tanh" else "gelu"),
    "softplus": _softplus,
    "hardtanh": lambda x, low=-1.0, high=1.0: clipped(x, low, high),
    "relu6": lambda x: clipped(x, 0.0, 6.0),
    "hardsigmoid": arithmetic.hard_sigmoid,
    "hardswish": lambda x: elementwise("mul", x, arithmetic.hard_sigmoid(x)),
    "clamp": clipped,
    "clip": clipped,
    **{name: partial(elementwise, "max") for name in ("maximum", "clamp_min")},
    **{name: partial(elementwise, "min") for name in ("minimum", "clamp_max")},
    **{name: partial(_extreme, name) for name in ("min", "max")},
    "softmax": lambda x, axis, *_, **__: arithmetic.softmax(x, axis),
    "log_softmax": lambda x, axis, *_, **__: signals.log_softmax(x, axis),
    **{
        name: partial(lambda name, x, axes=None, keepdim=False: reduced(name, x, axes, keepdim), name)
        for name in ("sum", "mean", "argmax", "logsumexp")
    },
    **dict.fromkeys(("norm", "linalg_vector_norm"), _norm),
    "frobenius_norm": lambda x, axes, keepdim=False: reduced("norm", x, axes, keepdim),
    "linear": lambda x, weight, bias=None: linear(x, _transposed(weight), bias),
    **dict.fromkeys(("matmul", "mm", "bmm"), linear),
    "addmm": lambda bias, x, y, beta=1, alpha=1: linear(
        x, elementwise("mul", y, alpha), elementwise("mul", bias, beta)
    ),
    "conv1d": _conv,
    "_convolution": _convolution,
    **dict.fromkeys(("gru", "lstm"), _recurrent),
    **dict.fromkeys(("gru_cell", "lstm_cell"), _cell),
    "layer_norm": _layer_norm,
    "batch_norm": lambda x, scale, bias, mean, var, _, __, eps, ___: arithmetic.batch_norm(
        x, scale, bias, mean, var, eps
    ),
    "clone": lambda x, **_: x,
    "copy": lambda x, source, *_: signals.expanded(_to(source, x), x.shape),
    "fill": lambda x, value: signals.expanded(value if isinstance(value, Signal) else np.asarray(value), x.shape),
    "zero": lambda x: _like(x, 0.0),
    "full": _filled,
    **dict.fromkeys(("zeros", "empty"), partial(_filled, value=0.0)),
    "ones": partial(_filled, value=1.0),
    "full_like": _like,
    **dict.fromkeys(("zeros_like", "empty_like"), partial(_like, value=0.0)),
    "ones_like": partial(_like, value=1.0),
    "new_zeros": lambda x, shape, **more: _like(x, 0.0, shape, **more),
    "new_ones": lambda x, shape, **more: _like(x, 1.0, shape, **more),
    "tensor": _tensor,
    "arange": _arange,
    **dict.fromkeys(("cat", "concat", "concatenate"), lambda parts, axis=0: signals.joined(parts, axis)),
    "hstack": lambda parts: signals.joined(parts, min(1, len(parts[0].shape) - 1)),
    "stack": signals.stacked,
    "repeat": signals.tiled,
    "flip": lambda x, axes: rearranged(x, lambda array: np.flip(array, axes)),
    "roll": lambda x, shifts, axes=(): rearranged(x, lambda array: np.roll(array, shifts, axes or None)),
    "pad": _pad,
    "constant_pad_nd": lambda x, counts, value=0.0: _pad(x, counts, value=value),
    "index": _index,
    "index_put": _index_put,
    "index_select": lambda x, axis, indices: signals.gathered(x, indices, axis),
    "gather": lambda x, axis, indices: signals.gathered_along(x, indices, axis),
}
