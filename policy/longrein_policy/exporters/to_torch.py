"""Export a policy as a `torch.export` program, which loads with torch alone."""

import inspect
import io
import keyword
import re
from collections.abc import Callable, Sequence
from typing import Any, assert_never

import numpy as np
import torch
from torch.nn import functional

from longrein_base.arrays import Array
from longrein_policy.exporters.signature import check_graph, example, invalid_action, metadata, names, one_hot_table
from longrein_policy.heads import BoxHead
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
    state_size,
)
from longrein_policy.policy import Policy

Tensor = Any
_ACTIVATIONS: dict[str, Callable[[Tensor, float], Tensor]] = {
    "tanh": lambda x, _: x.tanh(),
    "relu": lambda x, _: x.relu(),
    "sigmoid": lambda x, _: x.sigmoid(),
    "swish": lambda x, _: functional.silu(x),
    "softplus": lambda x, _: functional.softplus(x),
    "softsign": lambda x, _: functional.softsign(x),
    "mish": lambda x, _: functional.mish(x),
    "selu": lambda x, _: functional.selu(x),
    "gelu": lambda x, _: functional.gelu(x),
    "gelu_tanh": lambda x, _: functional.gelu(x, approximate="tanh"),
    "elu": functional.elu,
    "leaky_relu": functional.leaky_relu,
    "clip": lambda x, limit: x.clamp(-limit, limit),
}


def to_bytes(policy: Policy) -> bytes:
    module = _module(policy)
    arguments = tuple(map(torch.from_numpy, example(policy, 2)))
    batch = torch.export.Dim("batch")
    program = torch.export.export(module, arguments, dynamic_shapes=tuple({0: batch} for _ in arguments))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds this machine's paths.
    file = io.BytesIO()
    torch.export.save(program, file, extra_files={"longrein.json": metadata(policy)})

    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()

    def run(arrays: list[Array]) -> list[Array]:
        outputs = loaded(*map(torch.from_numpy, arrays))
        return [output.numpy() for output in (outputs if policy.state_size else [outputs])]

    check_graph(policy, run, "torch")
    return file.getvalue()


def _module(policy: Policy) -> Any:
    class Module(torch.nn.Module):
        def forward(self, *inputs: Tensor) -> Any:
            return _forward(policy, inputs)

    # torch.export names a program's inputs after the parameters of `forward`.
    labels = [re.sub(r"\W|^(?=\d)", "_", name, flags=re.ASCII) for name in names(policy)[0]]
    if len(set(labels)) < len(labels) or any(keyword.iskeyword(label) or label == "self" for label in labels):
        labels = [f"{label}_{index}" for index, label in enumerate(labels)]
    parameters = [inspect.Parameter(label, inspect.Parameter.POSITIONAL_OR_KEYWORD) for label in ("self", *labels)]
    Module.forward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return Module()


def _forward(policy: Policy, inputs: tuple[Tensor, ...]) -> Any:
    features = [_features(spec, value) for spec, value in zip(policy.inputs, inputs, strict=False)]
    x = torch.cat(features, 1)
    past = []
    if policy.history > 1:
        earlier, flag = inputs[-1][:, policy.hidden_size : -1], inputs[-1][:, -1:]
        x = torch.cat([torch.where(flag != 0, earlier, x.repeat(1, policy.history - 1)), x], 1)
        past = [x[:, policy.feature_width :], torch.ones_like(flag)]
    if normalizer := policy.normalizer:
        x = (x - torch.tensor(normalizer.mean)) / torch.tensor(normalizer.std)
        x = x.clamp(-normalizer.clip, normalizer.clip) if normalizer.clip else x
    x, states = _layers(policy.layers, x, inputs[-1])
    head, is_usable = policy.head, _is_usable(policy, features, [x, *inputs[len(features) :]])
    if isinstance(head, BoxHead):
        dtype = np.float64 if head.dtype == "float64" else np.float32
        scale, offset, low, high = (torch.tensor(a.astype(dtype).ravel()) for a in (*head.affine, head.low, head.high))
        x = ((x.tanh() if head.squash == "tanh" else x) * scale + offset).clamp(low, high)
        x = x if np.dtype(head.dtype).kind == "f" else x.round()
    else:
        x = torch.stack([x[:, block].argmax(1) for block in head.blocks], 1) + torch.tensor(head.start)
    invalid = torch.tensor(invalid_action(head))
    action = torch.where(is_usable, x.to(invalid.dtype), invalid).reshape(-1, *head.shape)
    if not policy.state_size:
        return action
    return action, torch.where(is_usable, torch.cat([*states, *past], 1), inputs[-1])


def _layers(layers: Sequence[Layer], x: Tensor, state: Tensor) -> tuple[Tensor, list[Tensor]]:
    """Apply layers whose states lie at the start of `state`. Return their output and their next states."""
    states, start = [], 0
    for layer in layers:
        weights = {name: torch.tensor(value) for name, value in vars(layer).items() if isinstance(value, np.ndarray)}
        size = state_size([layer])
        own, start = state[:, start : start + size] if size else None, start + size
        match layer:
            case Dense():
                x = x @ weights["weight"] + weights["bias"]
            case Activation():
                x = _ACTIVATIONS[layer.function](x, layer.parameter or 0.0)
            case Conv():
                x = _conv(layer, x, weights["weight"], weights["bias"])
            case LayerNorm():
                x = functional.layer_norm(x, layer.scale.shape, weights["scale"], weights["bias"], layer.epsilon)
            case Select():
                x = x.index_select(1, weights["columns"])
            case Affine():
                x = x * weights["scale"] + weights["offset"]
            case Clip():
                x = x.clamp(weights["low"], weights["high"])
            case Operation("log_softmax"):
                x = x.log_softmax(1)
            case Operation():
                x = getattr(torch, layer.function)(*x.chunk(layer.operands, 1))
            case GRU() | LSTM():
                x, own = (_gru if isinstance(layer, GRU) else _lstm)(x, own, weights)
                states.append(own)
            case Branch():
                y, inner = _layers(layer.layers, x, own)
                x = torch.cat([x, y], 1)
                states += inner
            case Loop():
                y, _ = _layers(layer.layers, torch.cat([x, own], 1), None)
                x = y[:, :-size]
                states.append(y[:, -size:])
            case _:
                assert_never(layer)
    return x, states


def _is_usable(policy: Policy, features: list[Tensor], others: list[Tensor]) -> Tensor:
    """Test each row for finite values and known categories, since a clip or an argmax would hide a bad value."""
    is_usable = torch.cat([*features, *others], 1).isfinite().all(1, keepdim=True)
    for spec, one_hot in zip(policy.inputs, features, strict=True):
        if spec.categories:
            is_usable = is_usable & (one_hot.sum(1, keepdim=True) == spec.size)
    return is_usable


def _features(spec: Input, value: Tensor) -> Tensor:
    flat = value.reshape(-1, spec.size)
    if not spec.categories:
        return flat
    elements, values = map(torch.tensor, one_hot_table(spec))
    return (flat[:, elements] == values).float()


def _conv(layer: Conv, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    frames = [x[:, start : start + layer.frame_size].reshape(-1, *layer.stored_shape) for start in layer.starts]
    image = torch.cat([frame if layer.channels_first else frame.permute(0, 3, 1, 2) for frame in frames], 1)
    y = functional.conv2d(image, weight.permute(3, 2, 0, 1), bias, layer.stride)
    y = _ACTIVATIONS[layer.function](y, layer.activation.parameter or 0.0)
    return torch.cat([*(x[:, part] for part in layer.passed(x.shape[1])), y.permute(0, 2, 3, 1).flatten(1)], 1)


def _gru(x: Tensor, state: Tensor, weights: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    input_reset, input_update, input_new = (x @ weights["input_weight"] + weights["input_bias"]).chunk(3, 1)
    hidden_reset, hidden_update, hidden_new = (state @ weights["hidden_weight"] + weights["hidden_bias"]).chunk(3, 1)
    new = (input_new + (input_reset + hidden_reset).sigmoid() * hidden_new).tanh()
    state = new + (input_update + hidden_update).sigmoid() * (state - new)
    return state, state


def _lstm(x: Tensor, state: Tensor, weights: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    hidden, cell = state.chunk(2, 1)
    gates = x @ weights["input_weight"] + hidden @ weights["hidden_weight"] + weights["bias"]
    input_gate, forget_gate, new, output_gate = gates.chunk(4, 1)
    cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * new.tanh()
    hidden = output_gate.sigmoid() * cell.tanh()
    return hidden, torch.cat([hidden, cell], 1)
