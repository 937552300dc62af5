"""The closed list of layers that a policy is made of, and their NumPy maths."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, assert_never

import numpy as np
from numpy.typing import NDArray

from longrein_policy.shared.errors import InputError, did_you_mean

Array = NDArray[Any]

_erf = np.vectorize(math.erf, otypes=[np.float32])
_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772


def _sigmoid(x: Array) -> Array:
    return 0.5 * np.tanh(0.5 * x) + 0.5  # Unlike 1 / (1 + exp(-x)), this cannot overflow.


def _elu(x: Array, alpha: float) -> Array:
    return np.maximum(x, 0) + alpha * np.expm1(np.minimum(x, 0))  # Several times faster than np.where.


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


def _rows(matrix: Array) -> int:
    return int(np.shape(matrix)[0]) if np.ndim(matrix) else 0


@dataclass(frozen=True, eq=False)
class Dense:
    """x @ weight + bias."""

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
    """One of ACTIVATIONS. `parameter` is elu's alpha, leaky_relu's slope or clip's limit."""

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
class LayerNorm:
    """(x - mean) / sqrt(variance + epsilon) * scale + bias, over the last axis."""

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
    """Gates in the order reset, update, new. The reset gate scales the hidden product after its bias is added."""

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
    """Gates in the order input, forget, candidate, output. The state is the hidden vector, then the cell."""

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


Layer = Dense | Activation | LayerNorm | GRU | LSTM
Recurrent = (GRU, LSTM)
LAYER_KINDS: dict[str, type[Layer]] = {layer.kind: layer for layer in (Dense, Activation, LayerNorm, GRU, LSTM)}


def output_width(layers: tuple[Layer, ...], width: int) -> int:
    """The width that `width` features have after the layers. Refuses layers that do not fit together."""
    for index, layer in enumerate(layers):
        if isinstance(layer, Activation):
            continue
        if isinstance(layer, Dense):
            takes, gives = layer.weight.shape
        elif isinstance(layer, LayerNorm):
            takes = gives = len(layer.scale)
        elif isinstance(layer, Recurrent):
            takes, gives = len(layer.input_weight), layer.width
        else:
            assert_never(layer)
        if takes != width:
            raise InputError(f"Layer {index} ({layer.kind}) takes {takes} values, but it is given {width}.")
        width = gives
    return width


def run_layers(layers: tuple[Layer, ...], x: Array, state: Array) -> tuple[Array, Array]:
    """Apply the layers. `state` is the recurrent layers' states side by side: [..., state size]."""
    states, start = [], 0
    for layer in layers:
        if isinstance(layer, Recurrent):
            x, new = layer(x, state[..., start : start + layer.state_size])
            states.append(new)
            start += layer.state_size
        else:
            x = layer(x)
    return x, np.concatenate(states, -1) if states else state
