"""Apply ONNX's operators to signals and constants.

Parameters have ONNX's names, so one function serves an opset where `axes` is an attribute and one where it is an input.
"""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from longrein_base.arrays import Array
from longrein_base.errors import InputError
from longrein_policy.importers.tracing import arithmetic, signals
from longrein_policy.importers.tracing.arithmetic import FUNCTIONS, activation, clipped, elementwise
from longrein_policy.importers.tracing.graph import MAX_STEPS, Signal, Tensor, Unknown, bounded
from longrein_policy.importers.tracing.memory import run_cell
from longrein_policy.importers.tracing.signals import constant, rearranged, reshaped
from longrein_policy.layers import GRU, LSTM

_TYPES = {1: np.float32, 11: np.float64, 6: np.int32, 7: np.int64, 9: np.bool_}


def _ints(values: Any) -> tuple[int, ...]:
    array = constant(values, "shapes") if isinstance(values, Signal) else values
    bounded([np.size(array)], MAX_STEPS)
    return tuple(int(n) for n in np.ravel(array))


def _reshape(x: Tensor, shape: Any, allowzero: int = 0) -> Tensor:
    return reshaped(x, [x.shape[axis] if n == 0 and not allowzero else n for axis, n in enumerate(_ints(shape))])


def _slice(x: Tensor, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Tensor:
    for index, (start, end) in enumerate(zip(_ints(starts), _ints(ends), strict=True)):
        step = 1 if steps is None else _ints(steps)[index]
        x = signals.sliced(x, index if axes is None else _ints(axes)[index], slice(start, end, step))
    return x


def _split(x: Tensor, split: Any = None, axis: int = 0, num_outputs: int = 1) -> list[Tensor]:
    return signals.split(x, axis, -(-x.shape[axis] // num_outputs) if split is None else _ints(split))


def _pad(x: Tensor, pads: Any, value: Any = 0.0, axes: Any = None, *, mode: str = "constant") -> Tensor:
    if mode != "constant":
        raise TypeError(mode)
    counts, fill = _ints(pads), 0.0 if value is None else constant(np.asarray(value), "pads").item()
    for index, axis in enumerate(range(len(x.shape)) if axes is None else _ints(axes)):
        x = signals.padded(x, axis, counts[index], counts[index + len(counts) // 2], fill)
    return x


def _range(*limits: Any) -> Array:
    start, end, step = (constant(limit, "shapes").item() for limit in limits)
    bounded([int(abs((end - start) / step)) if step else 2**62])
    return np.arange(start, end, step, dtype=limits[0].dtype)


def _rows(indices: Any) -> tuple[Array, ...]:
    """Turn the indices of GatherND and ScatterND, whose last axis names a place, into a NumPy index."""
    return tuple(np.moveaxis(constant(indices, "indices"), -1, 0))


def _gather_nd(x: Tensor, indices: Any, batch_dims: int = 0) -> Tensor:
    if batch_dims:
        raise TypeError(batch_dims)
    bounded([*indices.shape[:-1], *x.shape[indices.shape[-1] :]])
    return rearranged(x, lambda array: array[_rows(indices)])


def _scatter(x: Tensor, indices: Any, updates: Tensor, axis: int | None = None, reduction: str = "none") -> Tensor:
    if reduction != "none":
        raise TypeError(reduction)
    return signals.scattered(x, _rows(indices) if axis is None else signals.index_along(indices, axis), updates)


def _sequence(x: Tensor, sizes: Any = None, axis: int = 0, keepdims: int = 1) -> tuple[Tensor, ...]:
    parts = signals.split(x, axis, 1 if sizes is None else constant(sizes, "shapes"))
    return tuple(parts if keepdims or sizes is not None else (signals.sliced(part, axis, 0) for part in parts))


def _cast_like(x: Tensor, like: Tensor, **_: Any) -> Tensor:
    dtype = like.dtype.type if isinstance(like, np.ndarray) else np.float32
    return signals.cast(x, dtype if dtype in _TYPES.values() else None)


def _constant(**attributes: Any) -> Array:
    ((name, value),) = attributes.items()
    return np.asarray(value, np.float32 if "float" in name else np.int64 if "int" in name else value.dtype)


def _div(x: Tensor, y: Tensor) -> Tensor:
    result = elementwise("div", x, y)
    return result.astype(x.dtype) if isinstance(x, np.ndarray) and isinstance(result, np.ndarray) else result


def _gemm(a: Any, b: Any, c: Any = None, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0) -> Tensor:
    a, b = (rearranged(x, np.transpose) if is_transposed else x for x, is_transposed in ((a, transA), (b, transB)))
    weight = b if alpha == 1 else elementwise("mul", b, alpha)
    return arithmetic.linear(a, weight, c if c is None or beta == 1 else elementwise("mul", c, beta))


def _selu(x: Tensor, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Tensor:
    if np.allclose([alpha, gamma], [1.6732632423543772, 1.0507009873554805], rtol=1e-7):
        return activation(x, "selu")
    return elementwise("mul", activation(x, "elu", alpha), gamma)


def _layer_norm(x: Tensor, scale: Any, bias: Any = None, axis: int = -1, epsilon: float = 1e-5, **_: Any) -> list[Any]:
    statistic = Unknown("a layer norm's mean or deviation")
    return [signals.layer_norm(x, math.prod(x.shape[axis:]), scale, bias, epsilon), statistic, statistic]


def _recurrent(
    kind: str, x: Any, w: Any, r: Any, b: Any = None, lengths: Any = None, *states: Any, hidden_size: int, **more: Any
) -> list[Signal]:
    """Follow an LSTM or GRU to its output, hidden state and cell state. ONNX's gates are i, o, f, c and z, r, n."""
    standard = {"direction": "forward", "activations": ["Sigmoid", "Tanh", "Tanh"][: 3 if kind == "LSTM" else 2]}
    resets_first = kind == "GRU" and not more.pop("linear_before_reset", 0)
    swap = partial(rearranged, function=lambda array: array.swapaxes(0, 1)) if more.pop("layout", 0) else None
    x = swap(x) if swap else x
    more |= {"peepholes": True} if len(states) > 2 else {}
    more |= {"sequence_lens": True} if lengths is not None and set(_ints(lengths)) != {x.shape[0]} else {}
    for name, value in more.items():
        if value != standard.get(name, 0):
            raise InputError(f"its {kind} has {name[:40]}={str(value)[:40]}, which Longrein cannot express.")
    order = [0, 2, 3, 1] if kind == "LSTM" else [1, 0, 2]

    def gates(array: Array) -> Array:
        parts = np.split(array, len(order))
        return np.concatenate([parts[gate] for gate in order]).T

    weights = [gates(constant(array, f"{kind}'s weights")[0]) for array in (w, r)]
    biases = np.zeros(2 * weights[1].shape[1]) if b is None else constant(b, f"{kind}'s weights")[0]
    input_bias, hidden_bias = map(gates, np.split(biases, 2))
    layer = LSTM(*weights, input_bias + hidden_bias) if kind == "LSTM" else GRU(*weights, input_bias, hidden_bias)  # type: ignore[call-arg]
    shape = bounded([x.shape[1], layer.width])
    given = [*states, None, None][: layer.state_size // layer.width]
    firsts = [np.zeros(shape, np.float32) if state is None else reshaped(state, shape) for state in given]
    output, *following = run_cell(layer, x, firsts, resets_first)
    output = rearranged(swap(output) if swap else output, lambda array: np.expand_dims(array, 2 if swap else 1))
    return [output, *(rearranged(state, lambda array: np.expand_dims(array, 1 if swap else 0)) for state in following)]


def _conv(x: Any, weight: Any, bias: Any = None, *, strides: Any = (1, 1), **others: Any) -> Tensor:
    """Follow a convolution over one axis. Of one over an image, as in Longrein's own exports, follow only the shape."""
    if len(x.shape) == 3 and others.get("auto_pad", "NOTSET") in ("NOTSET", "VALID"):
        details = others.get("pads", (0, 0)), others.get("dilations", (1,))[0], others.get("group", 1)
        return signals.conv1d(x, weight, bias, strides[0], *details)
    if others or len(x.shape) != 4:
        raise InputError("it convolves an image, which Longrein reads only in its own exports.")
    outputs, _, *kernel = constant(weight, "convolution's weights").shape
    sides = [(side - size) // max(step, 1) + 1 for side, size, step in zip(x.shape[2:], kernel, strides, strict=True)]
    bounded([*sides, weight.size], 2**32)
    return signals.opaque("a convolution of an image", x, [x.shape[0], outputs, *sides])


def _reduce(name: str, x: Tensor, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
    axes = () if axes is None else _ints(axes)
    if noop_with_empty_axes and not axes:
        return elementwise("abs", x) if name == "norm" else x
    return arithmetic.reduced(name, x, axes, keepdims)


def _unit_length(x: Tensor, axis: int = -1, p: int = 2) -> Tensor:
    if p != 2:
        raise TypeError(p)
    return elementwise("div", x, clipped(arithmetic.reduced("norm", x, axis, True), low=1e-30))


def _folded(name: str, *operands: Tensor) -> Tensor:
    return reduce(partial(elementwise, name), operands)


OPERATORS: dict[str, Callable[..., Any]] = {
    **{name.capitalize(): partial(elementwise, name) for name in FUNCTIONS},
    **{
        name: partial(activation, function=name.lower()) for name in ("Tanh", "Relu", "Sigmoid", "Softplus", "Softsign")
    },
    "Div": _div,
    "Mod": lambda x, y, fmod=0: elementwise("mod", x, y),  # Exporters use it to compute shapes.
    "Max": partial(_folded, "max"),
    "Min": partial(_folded, "min"),
    "Sum": partial(_folded, "add"),
    "Clip": lambda x, min=None, max=None: clipped(x, min, max),
    "Elu": lambda x, alpha=1.0: activation(x, "elu", alpha),
    "Celu": lambda x, alpha=1.0: elementwise("mul", activation(elementwise("div", x, alpha), "elu"), alpha),
    "Selu": _selu,
    "LeakyRelu": lambda x, alpha=0.01: activation(x, "leaky_relu", alpha),
    "Gelu": lambda x, approximate="none": activation(x, "gelu_tanh" if approximate == "tanh" else "gelu"),
    "Mish": partial(activation, function="mish"),
    "Swish": lambda x, alpha=1.0: elementwise("div", activation(elementwise("mul", x, alpha), "swish"), alpha),
    "PRelu": arithmetic.prelu,
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: arithmetic.hard_sigmoid(x, alpha, beta),
    "HardSwish": lambda x: elementwise("mul", x, arithmetic.hard_sigmoid(x)),
    "Softmax": lambda x, axis=-1: arithmetic.softmax(x, axis),
    "LogSoftmax": lambda x, axis=-1: signals.log_softmax(x, axis),
    "ArgMax": lambda x, axis=0, keepdims=1, select_last_index=0: arithmetic.reduced("argmax", x, axis, keepdims),
    **{f"Reduce{name}": partial(_reduce, name.lower()) for name in ("Sum", "Mean", "Max", "Min", "LogSumExp")},
    "ReduceL2": partial(_reduce, "norm"),
    "ReduceSumSquare": lambda x, *axes, **more: _reduce("sum", elementwise("mul", x, x), *axes, **more),
    "LpNormalization": _unit_length,
    "Conv": _conv,
    "Gemm": _gemm,
    "MatMul": arithmetic.linear,
    "LayerNormalization": _layer_norm,
    "BatchNormalization": lambda x, *stats, epsilon=1e-5, **_: arithmetic.batch_norm(x, *stats, epsilon),  # type: ignore[call-arg]
    "LSTM": partial(_recurrent, "LSTM"),
    "GRU": partial(_recurrent, "GRU"),
    "Identity": lambda x: x,
    "Dropout": lambda x, *_, **__: [x, Unknown("a dropout's mask")],
    "Cast": lambda x, to, **_: signals.cast(x, _TYPES.get(to)),
    "CastLike": _cast_like,
    "Range": _range,
    "Size": lambda x: np.array(x.size, np.int64),
    "Constant": _constant,
    "ConstantOfShape": lambda shape, value=0.0: np.full(bounded(_ints(shape)), np.ravel(value)[0]),
    "Shape": lambda x, start=0, end=None: np.array(x.shape[start:end], np.int64),
    "Reshape": _reshape,
    "Flatten": lambda x, axis=1: rearranged(x, lambda array: array.reshape(math.prod(x.shape[:axis]), -1)),
    "Squeeze": lambda x, axes=None: rearranged(x, lambda array: array.squeeze(None if axes is None else _ints(axes))),
    "Unsqueeze": lambda x, axes: rearranged(x, lambda array: np.expand_dims(array, _ints(axes))),
    "Transpose": lambda x, perm=None: rearranged(x, lambda array: array.transpose(perm)),
    "Expand": lambda x, shape: signals.expanded(x, _ints(shape)),
    "Tile": lambda x, repeats: signals.tiled(x, _ints(repeats)),
    "Pad": _pad,
    "GatherND": _gather_nd,
    "GatherElements": lambda x, indices, axis=0: signals.gathered_along(x, indices, axis),
    "ScatterND": _scatter,
    "ScatterElements": partial(_scatter, axis=0),
    "SplitToSequence": _sequence,
    "SequenceAt": lambda parts, position: parts[_ints(position)[0]],
    "Gather": lambda x, indices, axis=0: signals.gathered(x, indices, axis),
    "Slice": _slice,
    "Split": _split,
    "Concat": lambda *parts, axis: signals.joined(parts, axis),
}
