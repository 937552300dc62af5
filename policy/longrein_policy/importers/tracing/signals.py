"""Rearrange tensors, and pass them through layers. Each function takes constants as well as signals."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from longrein_base.arrays import Array
from longrein_base.errors import InputError
from longrein_policy.importers.tracing.graph import (
    MAX_STEPS,
    MAX_WIDTH,
    NO_VALUE,
    Signal,
    Tensor,
    Unknown,
    bounded,
    evaluated,
    is_plain,
)
from longrein_policy.layers import Dense, LayerNorm, Operation

ARGMAX = Unknown("an argmax before its end")
_MAX_BLOCK = 2**16  # Small dense layers on several rows become one, with up to this many weights.


class MisfitError(ValueError):
    """A signal is too narrow for a constant by `missing` values, or too wide if that is negative."""

    def __init__(self, takes: int, given: int) -> None:
        super().__init__(f"a layer takes {takes} values, and is given {given}")
        self.missing = takes - given


def shape_of(x: Any) -> tuple[int, ...]:
    return x.shape if isinstance(x, Signal | np.ndarray | np.generic) else np.shape(float(x))


def settled(x: Any) -> Any:
    """Turn a signal that holds only constants into an array."""
    is_constant = isinstance(x, Signal) and (x.values == NO_VALUE).all()
    return np.asarray(evaluated(x.elements, 0), np.float32) if is_constant else x


def signal(x: Any, operation: str) -> Signal:
    if not isinstance(x, Signal):
        raise InputError(f"it applies {operation} to a constant, which Longrein cannot express.")
    return x


def constant(x: Any, what: str) -> Array:
    if not isinstance(array := settled(x), np.ndarray):
        raise InputError(f"its {what} depend on the observation, which Longrein cannot express.")
    return array


def opaque(name: str, x: Any, shape: Sequence[int] | None = None) -> Signal:
    """Make a result of `x` that no layer can express. It is refused only if the action depends on it."""
    return signal(x, name).graph.add(Unknown(name), None, x.shape if shape is None else shape)


def maker(x: Signal) -> Any:
    """Find the node whose results the signal is, whole and unchanged. Return None if there is no such node."""
    nodes = x.graph.makers(x.elements)
    return nodes[0] if nodes and np.array_equal(nodes[0].values, x.values) and is_plain(x.elements) else None


def rearranged(x: Any, function: Callable[[Array], Any]) -> Any:
    """Apply a NumPy function that only moves elements."""
    if isinstance(x, Signal):
        return Signal(x.graph, np.asarray(function(x.elements)))
    return np.asarray(function(np.asarray(x)))


def mixed(parts: Sequence[Any], function: Callable[..., Any]) -> Any:
    """Apply a NumPy function that makes one tensor of the elements of several."""
    graph = next((x.graph for x in parts if isinstance(x, Signal)), None)
    bounded([sum(math.prod(shape_of(x)) for x in parts)], 2 * MAX_WIDTH if graph else 16 * MAX_WIDTH)
    if graph is None:
        return np.asarray(function(*parts))
    result = np.asarray(function(*(graph.lift(x).elements for x in parts)))
    bounded(result.shape)
    return Signal(graph, result)


def joined(parts: Sequence[Tensor], axis: int) -> Any:
    return mixed(parts, lambda *arrays: np.concatenate(arrays, axis))


def stacked(parts: Sequence[Tensor], axis: int = 0) -> Any:
    return mixed(parts, lambda *arrays: np.stack(arrays, axis))


def scattered(x: Tensor, index: tuple[Any, ...], updates: Any) -> Any:
    """Copy a tensor, with `updates` in place of its elements at a NumPy index."""

    def scatter(array: Array, new: Array) -> Array:
        array = array.copy()
        array[index] = new
        return array

    return mixed([x, updates], scatter)


def reshaped(x: Any, shape: Sequence[int]) -> Any:
    size, known = np.size(x), math.prod(int(n) for n in shape if n != -1)
    if isinstance(x, Signal) and known and (size % known if -1 in shape else size != known):
        raise MisfitError(known * (size // known + 1 if -1 in shape else 1), size)
    return rearranged(x, lambda array: array.reshape(shape))


def expanded(x: Any, shape: Sequence[int]) -> Any:
    full = bounded(np.broadcast_shapes(shape_of(x), bounded(shape)))
    return x if shape_of(x) == full else rearranged(x, lambda array: np.broadcast_to(array, full))


def tiled(x: Tensor, repeats: Sequence[int]) -> Any:
    bounded([*x.shape, *repeats])
    return rearranged(x, lambda array: np.tile(array, repeats))


def gathered(x: Tensor, indices: Any, axis: int) -> Any:
    indices = constant(indices, "indices")
    bounded([math.prod(x.shape) // x.shape[axis], *indices.shape])
    return rearranged(x, lambda array: np.take(array, indices, axis))


def index_along(indices: Any, axis: int) -> tuple[Array, ...]:
    """Make the NumPy index of torch.gather and torch.scatter: each element's own place, but along one axis."""
    index = list(np.indices(bounded(constant(indices, "indices").shape), sparse=True))
    index[axis] = constant(indices, "indices")
    return tuple(index)


def gathered_along(x: Tensor, indices: Any, axis: int) -> Any:
    return rearranged(x, lambda array: array[index_along(indices, axis)])


def sliced(x: Tensor, axis: int, part: slice | int) -> Any:
    index = (slice(None),) * range(len(x.shape))[axis] + (part, ...)
    return rearranged(x, lambda array: array[index])


def split(x: Tensor, axis: int, sizes: Any) -> list[Any]:
    """Split a tensor into parts of the given sizes, or into parts of one size."""
    length = x.shape[axis]
    counts = [int(sizes)] * -(-length // int(sizes)) if np.ndim(sizes) == 0 else [int(n) for n in sizes]
    bounded([len(counts)], MAX_STEPS)
    if np.ndim(sizes) and sum(counts) != length:
        raise MisfitError(sum(counts), length)
    return [sliced(x, axis, slice(end - n, end)) for n, end in zip(counts, np.cumsum(counts), strict=True)]


def padded(x: Tensor, axis: int, before: int, after: int, value: Any = 0.0) -> Any:
    """Add a constant at both ends of an axis. A negative count cuts elements off."""
    shapes = ([*x.shape[:axis], max(count, 0), *x.shape[axis:][1:]] for count in (before, after))
    first, last = (np.full(bounded(shape), value, getattr(x, "dtype", np.float32)) for shape in shapes)
    return joined([first, sliced(x, axis, slice(max(-before, 0), x.shape[axis] + min(after, 0))), last], axis)


def cast(x: Tensor, dtype: Any) -> Tensor:
    """Cast a tensor. `dtype` is None for a type that NumPy lacks or that has less precision than float32."""
    if isinstance(x, Signal) and dtype in (np.float32, np.float64):
        return x
    if isinstance(x := settled(x), np.ndarray) and dtype:
        return x.astype(dtype, copy=False)
    is_choice = isinstance(x, Signal) and (node := maker(x)) and node.step is ARGMAX
    return x if is_choice and dtype in (np.int32, np.int64) else opaque("a cast to a lower precision", x)


def dense(x: Tensor, weight: Array, bias: Any = 0.0) -> Any:
    """Compute x @ weight + bias over the last axis, for a constant weight [in, out] and bias."""
    takes, gives = weight.shape
    if x.shape[-1] != takes:
        raise MisfitError(takes, x.shape[-1])
    shape, bias = bounded([*x.shape[:-1], gives]), np.broadcast_to(bias, gives)
    if not isinstance(x := settled(x), Signal):
        bounded([x.size, gives], 64 * MAX_WIDTH)
        return x @ weight + bias
    rows, results = x.elements.reshape(-1, takes), []
    at_once = max(1, math.isqrt(_MAX_BLOCK // weight.size))
    for start in range(0, len(rows), at_once):
        block = rows[start : start + at_once]
        matrix = np.kron(np.eye(len(block)), weight) if len(block) > 1 else weight
        results.append(x.graph.add(Dense(matrix, np.tile(bias, len(block))), block, [len(block) * gives]))
    return reshaped(joined(results, 0), shape)


def conv1d(x: Tensor, weight: Any, bias: Any, stride: int, pads: Sequence[int], dilation: int, groups: int) -> Any:
    """Convolve [batch, channels, length], as a dense layer on each window."""
    weight = constant(weight, "convolution's weights")
    bias = np.zeros(len(weight)) if bias is None else constant(bias, "convolution's weights")
    x, span = padded(x, -1, *pads), (weight.shape[2] - 1) * dilation + 1
    bounded([*x.shape, weight.shape[2]], MAX_WIDTH * stride)
    windows = rearranged(
        x, lambda array: sliding_window_view(array, span, -1)[:, :, ::stride, ::dilation].swapaxes(1, 2)
    )
    results = []
    for part, kernel, offset in zip(
        split(windows, 2, x.shape[1] // groups), np.split(weight, groups), np.split(bias, groups), strict=True
    ):
        results.append(dense(reshaped(part, [*part.shape[:2], -1]), kernel.reshape(len(kernel), -1).T, offset))
    return rearranged(joined(results, 2), lambda array: np.ascontiguousarray(array.swapaxes(1, 2)))


def by_row(step: LayerNorm | Operation | Unknown, x: Any, axis: int = -1, gives: int | None = None) -> Signal:
    """Apply a step to each row of a signal along an axis. It gives `gives` values for each, or as many as it takes."""
    rows = np.moveaxis(signal(x, "a normalisation").elements, axis, -1)
    width = gives or rows.shape[-1]
    results = [x.graph.add(step, row, [width]) for row in rows.reshape(-1, rows.shape[-1])]
    return rearranged(stacked(results), lambda array: np.moveaxis(array.reshape(*rows.shape[:-1], width), -1, axis))


def layer_norm(x: Any, size: int, scale: Any, bias: Any, epsilon: float) -> Signal:
    """Normalise each run of `size` values, which fill the last axes."""
    if size not in np.cumprod(x.shape[::-1]):
        raise MisfitError(size, x.shape[-1])
    scale = np.ones(bounded([size])) if scale is None else constant(scale, "layer norm's weights").ravel()
    bias = np.zeros(size) if bias is None else constant(bias, "layer norm's weights").ravel()
    if len(scale) != size:
        raise MisfitError(len(scale), size)
    return reshaped(by_row(LayerNorm(scale, bias, epsilon), reshaped(x, [-1, size])), x.shape)


def log_softmax(x: Any, axis: int) -> Signal:
    return by_row(Operation("log_softmax"), x, axis)
