"""The one mapping between the policy file's layers and Flax modules with their parameters."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import numpy as np

from longrein_base.errors import DivergedError, InputError
from longrein_policy import layers as file
from longrein_training.nn import modules
from longrein_training.nn.modules import Network, Params


@dataclass(frozen=True)
class _FlaxForm:
    module: type[nn.Module]
    params: Mapping[str, str]  # The file's name for each of the module's parameters.
    attributes: tuple[str, ...] = ()  # Those that the layer and the module share.
    arguments: Callable[[Any], dict[str, Any]] = lambda layer: {}  # The module's others, from the layer.


_KERNELS = {"input_kernel": "input_weight", "hidden_kernel": "hidden_weight"}
_FORMS: dict[type[file.Layer], _FlaxForm] = {
    file.Dense: _FlaxForm(
        nn.Dense, {"kernel": "weight", "bias": "bias"}, arguments=lambda layer: {"features": len(layer.bias)}
    ),
    file.Activation: _FlaxForm(modules.Activation, {}, ("function", "parameter")),
    file.Conv: _FlaxForm(
        modules.Conv,
        {"kernel": "weight", "bias": "bias"},
        ("stride", "shape", "starts", "channels_first", "function"),
        lambda layer: {"kernel_shape": layer.weight.shape},
    ),
    file.LayerNorm: _FlaxForm(
        nn.LayerNorm, {"scale": "scale", "bias": "bias"}, ("epsilon",), lambda layer: {"use_fast_variance": False}
    ),
    file.GRU: _FlaxForm(
        modules.GRU,
        _KERNELS | {"input_bias": "input_bias", "hidden_bias": "hidden_bias"},
        arguments=lambda layer: {"width": layer.width},
    ),
    file.LSTM: _FlaxForm(modules.LSTM, _KERNELS | {"bias": "bias"}, arguments=lambda layer: {"width": layer.width}),
}
_KINDS = {form.module: kind for kind, form in _FORMS.items()}


def from_policy_layers(layers: Sequence[file.Layer]) -> tuple[Network, Params]:
    converted = [_module(layer) for layer in layers]
    params = {f"layers_{index}": own for index, (_, own) in enumerate(converted) if own}
    return Network(tuple(module for module, _ in converted)), params


def _module(layer: file.Layer) -> tuple[nn.Module, Params]:
    if isinstance(layer, file.Fixed):
        return modules.Fixed(layer), {}
    if isinstance(layer, file.Nested):
        network, inner = from_policy_layers(layer.layers)
        module = modules.Branch(network) if isinstance(layer, file.Branch) else modules.Loop(network, layer.state_size)
        return module, {"network": inner} if inner else {}
    form = _FORMS[type(layer)]
    shared = {name: getattr(layer, name) for name in form.attributes}
    params = {ours: getattr(layer, theirs) for ours, theirs in form.params.items()}
    return form.module(**shared, **form.arguments(layer)), params


def to_policy_layers(network: Network, params: Params) -> tuple[file.Layer, ...]:
    """Give a network as the policy file's layers, which hold copies of the parameters on the host."""
    return tuple(_layer(module, params.get(f"layers_{index}", {})) for index, module in enumerate(network.layers))


def _layer(module: nn.Module, params: Params) -> file.Layer:
    if isinstance(module, modules.Fixed):
        return module.layer
    if isinstance(module, modules.Branch | modules.Loop):
        inner = to_policy_layers(module.network, params.get("network", {}))
        return file.Branch(inner) if isinstance(module, modules.Branch) else file.Loop(inner, module.state_size)
    kind = _KINDS[type(module)]
    shared = {name: getattr(module, name) for name in _FORMS[kind].attributes}
    arrays = {theirs: params[ours] for ours, theirs in _FORMS[kind].params.items()}
    try:
        return kind(**shared, **arrays)
    except InputError as error:  # A layer refuses weights that are not finite.
        raise DivergedError(str(error)) from None


def refresh_policy_layers(layers: Sequence[file.Layer], params: Params) -> None:
    """Overwrite the weights of layers from `to_policy_layers`, which costs far less than making them anew."""
    for index, layer in enumerate(layers):
        if not (own := params.get(f"layers_{index}")):
            continue
        if isinstance(layer, file.Nested):
            refresh_policy_layers(layer.layers, own["network"])
            continue
        for ours, theirs in _FORMS[type(layer)].params.items():
            weights = getattr(layer, theirs)
            weights[...] = own[ours]
            if not math.isfinite(np.vdot(weights, weights)):
                raise DivergedError(f"Layer {index} of the actor holds NaN or huge weights.")
