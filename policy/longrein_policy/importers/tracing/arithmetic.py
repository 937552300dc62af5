"""Follow elementwise operations, products and reductions, in terms of the few operations of the policy file."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from longrein_policy.importers.tracing import signals
from longrein_policy.importers.tracing.curves import curve_of
from longrein_policy.importers.tracing.graph import MAX_WIDTH, NO_VALUE, Signal, Tensor, Unknown, bounded
from longrein_policy.importers.tracing.signals import opaque, rearranged, reshaped, settled, shape_of, sliced
from longrein_policy.layers import Activation, Dense, Operation

FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "mod": np.mod,
    "neg": np.negative,
    "max": np.maximum,
    "min": np.minimum,
    "pow": np.float_power,
    "abs": np.abs,
    "exp": np.exp,
    "log": np.log,
    "sin": np.sin,
    "cos": np.cos,
    "sqrt": np.sqrt,
    "reciprocal": lambda x: np.divide(1, x),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": np.vectorize(math.erf, otypes=[float]),
    "round": np.rint,
    "floor": np.floor,
    "equal": np.equal,
    "greater": np.greater,
    "less": np.less,
    "not": np.logical_not,
    "and": np.logical_and,
    "or": np.logical_or,
    "where": np.where,
}
_OPERATIONS = {"add": "add", "mul": "multiply", "div": "divide", "max": "maximum"}
_LOGSUMEXP = Unknown("logsumexp")


def elementwise(name: str, *operands: Any) -> Any:
    """Apply one of FUNCTIONS, with broadcasting."""
    if len(operands) != (3 if name == "where" else getattr(FUNCTIONS[name], "nin", 1)):
        raise TypeError(f"{name} has {len(operands)} operands")
    shape, operands = _common_shape(operands), tuple(map(settled, operands))
    count = sum(isinstance(x, Signal) for x in operands)
    if not count:
        return np.asarray(FUNCTIONS[name](*operands))
    operands = tuple(signals.expanded(x, shape) if isinstance(x, Signal) else x for x in operands)
    curve = curve_of(FUNCTIONS[name], operands)
    if curve and count > 1 and (known := curve.as_activation()):
        result = _moved(curve.origin.graph.add(known[0], curve.origin.elements, shape), scale=known[1])
    else:
        result = _computed(name, *operands)
    if curve:
        curve.record(result)
    return result


def _common_shape(operands: tuple[Any, ...]) -> tuple[int, ...]:
    shapes = [shape_of(x) for x in operands]
    widths = {isinstance(x, Signal): shape[-1] for x, shape in zip(operands, shapes, strict=True) if shape}
    if len({*widths.values()} - {1}) > 1:
        raise signals.MisfitError(widths[False], widths[True])
    return bounded(np.broadcast_shapes(*shapes), max(MAX_WIDTH, *map(math.prod, shapes)))


def _computed(name: str, *operands: Any) -> Any:
    """Express an operation on signals of one shape and constants."""
    match name, *operands:
        case ("add" | "mul" | "max" | "min", c, Signal() as x) if not isinstance(c, Signal):
            return _computed(name, x, c)
        case "sub", Signal() as x, Signal() as y if _is_logsumexp_of(x, y):
            return signals.log_softmax(x, -1)
        case "div", Signal() as x, Signal() as y if normalized := _as_layer_norm(x, y):
            return normalized
        case "sub", x, y:
            return _computed("add", x, _moved(y, scale=-1) if isinstance(y, Signal) else -np.asarray(y, float))
        case ("add" | "mul" | "div" | "max" | "min", Signal() as x, c) if not isinstance(c, Signal):
            return _with_constant(name, x, np.asarray(c, np.float64))
        case ("add" | "mul" | "div" | "max", x, Signal() as y):
            both = signals.stacked([signals.expanded(x, y.shape), y])
            return y.graph.add(Operation(_OPERATIONS[name]), both.elements, y.shape)
        case ("sqrt" | "exp" | "sin", Signal() as x):
            return x.graph.add(Operation(name), x.elements, x.shape)
        case "where", condition, x, y if not isinstance(condition, Signal):
            return signals.mixed([x, y], lambda first, second: np.where(condition, first, second))
        case "pow", x, power if np.size(power) == 1 and not isinstance(power, Signal):
            name, operands = f"the power {np.ravel(power)[0]:g}", (x,)
    if name in _SPELLINGS:
        return _SPELLINGS[name](*operands)
    return opaque(name, next(x for x in operands if isinstance(x, Signal)))


_SPELLINGS: dict[str, Callable[..., Any]] = {
    "neg": lambda x: _moved(x, scale=-1),
    "min": lambda x, y: _moved(_computed("max", _moved(x, scale=-1), _moved(y, scale=-1)), scale=-1),
    "abs": lambda x: _computed("max", x, _moved(x, scale=-1)),
    "cos": lambda x: _computed("sin", _moved(x, offset=math.pi / 2)),
    "reciprocal": lambda x: _computed("div", 1.0, x),
    "rsqrt": lambda x: _computed("div", 1.0, _computed("sqrt", x)),
    "the power 0.5": lambda x: _computed("sqrt", x),
    "the power 1": lambda x: x,
    "the power 2": lambda x: _computed("mul", x, x),
    "the power 3": lambda x: _computed("mul", x, _computed("mul", x, x)),
}


def _with_constant(name: str, x: Signal, c: Any) -> Signal:
    if name in ("max", "min"):
        result = x.copy()
        for side in ("low", "high"):
            result.elements[side] = FUNCTIONS[name](x.elements[side], c)
        return result
    return _moved(x, offset=c) if name == "add" else _moved(x, scale=c if name == "mul" else 1 / c)


def _moved(x: Signal, scale: Any = 1.0, offset: Any = 0.0) -> Signal:
    """Compute x * scale + offset, which moves any bounds too."""
    old, new = x.elements, x.elements.copy()
    ends = [
        np.where(scale == 0, side, old[name] * scale + offset) for name, side in (("low", -np.inf), ("high", np.inf))
    ]
    new["low"], new["high"] = np.minimum(*ends), np.maximum(*ends)
    new["scale"], new["offset"] = old["scale"] * scale, old["offset"] * scale + offset
    new["value"] = np.where(new["scale"] == 0, NO_VALUE, old["value"])
    return Signal(x.graph, new)


def _made_by(x: Signal, is_step: Callable[[Any], bool]) -> Signal | None:
    """Return the inputs of the step that made `x`, if it is of the kind asked for. `x` may be one value, repeated."""
    elements = x.elements.ravel()
    node = signals.maker(Signal(x.graph, elements[:1] if (elements == elements[0]).all() else elements))
    return Signal(x.graph, node.inputs) if node and is_step(node.step) else None


def _is(function: str) -> Callable[[Any], bool]:
    return lambda step: isinstance(step, Operation) and step.function == function


def _is_mean(step: Any) -> bool:
    is_sum = isinstance(step, Dense) and len(step.bias) == 1 and not step.bias.any()
    return is_sum and bool((step.weight == np.float32(1 / len(step.weight))).all())


def _equal(x: Signal | None, *parts: Signal) -> bool:
    return x is not None and np.array_equal(x.elements, np.concatenate([part.elements.ravel() for part in parts]))


def _is_logsumexp_of(x: Signal, y: Signal) -> bool:
    return x.shape[-1:] == (x.size,) and _equal(_made_by(y, lambda step: step is _LOGSUMEXP), x)


def _as_layer_norm(x: Signal, y: Signal) -> Signal | None:
    """Recognise (u - mean) / sqrt(mean((u - mean)²) + epsilon), as ONNX spelt a layer norm before opset 17."""
    terms, variance = _made_by(x, _is("add")), _made_by(y, _is("sqrt"))
    if not (terms and variance and variance.size == 1 and terms.size == 2 * x.size):
        return None
    u, minus_mean = signals.split(terms, 0, x.size)
    epsilon = variance.elements["offset"][0]
    squares = _made_by(_moved(variance, offset=-epsilon), _is_mean)
    is_variance = squares and squares.size == x.size and _equal(_made_by(squares, _is("multiply")), x, x)
    if is_variance and _equal(_made_by(_moved(minus_mean, scale=-1), _is_mean), u):
        return reshaped(signals.layer_norm(u, x.size, None, None, epsilon), x.shape)
    return None


def activation(x: Any, function: str, parameter: float | None = None) -> Any:
    layer = Activation(function, parameter)
    if not isinstance(x := settled(x), Signal):
        return np.asarray(layer(x))
    result = x.graph.add(layer, x.elements, x.shape)
    if curve := curve_of(layer, [x]):
        curve.record(result)
    return result


def clipped(x: Tensor, low: Any = None, high: Any = None) -> Any:
    x = x if low is None else elementwise("max", x, low)
    return x if high is None else elementwise("min", x, high)


def softmax(x: Tensor, axis: int) -> Any:
    return elementwise("exp", signals.log_softmax(x, axis))


def hard_sigmoid(x: Tensor, slope: float = 1 / 6, middle: float = 0.5) -> Any:
    return clipped(elementwise("add", elementwise("mul", x, slope), middle), 0.0, 1.0)


def prelu(x: Tensor, slope: Any) -> Any:
    slope = signals.constant(slope, "slopes")
    if slope.size == 1:
        return activation(x, "leaky_relu", slope.item())
    return elementwise("add", clipped(x, low=0.0), elementwise("mul", clipped(x, high=0.0), slope))


def batch_norm(x: Tensor, scale: Any, bias: Any, mean: Any, variance: Any, epsilon: float) -> Any:
    """Apply a batch norm over axis 1, which with its stored statistics only scales and shifts."""
    given = (1 if scale is None else scale, 0 if bias is None else bias, mean, variance)
    scale, bias, mean, variance = (reshaped(part, [-1, *[1] * (len(x.shape) - 2)]) for part in given)
    x = elementwise("div", elementwise("sub", x, mean), elementwise("sqrt", elementwise("add", variance, epsilon)))
    return elementwise("add", elementwise("mul", x, scale), bias)


def linear(x: Tensor, weight: Any, bias: Any = None) -> Any:
    """Compute x @ weight + bias. A constant vector becomes the layer's own bias."""
    weight, bias = settled(weight), settled(bias)
    is_layer = isinstance(weight, np.ndarray) and weight.ndim == 2
    if is_layer and isinstance(bias, np.ndarray) and bias.shape == weight.shape[1:]:
        return signals.dense(x, weight, bias)
    product = signals.dense(x, weight) if is_layer else _product(settled(x), weight)
    return product if bias is None else elementwise("add", product, bias)


def _product(x: Tensor, y: Tensor) -> Any:
    """Multiply matrices, where the second is no constant of two axes."""

    def transposed(matrix: Tensor) -> Any:
        return rearranged(matrix, lambda array: array.swapaxes(-1, -2))

    if len(y.shape) == 1:
        return sliced(linear(x, reshaped(y, [-1, 1])), -1, 0)
    if len(x.shape) == 1:
        return sliced(linear(reshaped(x, [1, -1]), y), -2, 0)
    if x.shape[-1] != y.shape[-2]:
        raise signals.MisfitError(y.shape[-2], x.shape[-1])
    if isinstance(x, np.ndarray) and x.ndim == 2:
        return transposed(signals.dense(transposed(y), x.T))
    if isinstance(y, np.ndarray) and y.ndim == 3 and len(x.shape) <= 3:  # One layer for each expert.
        rows = signals.expanded(x, [len(y), 1, 1])
        return signals.stacked([signals.dense(sliced(rows, 0, n), y[n % len(y)]) for n in range(rows.shape[0])])
    columns = rearranged(y, lambda array: array[..., None, :, :])
    return reduced("sum", elementwise("mul", reshaped(x, [*x.shape, 1]), columns), -2, False)


def reduced(name: str, x: Any, axes: Any, keeps_axes: Any) -> Any:
    """Follow a sum, mean, norm, max, min, logsumexp or argmax over some axes. None stands for all."""
    rank = len(x.shape)
    axis = [range(rank)[int(n)] for n in np.ravel(() if axes is None else axes)] or list(range(rank))
    shape = [1 if n in axis else size for n, size in enumerate(x.shape) if keeps_axes or n not in axis]
    rows = rearranged(x, lambda array: np.moveaxis(array, axis, range(-len(axis), 0)).reshape(math.prod(shape), -1))
    count = rows.shape[1]
    if name in ("argmax", "logsumexp"):
        rows = signals.by_row(signals.ARGMAX if name == "argmax" else _LOGSUMEXP, rows, gives=1)
    elif name in ("max", "min"):
        while (half := -(-rows.shape[1] // 2)) < rows.shape[1]:  # The halves of an odd count overlap.
            rows = elementwise(name, sliced(rows, 1, slice(half)), sliced(rows, 1, slice(-half, None)))
    elif name == "norm":
        rows = elementwise("sqrt", signals.dense(elementwise("mul", rows, rows), np.ones((count, 1))))
    elif name == "sum" and isinstance(rows, np.ndarray):
        rows = rows.sum(1)  # Whole numbers stay whole.
    else:
        rows = signals.dense(rows, np.full((count, 1), 1 / count if name == "mean" else 1))
    return reshaped(rows, shape)
