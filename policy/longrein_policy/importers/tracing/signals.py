"""Represent a program's tensors: constants are arrays, and whatever depends on the observation is a Signal.

The batch is one observation. A ValueError other than InputError means that the shapes do not fit.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from longrein_base.arrays import Array
from longrein_base.errors import InputError
from longrein_policy.layers import GRU, LSTM, Dense, Layer, LayerNorm

MAX_WIDTH = 2**20
MAX_STEPS = 1000


@dataclass(frozen=True, eq=False)
class Affine:
    """Computes clip(x * scale + offset, low, high). Each of the four is one number, or one for each column."""

    scale: Any = 1.0
    offset: Any = 0.0
    low: Any = -math.inf
    high: Any = math.inf

    def __call__(self, x: Any) -> Array:
        return np.clip(x * self.scale + self.offset, self.low, self.high)

    @property
    def parts(self) -> tuple[Any, Any, Any, Any]:
        return self.scale, self.offset, self.low, self.high

    @property
    def moves(self) -> bool:
        return bool(np.any(self.scale != 1) or np.any(self.offset != 0))

    @property
    def clips(self) -> bool:
        return bool(np.isfinite(self.low).any() or np.isfinite(self.high).any())


@dataclass(frozen=True, eq=False)
class Other:
    """Stands for a step that is no layer. It is refused by its name, unless later steps complete it to one."""

    name: str
    function: Callable[[Array], Array] | None = None  # Where it treats each element alike and by itself.


@dataclass(frozen=True, eq=False)
class Argmax:
    columns: Array


SOFTMAX = Other("a softmax before its last layer")
Step = Affine | Layer | Other | Argmax


@dataclass(frozen=True, eq=False)
class Signal:
    """Stands for a tensor that depends on the observation.

    `steps` turn the observation into a vector of `width` values, and `columns` says which of those each element of the
    tensor is. Reshaping, slicing and joining thus only rearrange `columns`, and keep the very same `steps`.
    """

    steps: tuple[Step, ...] = field(repr=False)
    columns: Array = field(repr=False)
    width: int

    def __post_init__(self) -> None:
        if len(self.steps) > MAX_STEPS:
            raise InputError(f"its network has more than the limit of {MAX_STEPS:,} steps.")

    @property
    def shape(self) -> tuple[int, ...]:
        return self.columns.shape

    @property
    def is_whole(self) -> bool:
        return np.array_equal(self.columns.ravel(), np.arange(self.width))

    def then(self, *steps: Step) -> "Signal":
        return replace(self, steps=(*self.steps, *steps))


Tensor = Signal | Array


def source(shape: Sequence[int], *steps: Step) -> Signal:
    size = math.prod(bounded(shape))
    return Signal(steps, np.arange(size).reshape(shape), size)


def opaque(name: str, shape: Sequence[int]) -> Signal:
    """Make a signal that no layer can express. It is refused only if the action depends on it."""
    return source(shape, Other(name))


def bounded(shape: Sequence[int], limit: int = MAX_WIDTH) -> tuple[int, ...]:
    """Refuse a shape of more than `limit` values, before anything of that size is allocated."""
    if len(shape) > 32 or math.prod(max(int(n), 1) for n in shape) > limit:
        raise InputError(f"it computes a tensor of more than the limit of {limit:,} values.")
    return tuple(int(n) for n in shape)


def shape_of(x: Any) -> tuple[int, ...]:
    return x.shape if isinstance(x, Signal | np.ndarray | np.generic) else np.shape(float(x))


def signal(x: Any, operation: str) -> Signal:
    if not isinstance(x, Signal):
        raise InputError(f"it applies {operation} to a constant, which Longrein cannot express.")
    return x


def constant(x: Any, operation: str) -> Array:
    if not isinstance(x, np.ndarray):
        raise InputError(f"the weights of its {operation} are not constants, which Longrein cannot express.")
    return x


def flattened(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for part in value:
            yield from flattened(part)
    else:
        yield value


class Budget:
    """Keeps a small file from making large tensors, or from using its weights over and over."""

    def __init__(self, weights: int) -> None:
        self._left = 2**24 + 8 * weights

    def spend(self, value: Any) -> None:
        for part in flattened(value):
            size = part.width + part.columns.size if isinstance(part, Signal) else getattr(part, "size", 0)
            self._left -= 20 + size
            if self._left < 0:
                raise InputError("it computes far more than a network with its weights would.")


def rearranged(x: Tensor, function: Callable[[Array], Array]) -> Tensor:
    if isinstance(x, Signal):
        return replace(x, columns=np.asarray(function(x.columns)))
    return function(constant(x, "reshaping"))


def expanded(x: Tensor, shape: Sequence[int]) -> Tensor:
    full = bounded(np.broadcast_shapes(x.shape, bounded(shape)))
    return rearranged(x, lambda array: np.broadcast_to(array, full))


def gathered(x: Tensor, indices: Any, axis: int) -> Tensor:
    if isinstance(indices, Signal):
        raise InputError("it looks up a table by its input, which Longrein cannot express.")
    bounded([math.prod(x.shape) // x.shape[axis], *shape_of(indices)])
    return rearranged(x, lambda array: np.asarray(np.take(array, indices, axis)))


def sliced(x: Tensor, axis: int, part: slice | int) -> Tensor:
    index = (slice(None),) * range(len(x.shape))[axis] + (part, ...)
    return rearranged(x, lambda array: array[index])


def split(x: Tensor, axis: int, sizes: Any) -> list[Tensor]:
    """Split a tensor into parts of the given sizes, or into parts of one size."""
    length = x.shape[axis]
    counts = [int(sizes)] * -(-length // int(sizes)) if np.ndim(sizes) == 0 else [int(n) for n in sizes]
    bounded([len(counts)], MAX_STEPS)
    return [sliced(x, axis, slice(end - n, end)) for n, end in zip(counts, np.cumsum(counts), strict=True)]


def cast(x: Tensor, dtype: Any) -> Tensor:
    """Cast a tensor. `dtype` is None for a type that NumPy lacks or that has less precision than float32."""
    if not isinstance(x, Signal):
        return constant(x, "cast").astype(dtype) if dtype else opaque("a cast to a lower precision", x.shape)
    is_choice = bool(x.steps) and isinstance(x.steps[-1], Argmax)
    is_exact = dtype in (np.float32, np.float64) or (is_choice and dtype in (np.int32, np.int64))
    return x if is_exact else opaque("a cast to whole numbers or to a lower precision", x.shape)


def through(layer: Dense | GRU | LSTM, x: Signal) -> Signal:
    """Pass a signal through a layer. Any slicing or reordering before it is folded into the layer's weights."""
    name = "weight" if isinstance(layer, Dense) else "input_weight"
    weight = getattr(layer, name)
    if x.shape[-1] != len(weight):
        raise ValueError(f"a layer takes {len(weight)} values, and is given {x.shape[-1]}")
    if x.columns.size != len(weight):
        raise InputError(f"it applies one {layer.kind} layer to several rows, which Longrein cannot express.")
    if not x.is_whole:
        rows: Any = np.zeros(bounded([x.width, weight.shape[1]], MAX_WIDTH + 4 * weight.size), np.float32)
        np.add.at(rows, x.columns.ravel(), weight)
        layer = replace(layer, **{name: rows})
    return source([*x.shape[:-1], len(layer.bias) if isinstance(layer, Dense) else layer.width], *x.steps, layer)


def matmul(x: Any, weight: Any) -> Signal:
    matrix = constant(weight, "matrix product")
    return through(Dense(matrix, np.zeros(matrix.shape[1])), signal(x, "a matrix product"))


def layer_norm(x: Any, size: int, scale: Any, bias: Any, epsilon: float) -> Signal:
    if size != signal(x, "a layer norm").width or not x.is_whole:
        return opaque("a layer norm over a part of a layer", x.shape)
    scale = np.ones(size) if scale is None else constant(scale, "layer norm").ravel()
    return x.then(LayerNorm(scale, np.zeros(size) if bias is None else constant(bias, "layer norm").ravel(), epsilon))


def softmax(x: Any, axis: int) -> Signal:
    is_over_all = signal(x, "softmax").shape[axis] == x.columns.size
    return x.then(SOFTMAX) if is_over_all else opaque("a softmax over a part of a layer", x.shape)


def reduced(name: str, x: Any, axes: Any, keeps_axes: Any) -> Signal:
    """Follow an argmax, or a reduction that may be a part of a layer norm or a softmax."""
    axis = None if axes is None else tuple(int(n) for n in np.ravel(axes))
    shape = np.shape(signal(x, name).columns.max(axis, keepdims=bool(keeps_axes)))
    if math.prod(shape) == 1 and name == "argmax":
        return source(shape, *x.steps, Argmax(x.columns.ravel()))
    if math.prod(shape) == 1 and x.is_whole:
        return source(shape, *x.steps, Other(name))
    return opaque(f"{name} over a part of a layer", shape)
