"""Define every layer that a policy can have, with its arithmetic in NumPy."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, assert_never, get_args

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from longrein_base.arrays import Array
from longrein_base.errors import InputError, did_you_mean

_erf = np.vectorize(math.erf, otypes=[np.float32])
_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772
_MAX_VALUES = 2**26  # The limit for one observation's features, and for a convolution's patches.


def _sigmoid(x: Array) -> Array:
    return 0.5 * np.tanh(0.5 * x) + 0.5  # Unlike 1 / (1 + exp(-x)), this cannot overflow.


def _elu(x: Array, alpha: float) -> Array:
    return np.maximum(x, 0) + alpha * (np.exp(np.minimum(x, 0)) - 1)  # np.where and np.expm1 are far slower.


def _softplus(x: Array) -> Array:
    return np.logaddexp(x, np.float32(0))


# Each takes the input and the layer's `parameter`, which only elu, leaky_relu and clip read.
ACTIVATIONS: dict[str, Callable[[Array, float], Array]] = {
    "tanh": lambda x, _: np.tanh(x),
    "relu": lambda x, _: np.maximum(x, 0),
    "sigmoid": lambda x, _: _sigmoid(x),
    "swish": lambda x, _: x * _sigmoid(x),
    "softplus": lambda x, _: _softplus(x),
    "softsign": lambda x, _: x / (1 + np.abs(x)),
    "mish": lambda x, _: x * np.tanh(_softplus(x)),
    "selu": lambda x, _: _SELU_SCALE * _elu(x, _SELU_ALPHA),
    "gelu": lambda x, _: 0.5 * x * (1 + _erf(x / math.sqrt(2))),
    "gelu_tanh": lambda x, _: 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))),
    "elu": _elu,
    "leaky_relu": lambda x, slope: np.where(x > 0, x, slope * x),
    "clip": lambda x, limit: np.clip(x, -limit, limit),
}
_DEFAULT_PARAMETERS = {"elu": 1.0, "leaky_relu": 0.01, "clip": 1.0}
# The number of operands of each. All but the last have these names in NumPy, JAX and torch.
OPERATIONS = {"add": 2, "multiply": 2, "divide": 2, "maximum": 2, "sqrt": 1, "exp": 1, "sin": 1, "log_softmax": 1}


def freeze_arrays(owner: object, **shapes: tuple[int, ...]) -> None:
    """Make the named fields of a frozen dataclass finite float32 arrays of the given shapes, or refuse them."""
    for name, shape in shapes.items():
        with np.errstate(over="ignore"):
            array = np.array(getattr(owner, name), np.float32, order="C")
        label = f"{type(owner).__name__}.{name}"
        if array.shape != shape or array.size == 0:
            raise InputError(f"{label} has shape {array.shape}, which does not fit the rest of the layer.")
        if not np.isfinite(array).all():
            raise InputError(f"{label} holds NaN or infinite weights.")
        object.__setattr__(owner, name, array)


def whole_numbers(values: Sequence[int], least: float = -math.inf) -> tuple[int, ...]:
    """Convert the values to a tuple of Python integers. Refuse any below `least`."""
    if not all(isinstance(value, int | np.integer) and least <= value < 2**62 for value in values):
        raise InputError(f"Expected whole numbers of at least {least}, not {str(values)[:80]}.")
    return tuple(int(value) for value in values)


def convolved_sides(sides: Sequence[int], kernel: Sequence[int], stride: int) -> tuple[int, ...]:
    """Compute the height and width of the feature map that a convolution without padding gives."""
    return tuple((side - size) // stride + 1 for side, size in zip(sides, kernel, strict=True))


def _rows(matrix: Array) -> int:
    return int(np.shape(matrix)[0]) if np.ndim(matrix) else 0


@dataclass(frozen=True, eq=False)
class Dense:
    """Computes x @ weight + bias."""

    kind: ClassVar[str] = "dense"
    weight: Array  # [in, out]
    bias: Array  # [out]

    def __post_init__(self) -> None:
        outputs = np.size(self.bias)
        freeze_arrays(self, weight=(_rows(self.weight), outputs), bias=(outputs,))

    def __call__(self, x: Array) -> Array:
        y = x.dot(self.weight)
        y += self.bias
        return y


@dataclass(frozen=True, eq=False)
class Activation:
    """Applies one of ACTIVATIONS. `parameter` is elu's alpha, leaky_relu's slope or clip's limit."""

    kind: ClassVar[str] = "activation"
    function: str
    parameter: float | None = None

    def __post_init__(self) -> None:
        if self.function not in ACTIVATIONS:
            raise InputError(f"Unknown activation {self.function!r}.{did_you_mean(self.function, ACTIVATIONS)}")
        parameter = _DEFAULT_PARAMETERS.get(self.function) if self.parameter is None else float(self.parameter)
        object.__setattr__(self, "parameter", parameter)

    def __call__(self, x: Array) -> Array:
        return ACTIVATIONS[self.function](x, self.parameter or 0.0)


@dataclass(frozen=True, eq=False)
class Conv:
    """Convolves an image that lies flattened among the features, without padding, and applies an activation.

    It gives the other features, then its feature map as [height, width, channels]. So vectors and further images pass
    an encoder unchanged, and a network stays a list of layers. Several frames of an image are stacked as channels.
    """

    kind: ClassVar[str] = "conv"
    weight: Array  # [kernel height, kernel width, frames * channels, out]
    bias: Array  # [out]
    stride: int
    shape: tuple[int, ...]  # One frame's height, width and channels.
    starts: tuple[int, ...]  # Where each frame begins in the features, in rising order.
    channels_first: bool = False  # Whether a frame lies there as [channels, height, width].
    function: str = "relu"

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", whole_numbers(self.shape, 1))
        object.__setattr__(self, "starts", whole_numbers(self.starts, 0))
        object.__setattr__(self, "stride", whole_numbers([self.stride], 1)[0])
        object.__setattr__(self, "channels_first", bool(self.channels_first))
        if len(self.shape) != 3 or np.ndim(self.weight) != 4 or (np.diff(self.starts) < self.frame_size).any():
            raise InputError("A convolution needs a weight of four axes, and frames of three that do not overlap.")
        channels, outputs = len(self.starts) * self.shape[2], np.size(self.bias)
        freeze_arrays(self, weight=(*np.shape(self.weight)[:2], channels, outputs), bias=(outputs,))
        height, width, _ = self.output_shape
        if min(height, width) < 1:
            raise InputError(f"A kernel of {self.weight.shape[:2]} does not fit an image of {self.shape[:2]}.")
        if height * width * max(self.weight.size // outputs, outputs) > _MAX_VALUES:
            raise InputError(f"A convolution of {self.shape} would pass the limit of {_MAX_VALUES:,} values.")
        Activation(self.function)  # This refuses an unknown function.

    @property
    def activation(self) -> Activation:
        return Activation(self.function)

    @property
    def frame_size(self) -> int:
        return math.prod(self.shape)

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return (self.shape[2], *self.shape[:2]) if self.channels_first else self.shape

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (*convolved_sides(self.shape[:2], self.weight.shape[:2], self.stride), len(self.bias))

    @property
    def added_width(self) -> int:
        """Count how many more features the layer gives than it takes. This is usually negative."""
        return math.prod(self.output_shape) - len(self.starts) * self.frame_size

    def passed(self, width: int) -> list[slice]:
        """Find the slices of `width` features that are no part of the image, and so pass through unchanged."""
        ends = [start + self.frame_size for start in self.starts]
        return [slice(*pair) for pair in zip([0, *ends], [*self.starts, width], strict=True) if pair[0] < pair[1]]

    def image(self, x: Any) -> Any:
        """Cut the image out of NumPy or JAX features, as [batch, height, width, frames * channels]."""
        frames = [x[..., start : start + self.frame_size].reshape(-1, *self.stored_shape) for start in self.starts]
        frames = [frame.transpose(0, 2, 3, 1) for frame in frames] if self.channels_first else frames
        return x.__array_namespace__().concat(frames, axis=-1) if len(frames) > 1 else frames[0]

    def __call__(self, x: Array) -> Array:
        image = np.ascontiguousarray(self.image(x))
        (batch, height, width, channels), (rows, columns, _, outputs) = image.shape, self.weight.shape
        # Each row of a patch is contiguous in memory, and so copies far faster than its pixels one by one.
        image_rows = image.reshape(batch, height, width * channels)
        windows = sliding_window_view(image_rows, (rows, columns * channels), (1, 2))
        patches = windows[:, :: self.stride, :: self.stride * channels].reshape(-1, self.weight.size // outputs)
        y = patches.dot(self.weight.reshape(-1, outputs))
        y += self.bias
        feature_map = self.activation(y).reshape(*x.shape[:-1], math.prod(self.output_shape))
        return np.concatenate([*(x[..., part] for part in self.passed(x.shape[-1])), feature_map], -1)


@dataclass(frozen=True, eq=False)
class LayerNorm:
    """Computes (x - mean) / sqrt(variance + epsilon) * scale + bias, over the last axis."""

    kind: ClassVar[str] = "layer_norm"
    scale: Array  # [width]
    bias: Array  # [width]
    epsilon: float = 1e-5

    def __post_init__(self) -> None:
        freeze_arrays(self, scale=(np.size(self.bias),), bias=(np.size(self.bias),))
        object.__setattr__(self, "epsilon", float(self.epsilon))

    def __call__(self, x: Array) -> Array:
        x = x - x.mean(-1, keepdims=True)
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + self.epsilon) * self.scale + self.bias


@dataclass(frozen=True, eq=False)
class GRU:
    """Runs one step of a GRU, whose gates are in the order reset, update, new.

    The reset gate scales the hidden product after its bias is added.
    """

    kind: ClassVar[str] = "gru"
    input_weight: Array  # [in, 3 * width]
    hidden_weight: Array  # [width, 3 * width]
    input_bias: Array  # [3 * width]
    hidden_bias: Array  # [3 * width]

    def __post_init__(self) -> None:
        gates = 3 * self.width
        freeze_arrays(self, input_weight=(_rows(self.input_weight), gates), hidden_weight=(self.width, gates))
        freeze_arrays(self, input_bias=(gates,), hidden_bias=(gates,))

    @property
    def width(self) -> int:
        return _rows(self.hidden_weight)

    @property
    def state_size(self) -> int:
        return self.width

    def __call__(self, x: Array, state: Array) -> tuple[Array, Array]:
        n = self.width
        from_input = x.dot(self.input_weight) + self.input_bias
        from_hidden = state.dot(self.hidden_weight) + self.hidden_bias
        gates = _sigmoid(from_input[..., : 2 * n] + from_hidden[..., : 2 * n])
        reset, update = gates[..., :n], gates[..., n:]
        new = np.tanh(from_input[..., 2 * n :] + reset * from_hidden[..., 2 * n :])
        state = (1 - update) * new + update * state
        return state, state


@dataclass(frozen=True, eq=False)
class LSTM:
    """Runs one step of an LSTM, whose gates are in the order input, forget, candidate, output.

    The state is the hidden vector, then the cell.
    """

    kind: ClassVar[str] = "lstm"
    input_weight: Array  # [in, 4 * width]
    hidden_weight: Array  # [width, 4 * width]
    bias: Array  # [4 * width]

    def __post_init__(self) -> None:
        gates = 4 * self.width
        freeze_arrays(self, input_weight=(_rows(self.input_weight), gates), hidden_weight=(self.width, gates))
        freeze_arrays(self, bias=(gates,))

    @property
    def width(self) -> int:
        return _rows(self.hidden_weight)

    @property
    def state_size(self) -> int:
        return 2 * self.width

    def __call__(self, x: Array, state: Array) -> tuple[Array, Array]:
        n = self.width
        gates = x.dot(self.input_weight) + state[..., :n].dot(self.hidden_weight) + self.bias
        gate_values = _sigmoid(gates)
        cell = gate_values[..., n : 2 * n] * state[..., n:] + gate_values[..., :n] * np.tanh(gates[..., 2 * n : 3 * n])
        hidden = gate_values[..., 3 * n :] * np.tanh(cell)
        return hidden, np.concatenate([hidden, cell], -1)


@dataclass(frozen=True, eq=False)
class Select:
    """Gives the features at `columns`, in that order. A feature may be left out or repeated."""

    kind: ClassVar[str] = "select"
    columns: Array

    def __post_init__(self) -> None:
        columns = np.asarray(self.columns)
        is_list = columns.dtype.kind in "iu" and columns.ndim == 1 and columns.size
        if not (is_list and columns.min() >= 0 and columns.max() < _MAX_VALUES):
            raise InputError("Select.columns must be a list of positions.")
        object.__setattr__(self, "columns", columns.astype(np.int32))

    def __call__(self, x: Any) -> Any:
        return x.take(self.columns, axis=-1)


@dataclass(frozen=True, eq=False)
class Affine:
    """Computes x * scale + offset. Training leaves both as they are."""

    kind: ClassVar[str] = "affine"
    scale: Array  # [width]
    offset: Array  # [width]

    def __post_init__(self) -> None:
        freeze_arrays(self, scale=(np.size(self.scale),), offset=(np.size(self.scale),))

    def __call__(self, x: Any) -> Any:
        return x * self.scale + self.offset


@dataclass(frozen=True, eq=False)
class Clip:
    """Clips each feature to its own bounds. The largest float32 stands for no bound."""

    kind: ClassVar[str] = "clip"
    low: Array  # [width]
    high: Array  # [width]

    def __post_init__(self) -> None:
        freeze_arrays(self, low=(np.size(self.low),), high=(np.size(self.low),))
        if (self.low > self.high).any():
            raise InputError("A clip needs bounds with low <= high.")

    def __call__(self, x: Any) -> Any:
        return x.clip(self.low, self.high)


@dataclass(frozen=True, eq=False)
class Operation:
    """Applies one of OPERATIONS. Where it has two operands, they are the features' first and second half."""

    kind: ClassVar[str] = "operation"
    function: str

    def __post_init__(self) -> None:
        if self.function not in OPERATIONS:
            raise InputError(f"Unknown operation {self.function!r}.")

    @property
    def operands(self) -> int:
        return OPERATIONS[self.function]

    def __call__(self, x: Any) -> Any:
        library, half = x.__array_namespace__(), x.shape[-1] // 2
        if self.function == "log_softmax":
            x = x - x.max(-1, keepdims=True)
            return x - library.log(library.exp(x).sum(-1, keepdims=True))
        with np.errstate(all="ignore"):  # The policy refuses a result that is not finite.
            return getattr(library, self.function)(*([x] if self.operands == 1 else [x[..., :half], x[..., half:]]))


@dataclass(frozen=True, eq=False)
class Branch:
    """Gives the features, and after them what its own layers make of them.

    With `Select` to pick from the result, this makes a list of layers express any network without a cycle.
    """

    kind: ClassVar[str] = "branch"
    layers: tuple["Layer", ...]

    @cached_property
    def state_size(self) -> int:
        return state_size(self.layers)

    def __call__(self, x: Array, state: Array) -> tuple[Array, Array]:
        y, state = run_layers(self.layers, x, state)
        return np.concatenate([x, y], -1), state


@dataclass(frozen=True, eq=False)
class Loop:
    """Applies its own layers to the features followed by its state. Their last outputs are the next state.

    It gives their other outputs. This expresses any memory that is no plain GRU or LSTM.
    """

    kind: ClassVar[str] = "loop"
    layers: tuple["Layer", ...]
    state_size: int

    def __post_init__(self) -> None:
        if whole_numbers([self.state_size], 1)[0] > _MAX_VALUES or state_size(self.layers):
            raise InputError(f"A loop holds at most {_MAX_VALUES:,} values, and no layer with a state of its own.")

    def __call__(self, x: Array, state: Array) -> tuple[Array, Array]:
        y, _ = run_layers(self.layers, np.concatenate([x, state], -1), state[..., :0])
        return y[..., : -self.state_size], y[..., -self.state_size :]


Layer = Dense | Activation | Conv | LayerNorm | GRU | LSTM | Select | Affine | Clip | Operation | Branch | Loop
Recurrent = (GRU, LSTM)
Nested = (Branch, Loop)
Fixed = (Select, Affine, Clip, Operation)  # These have nothing to train, and take JAX's arrays too.
LAYER_KINDS: dict[str, type[Layer]] = {layer.kind: layer for layer in get_args(Layer)}
_TAKES_STATE = (GRU, LSTM, Branch, Loop)


def all_layers(layers: Sequence[Layer]) -> Iterator[Layer]:
    """Yield each layer, and after a branch or a loop the layers inside it."""
    for layer in layers:
        yield layer
        if isinstance(layer, Nested):
            yield from all_layers(layer.layers)


def state_size(layers: Sequence[Layer]) -> int:
    """Count the values of the layers' hidden states."""
    return sum(layer.state_size for layer in layers if isinstance(layer, _TAKES_STATE))


def output_width(layers: Sequence[Layer], width: int) -> int:
    """Compute how many values the layers give for `width` features. Refuse layers that do not fit together."""
    for index, layer in enumerate(layers):
        takes, gives = _sizes(layer, width)
        if takes != width:
            raise InputError(f"Layer {index} ({layer.kind}) takes {takes} values, but it is given {width}.")
        if isinstance(layer, Nested) and not 0 < gives <= _MAX_VALUES:
            raise InputError(f"Layer {index} ({layer.kind}) gives {gives:,} values, not 1 to {_MAX_VALUES:,}.")
        width = gives
    return width


def _sizes(layer: Layer, width: int) -> tuple[int, int]:
    """Count the values that a layer takes, which is `width` if that fits, and those that it then gives."""
    match layer:
        case Activation():
            return width, width
        case Dense():
            return len(layer.weight), len(layer.bias)
        case Conv():
            return max(width, layer.starts[-1] + layer.frame_size), width + layer.added_width
        case LayerNorm() | Affine():
            return len(layer.scale), len(layer.scale)
        case Clip():
            return len(layer.low), len(layer.low)
        case GRU() | LSTM():
            return len(layer.input_weight), layer.width
        case Select():
            return max(width, int(layer.columns.max()) + 1), len(layer.columns)
        case Operation():
            return width + width % layer.operands, width // layer.operands
        case Branch():
            return width, width + output_width(layer.layers, width)
        case Loop():
            return width, output_width(layer.layers, width + layer.state_size) - layer.state_size
    assert_never(layer)


def run_layers(layers: tuple[Layer, ...], x: Array, state: Array) -> tuple[Array, Array]:
    """Apply the layers. `state` is the recurrent layers' states side by side: [..., state size]."""
    states, start = [], 0
    for layer in layers:
        if isinstance(layer, _TAKES_STATE):
            x, new = layer(x, state[..., start : start + layer.state_size])
            states.append(new)
            start += layer.state_size
        else:
            x = layer(x)
    return x, np.concatenate(states, -1) if states else state
