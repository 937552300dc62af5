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
from longrein_policy.importers.tracing import signals
from longrein_policy.importers.tracing.arithmetic import (
    FUNCTIONS,
    activation,
    batch_norm,
    clipped,
    elementwise,
    joined,
)
from longrein_policy.importers.tracing.signals import Signal, Tensor, bounded, constant, opaque, rearranged
from longrein_policy.layers import GRU, LSTM

_TYPES = {1: np.float32, 11: np.float64, 6: np.int32, 7: np.int64, 9: np.bool_}


def _ints(values: Any) -> tuple[int, ...]:
    if isinstance(values, Signal):
        raise InputError("the shapes in its graph depend on the observation, which Longrein cannot express.")
    bounded([np.size(values)], signals.MAX_STEPS)
    return tuple(int(n) for n in np.ravel(values))


def _reshape(x: Tensor, shape: Any, allowzero: int = 0) -> Tensor:
    sizes = [x.shape[axis] if n == 0 and not allowzero else n for axis, n in enumerate(_ints(shape))]
    return rearranged(x, lambda array: array.reshape(sizes))


def _slice(x: Tensor, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Tensor:
    for index, (start, end) in enumerate(zip(_ints(starts), _ints(ends), strict=True)):
        step = 1 if steps is None else _ints(steps)[index]
        x = signals.sliced(x, index if axes is None else _ints(axes)[index], slice(start, end, step))
    return x


def _split(x: Tensor, split: Any = None, axis: int = 0, num_outputs: int = 1) -> list[Tensor]:
    return signals.split(x, axis, -(-x.shape[axis] // num_outputs) if split is None else _ints(split))


def _tile(x: Tensor, repeats: Any) -> Tensor:
    bounded([*x.shape, *_ints(repeats)])
    return rearranged(x, lambda array: np.tile(array, _ints(repeats)))


def _constant(**attributes: Any) -> Array:
    ((name, value),) = attributes.items()
    return np.asarray(value, np.float32 if "float" in name else np.int64 if "int" in name else value.dtype)


def _div(x: Tensor, y: Tensor) -> Tensor:
    result = elementwise("div", x, y)
    return result.astype(x.dtype) if isinstance(x, np.ndarray) and isinstance(result, np.ndarray) else result


def _gemm(a: Any, b: Any, c: Any = None, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0) -> Tensor:
    weight = constant(b, "Gemm")
    x = signals.matmul(rearranged(a, np.transpose) if transA else a, alpha * (weight.T if transB else weight))
    return x if c is None else elementwise("add", x, elementwise("mul", c, beta))


def _selu(x: Tensor, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Tensor:
    if np.allclose([alpha, gamma], [1.6732632423543772, 1.0507009873554805], rtol=1e-7):
        return activation(x, "selu")
    return elementwise("mul", activation(x, "elu", alpha), gamma)


def _layer_norm(x: Tensor, scale: Any, bias: Any = None, axis: int = -1, epsilon: float = 1e-5, **_: Any) -> Tensor:
    return signals.layer_norm(x, math.prod(x.shape[axis:]), scale, bias, epsilon)


def _recurrent(
    kind: str, x: Any, w: Any, r: Any, b: Any = None, lengths: Any = None, *states: Any, hidden_size: int, **more: Any
) -> list[Signal]:
    """Follow an LSTM or GRU to its output, hidden state and cell state. ONNX's gates are i, o, f, c and z, r, n."""
    standard = {
        "direction": "forward",
        "activations": ["Sigmoid", "Tanh", "Tanh"][: 3 if kind == "LSTM" else 2],
        "input_forget": 0,
        "linear_before_reset": 1,
    }
    given = {"linear_before_reset": int(kind == "LSTM"), **more, **({"peepholes": True} if len(states) > 2 else {})}
    for name, value in given.items():
        if name != "layout" and value != standard.get(name):
            raise InputError(f"its {kind} has {name[:40]}={str(value)[:40]}, which Longrein cannot express.")
    order = [0, 2, 3, 1] if kind == "LSTM" else [1, 0, 2]

    def gates(array: Any) -> Array:
        parts = np.split(constant(array, kind), len(order))
        return np.concatenate([parts[gate] for gate in order]).T

    weights = gates(constant(w, kind)[0]), gates(constant(r, kind)[0])
    biases = np.zeros(2 * weights[1].shape[1]) if b is None else constant(b, kind)[0]
    input_bias, hidden_bias = map(gates, np.split(biases, 2))
    layer = LSTM(*weights, input_bias + hidden_bias) if kind == "LSTM" else GRU(*weights, input_bias, hidden_bias)
    hidden = signals.through(layer, signals.signal(x, kind))
    output = signals.signal(rearranged(hidden, lambda columns: columns[None]), kind)
    return [output, hidden, opaque("the cell state of an LSTM", hidden.shape)]


def _conv(x: Any, weight: Any, bias: Any = None, *, strides: Any = (1, 1), **others: Any) -> Signal:
    """Follow only a convolution's shape. That suffices for Longrein's own exports, whose metadata gives the layer."""
    if others or len(x.shape) != 4:
        raise InputError("its action depends on the operator Conv, which Longrein reads only in its own exports.")
    outputs, _, *kernel = constant(weight, "Conv").shape
    sides = [(side - size) // max(step, 1) + 1 for side, size, step in zip(x.shape[2:], kernel, strides, strict=True)]
    bounded([*sides, weight.size], 2**32)
    return opaque("the operator Conv", [x.shape[0], outputs, *sides])


def _reduce(name: str, x: Tensor, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
    return x if axes is None and noop_with_empty_axes else signals.reduced(name, x, axes, keepdims)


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
    "Softmax": lambda x, axis=-1: signals.softmax(x, axis),
    "LogSoftmax": lambda x, axis=-1: signals.softmax(x, axis),
    "ArgMax": lambda x, axis=0, keepdims=1, select_last_index=0: signals.reduced("argmax", x, axis, keepdims),
    "ReduceMean": partial(_reduce, "mean"),
    "ReduceLogSumExp": partial(_reduce, "logsumexp"),
    "Conv": _conv,
    "Gemm": _gemm,
    "MatMul": signals.matmul,
    "LayerNormalization": _layer_norm,
    "BatchNormalization": lambda x, *stats, epsilon=1e-5, **_: batch_norm(x, *stats, epsilon),  # type: ignore[call-arg]
    "LSTM": partial(_recurrent, "LSTM"),
    "GRU": partial(_recurrent, "GRU"),
    "Identity": lambda x: x,
    "Dropout": lambda x, *_, **__: x,
    "Cast": lambda x, to, saturate=1: signals.cast(x, _TYPES.get(to)),
    "Constant": _constant,
    "ConstantOfShape": lambda shape, value=0.0: np.full(bounded(_ints(shape)), np.ravel(value)[0]),
    "Shape": lambda x, start=0, end=None: np.array(x.shape[start:end], np.int64),
    "Reshape": _reshape,
    "Flatten": lambda x, axis=1: rearranged(x, lambda array: array.reshape(math.prod(x.shape[:axis]), -1)),
    "Squeeze": lambda x, axes=None: rearranged(x, lambda array: array.squeeze(None if axes is None else _ints(axes))),
    "Unsqueeze": lambda x, axes: rearranged(x, lambda array: np.expand_dims(array, _ints(axes))),
    "Transpose": lambda x, perm=None: rearranged(x, lambda array: array.transpose(perm)),
    "Expand": lambda x, shape: signals.expanded(x, _ints(shape)),
    "Tile": _tile,
    "Gather": lambda x, indices, axis=0: signals.gathered(x, indices, axis),
    "Slice": _slice,
    "Split": _split,
    "Concat": lambda *parts, axis: joined(parts, axis),
}
