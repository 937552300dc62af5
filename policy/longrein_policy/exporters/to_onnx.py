"""Export a policy as an ONNX graph of basic operators, which small runtimes have too."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, assert_never

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

from longrein_policy.exporters.signature import (
    FIXED,
    GUARD,
    METADATA_KEY,
    check_graph,
    example,
    invalid_action,
    metadata,
    names,
    one_hot_table,
)
from longrein_policy.heads import BoxHead, Head
from longrein_policy.inputs import Input
from longrein_policy.layers import (
    GRU,
    LSTM,
    Activation,
    Affine,
    Branch,
    Clip,
    Conv,
    Dense,
    Layer,
    LayerNorm,
    Loop,
    Operation,
    Select,
    output_width,
    state_size,
)
from longrein_policy.policy import Policy

_OPSET, _IR_VERSION = 17, 8  # Opset 17 is the first with LayerNormalization.


class Builder:
    """Builds a graph: each call adds an operator, and returns the name of its result.

    Arguments that are not names become constants.
    """

    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def __call__(self, operator: str, *arguments: Any, output: str = "", **attributes: Any) -> str:
        inputs = [value if isinstance(value, str) else self._constant(value) for value in arguments]
        output = output or f"/{operator}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [output], **attributes))
        return output

    def _constant(self, value: Any) -> str:
        name = f"/constant_{len(self.constants)}"
        array = np.array(value, np.float32) if isinstance(value, float) else np.asarray(value)
        self.constants.append(numpy_helper.from_array(array, name))
        return name

    def columns(self, x: str, start: int, count: int) -> str:
        return self("Slice", x, [start], [start + count], [1])

    def fixed(self, operator: str, x: str, array: Any, **attributes: Any) -> str:
        """Add an operator whose constant is a layer's array. Its name lets an importer find that."""
        return self(operator, x, array, name=f"{FIXED}_{len(self.nodes)}", **attributes)

    def cast(self, x: str, dtype: Any) -> str:
        return self("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


def _gelu(g: Builder, x: str, gate: str) -> str:
    return g("Mul", g("Mul", x, 0.5), g("Add", gate, 1.0))


def _gelu_tanh(g: Builder, x: str, _: float) -> str:
    inner = g("Add", x, g("Mul", g("Mul", g("Mul", x, x), x), 0.044715))
    return _gelu(g, x, g("Tanh", g("Mul", inner, math.sqrt(2 / math.pi))))


_ACTIVATIONS: dict[str, Callable[[Builder, str, float], str]] = {
    "tanh": lambda g, x, _: g("Tanh", x),
    "relu": lambda g, x, _: g("Relu", x),
    "sigmoid": lambda g, x, _: g("Sigmoid", x),
    "swish": lambda g, x, _: g("Mul", x, g("Sigmoid", x)),
    "softplus": lambda g, x, _: g("Softplus", x),
    "softsign": lambda g, x, _: g("Softsign", x),
    "mish": lambda g, x, _: g("Mul", x, g("Tanh", g("Softplus", x))),
    "selu": lambda g, x, _: g("Selu", x),
    "gelu": lambda g, x, _: _gelu(g, x, g("Erf", g("Div", x, math.sqrt(2)))),
    "gelu_tanh": _gelu_tanh,
    "elu": lambda g, x, alpha: g("Elu", x, alpha=alpha),
    "leaky_relu": lambda g, x, slope: g("LeakyRelu", x, alpha=slope),
    "clip": lambda g, x, limit: g("Clip", x, -limit, limit),
}
_OPERATIONS = {
    "add": "Add",
    "multiply": "Mul",
    "divide": "Div",
    "maximum": "Max",
    "sqrt": "Sqrt",
    "exp": "Exp",
    "sin": "Sin",
    "log_softmax": "LogSoftmax",
}


def to_bytes(policy: Policy) -> bytes:
    inputs, outputs = names(policy)
    g = Builder()
    features = [_features(g, spec) for spec in policy.inputs]
    x = g("Concat", *features, axis=1)
    past: list[str] = []
    if policy.history > 1:
        x, *past = _stack_history(g, policy, x, inputs[-1])
    x, states = network(g, policy, x, inputs[-1])
    action, is_usable = guarded_action(g, policy, x, [*features, *inputs[len(features) :]], features)
    g("Reshape", action, [-1, *policy.head.shape], output=outputs[0])
    if policy.state_size:
        g("Where", is_usable, g("Concat", *states, *past, axis=1), inputs[-1], name=f"{GUARD}_state", output=outputs[1])

    given = example(policy, 1)
    taken = [np.zeros((1, *policy.head.shape), invalid_action(policy.head).dtype), *given[len(policy.inputs) :]]
    ends = dict(zip(inputs, given, strict=True)), dict(zip(outputs, taken, strict=True))
    data = serialized(g, *ends, batch="batch", properties={METADATA_KEY: metadata(policy)})

    session = session_for(data)
    check_graph(policy, lambda arrays: session.run(None, dict(zip(inputs, arrays, strict=True))), "ONNX Runtime")
    return data


def session_for(model: bytes, optimizes: bool = True) -> Any:
    """Open a model in ONNX Runtime on one CPU thread, since more would only spin between a few small calls."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if not optimizes:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"], enable_fallback=False)


def network(g: Builder, policy: Policy, x: str, state: str) -> tuple[str, list[str]]:
    """Add the normaliser and the layers, for the stacked features `x`. Return their output and their next states."""
    if normalizer := policy.normalizer:
        x = g("Div", g("Sub", x, normalizer.mean), normalizer.std)
        x = g("Clip", x, -normalizer.clip, normalizer.clip) if normalizer.clip else x
    return _layers(g, policy.layers, x, policy.history * policy.feature_width, state, 0)


def guarded_action(g: Builder, policy: Policy, x: str, given: list[str], features: list[str]) -> tuple[str, str]:
    """Add the head, and return the flat action and whether it is usable.

    It is not if `x` or any of `given` is not finite, or if a discrete input's `features` have no category.
    """
    is_usable, invalid = _is_usable(g, policy, features, [x, *given]), invalid_action(policy.head)
    wide = np.promote_types(invalid.dtype, np.float32) if invalid.dtype.kind == "f" else np.int64  # For `Where`.
    action = g.cast(_action(g, policy.head, x), wide)
    return g.cast(g("Where", is_usable, action, invalid.astype(wide), name=f"{GUARD}_action"), invalid.dtype), is_usable


def serialized(
    g: Builder, inputs: Mapping[str, Any], outputs: Mapping[str, Any], *, batch: str | int, properties: dict[str, str]
) -> bytes:
    """Make the model. Its inputs and outputs have the types and shapes of these arrays, with `batch` rows."""
    declared = (
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), [batch, *array.shape[1:]])
            for name, array in arrays.items()
        ]
        for arrays in (inputs, outputs)
    )
    graph = helper.make_graph(g.nodes, "policy", next(declared), next(declared), g.constants)
    opsets = [helper.make_opsetid("", _OPSET)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="longrein")
    helper.set_model_props(model, properties)
    return bytes(model.SerializeToString())


def _layers(g: Builder, layers: Sequence[Layer], x: str, width: int, state: str, start: int) -> tuple[str, list[str]]:
    """Add layers whose states lie in `state` from `start` on. Return their output and their next states."""
    states = []
    for layer in layers:
        match layer:
            case Dense():
                x = g("Gemm", x, layer.weight, layer.bias)
            case Activation():
                x = _ACTIVATIONS[layer.function](g, x, layer.parameter or 0.0)
            case Conv():
                x = _conv(g, layer, x, width)
            case LayerNorm():
                x = g("LayerNormalization", x, layer.scale, layer.bias, epsilon=layer.epsilon)
            case Select():
                x = g.fixed("Gather", x, layer.columns, axis=1)
            case Affine():
                x = g.fixed("Add", g.fixed("Mul", x, layer.scale), layer.offset)
            case Clip():
                x = g.fixed("Min", g.fixed("Max", x, layer.low), layer.high)
            case Operation():
                size = width // layer.operands
                x = g(_OPERATIONS[layer.function], *(g.columns(x, at, size) for at in range(0, width, size)))
            case GRU() | LSTM():
                own = g.columns(state, start, layer.state_size)
                x, own = _gru(g, layer, x, own) if isinstance(layer, GRU) else _lstm(g, layer, x, own)
                states.append(own)
            case Branch():
                y, inner = _layers(g, layer.layers, x, width, state, start)
                x = g("Concat", x, y, axis=1)
                states += inner
            case Loop():
                size, gives = layer.state_size, output_width([layer], width)
                y, _ = _layers(
                    g, layer.layers, g("Concat", x, g.columns(state, start, size), axis=1), width + size, "", 0
                )
                x = g.columns(y, 0, gives)
                states.append(g.columns(y, gives, size))
            case _:
                assert_never(layer)
        width, start = output_width([layer], width), start + state_size([layer])
    return x, states


def _features(g: Builder, spec: Input) -> str:
    flat = g("Reshape", spec.name, [-1, spec.size])
    if not spec.categories:
        return flat
    elements, values = one_hot_table(spec)
    return g.cast(g("Equal", g("Gather", flat, elements, axis=1), values), np.float32)


def _is_usable(g: Builder, policy: Policy, features: list[str], numbers: list[str]) -> str:
    """Test each row for finite values and known categories, since Clip, Relu, Max and ArgMax may all swallow a NaN."""
    magnitudes = g("Abs", g("Concat", *numbers, axis=1))
    checks = [g("Less", magnitudes, math.inf)]
    for spec, one_hot in zip(policy.inputs, features, strict=False):
        if spec.categories:
            checks.append(g("Greater", g("ReduceSum", one_hot, [1]), spec.size - 0.5))
    passed = g("Concat", *(g.cast(check, np.float32) for check in checks), axis=1)
    return g.cast(g("ReduceMin", passed, axes=[1]), np.bool_)


def _stack_history(g: Builder, policy: Policy, features: str, state: str) -> tuple[str, str, str]:
    """Return the stacked history, then the next state's earlier observations and its flag."""
    size = (policy.history - 1) * policy.feature_width
    has_begun = g.cast(g.columns(state, policy.state_size - 1, 1), np.bool_)
    repeated = g("Tile", features, [1, policy.history - 1])
    earlier = g("Where", has_begun, g.columns(state, policy.hidden_size, size), repeated)
    stacked = g("Concat", earlier, features, axis=1)
    return stacked, g.columns(stacked, policy.feature_width, size), g.cast(g("Or", has_begun, True), np.float32)


def _conv(g: Builder, layer: Conv, x: str, width: int) -> str:
    frames = [g("Reshape", g.columns(x, start, layer.frame_size), [-1, *layer.stored_shape]) for start in layer.starts]
    frames = frames if layer.channels_first else [g("Transpose", frame, perm=[0, 3, 1, 2]) for frame in frames]
    weight = layer.weight.transpose(3, 2, 0, 1)
    y = g("Conv", g("Concat", *frames, axis=1), weight, layer.bias, strides=[layer.stride] * 2)
    y = _ACTIVATIONS[layer.function](g, y, layer.activation.parameter or 0.0)
    feature_map = g("Flatten", g("Transpose", y, perm=[0, 2, 3, 1]))
    passed = (g.columns(x, part.start, part.stop - part.start) for part in layer.passed(width))
    return g("Concat", *passed, feature_map, axis=1)


def _gru(g: Builder, layer: GRU, x: str, state: str) -> tuple[str, str]:
    n = layer.width
    from_input = g("Gemm", x, layer.input_weight, layer.input_bias)
    from_hidden = g("Gemm", state, layer.hidden_weight, layer.hidden_bias)
    gates = g("Sigmoid", g("Add", from_input, from_hidden))
    reset_hidden = g("Mul", g.columns(gates, 0, n), g.columns(from_hidden, 2 * n, n))
    new = g("Tanh", g("Add", g.columns(from_input, 2 * n, n), reset_hidden))
    state = g("Add", new, g("Mul", g.columns(gates, n, n), g("Sub", state, new)))
    return state, state


def _lstm(g: Builder, layer: LSTM, x: str, state: str) -> tuple[str, str]:
    n = layer.width
    from_hidden = g("MatMul", g.columns(state, 0, n), layer.hidden_weight)
    gates = g("Add", g("Gemm", x, layer.input_weight, layer.bias), from_hidden)
    input_gate, forget_gate, output_gate = (g("Sigmoid", g.columns(gates, part * n, n)) for part in (0, 1, 3))
    candidate = g("Tanh", g.columns(gates, 2 * n, n))
    cell = g("Add", g("Mul", forget_gate, g.columns(state, n, n)), g("Mul", input_gate, candidate))
    hidden = g("Mul", output_gate, g("Tanh", cell))
    return hidden, g("Concat", hidden, cell, axis=1)


def _action(g: Builder, head: Head, x: str) -> str:
    if not isinstance(head, BoxHead):
        positions = (g("ArgMax", g.columns(x, block.start, block.stop - block.start), axis=1) for block in head.blocks)
        return g("Add", g("Concat", *positions, axis=1), head.start)
    # Many runtimes lack float64, so only an action of that type uses it: its bounds must hold exactly.
    dtype = np.float64 if head.dtype == "float64" else np.float32
    scale, offset, low, high = (array.astype(dtype).ravel() for array in (*head.affine, head.low, head.high))
    x = g.cast(g("Tanh", x) if head.squash == "tanh" else x, dtype)
    x = g("Min", g("Max", g("Add", g("Mul", x, scale), offset), low), high)
    return x if np.dtype(head.dtype).kind == "f" else g("Round", x)
