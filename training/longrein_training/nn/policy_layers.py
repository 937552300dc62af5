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
    stack, params = [], {}
    for index, layer in enumerate(layers):
        form = _FORMS[type(layer)]
        shared = {name: getattr(layer, name) for name in form.attributes}
        stack.append(form.module(**shared, **form.arguments(layer)))
        if form.params:
            params[f"layers_{index}"] = {ours: getattr(layer, theirs) for ours, theirs in form.params.items()}
    return Network(tuple(stack)), params


def to_policy_layers(network: Network, params: Params) -> tuple[file.Layer, ...]:
    """Give a network as the policy file's layers, which hold copies of the parameters on the host."""
    layers = []
    for index, module in enumerate(network.layers):
        kind = _KINDS[type(module)]
        form = _FORMS[kind]
        shared = {name: getattr(module, name) for name in form.attributes}
        arrays = {theirs: params[f"layers_{index}"][ours] for ours, theirs in form.params.items()}
        try:
            layers.append(kind(**shared, **arrays))
        except InputError as error:  # A layer refuses weights that are not finite.
            raise DivergedError(str(error)) from None
    return tuple(layers)


def refresh_policy_layers(layers: Sequence[file.Layer], params: Params) -> None:
    """Overwrite the weights of layers from `to_policy_layers`, which costs far less than making them anew."""
    for index, layer in enumerate(layers):
        for ours, theirs in _FORMS[type(layer)].params.items():
            weights = getattr(layer, theirs)
            weights[...] = params[f"layers_{index}"][ours]
            if not math.isfinite(np.vdot(weights, weights)):
                raise DivergedError(f"Layer {index} of the actor holds NaN or huge weights.")
