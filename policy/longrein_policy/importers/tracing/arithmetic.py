"""Follow elementwise operations and joins. Branches that meet must make up one layer, as x and sigmoid(x) do."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from longrein_base.arrays import Array
from longrein_policy.importers.tracing.signals import (
    MAX_WIDTH,
    SOFTMAX,
    Affine,
    Other,
    Signal,
    Step,
    Tensor,
    bounded,
    expanded,
    opaque,
    shape_of,
    signal,
)
from longrein_policy.layers import Activation, LayerNorm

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
    "sqrt": np.sqrt,
    "reciprocal": lambda x: np.divide(1, x),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": np.vectorize(math.erf, otypes=[float]),
    "round": np.rint,
    "equal": np.equal,
    "greater": np.greater,
    "less": np.less,
    "or": np.logical_or,
    "where": np.where,
}
# The operations that are affine when their second operand is a constant c.
_AFFINE: dict[str, Callable[[Any], Affine]] = {
    "add": lambda c: Affine(offset=c),
    "sub": lambda c: Affine(offset=-c),
    "mul": lambda c: Affine(scale=c),
    "div": lambda c: Affine(scale=1 / c),
    "max": lambda c: Affine(low=c),
    "min": lambda c: Affine(high=c),
}
# Exporters spell these activations with other operators, each in its own order. We tell them by their curves.
_SPELT_OUT = ("swish", "mish", "gelu", "gelu_tanh", "softsign", "softplus", "elu")
_GRID = np.concatenate([-np.geomspace(1e4, 1e-3, 300), [0], np.geomspace(1e-3, 1e4, 300)])
_CENTRED = Other("a subtraction of the mean")


def activation(x: Any, function: str, parameter: float | None = None) -> Signal:
    return signal(x, function).then(Activation(function, parameter))


def clipped(x: Tensor, low: Any = None, high: Any = None) -> Tensor:
    x = x if low is None else elementwise("max", x, low)
    return x if high is None else elementwise("min", x, high)


def batch_norm(x: Tensor, scale: Any, bias: Any, mean: Any, variance: Any, epsilon: float) -> Tensor:
    """Apply a batch norm, which with its stored statistics only scales and shifts."""
    if len(x.shape) != 2:
        return opaque("a batch norm over channels", x.shape)
    x = elementwise("div", elementwise("sub", x, mean), elementwise("sqrt", elementwise("add", variance, epsilon)))
    return elementwise("add", elementwise("mul", x, 1 if scale is None else scale), 0 if bias is None else bias)


def elementwise(name: str, *operands: Any) -> Any:
    shapes = [shape_of(x) for x in operands]
    shape = bounded(np.broadcast_shapes(*shapes), max(MAX_WIDTH, *map(math.prod, shapes)))
    signals = [x for x in operands if isinstance(x, Signal)]
    if len(operands) != (3 if name == "where" else getattr(FUNCTIONS[name], "nin", 1)):
        raise ValueError(f"{name} has {len(operands)} operands")
    if not signals:
        return np.asarray(FUNCTIONS[name](*operands))
    if name == "neg":
        return signals[0].then(Affine(scale=-1.0))
    if len(signals) > 1:
        return _combined(name, operands, shape)
    x = signal(expanded(signals[0], shape), name)
    values: list[Any] = [None if isinstance(c, Signal) else _by_column(c, x) for c in operands]
    if any(c is None and not isinstance(given, Signal) for c, given in zip(values, operands, strict=True)):
        return opaque(f"{name} of a repeated value", shape)
    if name in _AFFINE and values[0] is None:
        return x.then(_AFFINE[name](values[1]))
    if name in _AFFINE and name != "div":
        return x.then(Affine(-1.0, values[0]) if name == "sub" else _AFFINE[name](values[0]))
    if any(np.ndim(c) for c in values):
        return opaque(name, shape)
    return x.then(Other(name, lambda grid: FUNCTIONS[name](*(grid if c is None else c for c in values))))


def joined(parts: Sequence[Tensor], axis: int) -> Tensor:
    """Concatenate tensors. Signals must come from one layer, though each may have its own scale and shift."""
    bounded([sum(math.prod(x.shape) for x in parts)], 16 * MAX_WIDTH if _are_constants(parts) else MAX_WIDTH)
    columns = np.concatenate([x.columns if isinstance(x, Signal) else x for x in parts], axis)
    if _are_constants(parts):
        return columns
    signals = [x for x in parts if isinstance(x, Signal)]
    common, branches = _branches(signals)
    if len(signals) == len(parts) and not any(branches):
        return replace(signals[0], columns=columns)
    is_affine = all(isinstance(step, Affine) and not step.clips for branch in branches for step in branch)
    if len(signals) < len(parts) or not is_affine or len(np.unique(columns)) < columns.size:
        return opaque("a concatenation of different branches", columns.shape)
    scale, offset = np.ones(signals[0].width), np.zeros(signals[0].width)
    for x, branch in zip(signals, branches, strict=True):
        for step in branch:
            factor, shift = (np.broadcast_to(part, x.width)[x.columns] for part in step.parts[:2])
            scale[x.columns] *= factor
            offset[x.columns] = offset[x.columns] * factor + shift
    return Signal((*common, Affine(scale, offset)), columns, signals[0].width)


def _are_constants(parts: Sequence[Tensor]) -> bool:
    return not any(isinstance(x, Signal) for x in parts)


def _by_column(value: Any, x: Signal) -> Any:
    """Reduce a constant to one number, or to one for each of the signal's columns. None if a column would get two."""
    values = np.broadcast_to(np.asarray(value, np.float64), x.shape).ravel()
    if (values == values[0]).all():
        return values[0]
    result = np.full(x.width, values[0])
    result[x.columns.ravel()] = values
    return result if np.array_equal(result[x.columns.ravel()], values) else None


def _branches(signals: Sequence[Signal]) -> tuple[tuple[Step, ...], list[tuple[Any, ...]]]:
    """Split the signals' steps into those that all share, and the later ones of each."""
    levels = enumerate(zip(*(x.steps for x in signals), strict=False))
    count = next((n for n, level in levels if len(set(level)) > 1), min(len(x.steps) for x in signals))
    return signals[0].steps[:count], [x.steps[count:] for x in signals]


def _curve(steps: Sequence[Step]) -> Array | None:
    """Evaluate the steps on the grid. Return None unless they apply one function to each element by itself."""
    values = _GRID
    for step in steps:
        if isinstance(step, Activation) or (isinstance(step, Affine) and not any(map(np.ndim, step.parts))):
            values = step(values)
        elif isinstance(step, Other) and step.function:
            values = step.function(values)
        else:
            return None
    return values


def _combined(name: str, operands: Sequence[Any], shape: tuple[int, ...]) -> Signal:
    """Follow an operation on several branches, which may complete a normalisation or an activation."""
    signals = [x for x in operands if isinstance(x, Signal)]
    x, (common, branches) = signals[0], _branches(signals)
    if x.shape == shape and not branches[0] and (steps := _normalisation(name, x, branches[1])):
        return replace(x, steps=steps)
    curves = [_curve(branch) for branch in branches]
    are_aligned = all(np.array_equal(other.columns, x.columns) for other in signals) and x.shape == shape
    are_numbers = all(isinstance(c, Signal) or np.size(c) == 1 for c in operands)
    if not (are_aligned and are_numbers) or any(curve is None for curve in curves):
        return opaque(f"{name} of two branches, as in a residual connection or a gate", shape)
    curve = FUNCTIONS[name](*(curves.pop(0) if isinstance(c, Signal) else np.ravel(c) for c in operands))
    tolerance = 1e-6 * (1 + np.abs(_GRID).clip(max=np.abs(curve)))
    for known in map(Activation, _SPELT_OUT):
        factor = float(f"{curve[-1] / known(_GRID)[-1]:.6g}")
        if factor and (np.abs(curve / factor - known(_GRID)) <= tolerance).all():
            return replace(x, steps=(*common, known, Affine(factor)))
    unknown = Other(
        f"an activation of its own, made with {name}", lambda grid: curve if grid is _GRID else grid * np.nan
    )
    return replace(x, steps=(*common, unknown))


def _normalisation(name: str, x: Signal, branch: tuple[Any, ...]) -> tuple[Step, ...] | None:
    """Recognise a signal that meets a statistic of itself, in a log softmax or a layer norm, and return its steps."""
    names = [step.name if isinstance(step, Other) else "" for step in branch]
    if name == "sub" and names in (["logsumexp"], ["mean"]):
        return *x.steps, SOFTMAX if names == ["logsumexp"] else _CENTRED
    if name != "div" or x.steps[-1:] != (_CENTRED,) or names[1:] != ["mean", "", "sqrt"]:
        return None
    square, shift = _curve(branch[:1]), branch[2]
    if square is None or not np.allclose(square, _GRID**2) or not isinstance(shift, Affine):
        return None
    layer = LayerNorm(np.ones(x.width), np.zeros(x.width), shift.offset)
    return None if shift.scale != 1 or shift.clips else (*x.steps[:-1], layer)
