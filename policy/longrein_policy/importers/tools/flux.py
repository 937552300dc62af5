"""Import Flux and ReinforcementLearning.jl: Chains anywhere in a BSON file."""

import re
from typing import Any

import numpy as np

from longrein_base.arrays import Array
from longrein_policy.importers.activations import activation_layers, is_activation
from longrein_policy.importers.actor import Actor
from longrein_policy.importers.conversion import Conversion
from longrein_policy.importers.readers.bson import CLOSURE
from longrein_policy.importers.readers.trees import Instance, kind_of, walk
from longrein_policy.layers import Activation, Dense, Layer

TOOL = "Flux"
_NETWORKS = ("Chain", "ActorCritic", "GaussianNetwork", "CategoricalNetwork")
_WRAPPERS = ("ActorCritic", "CategoricalNetwork", "NeuralNetworkApproximator", "Approximator", "FluxApproximator")
_NO_EFFECT = ("Dropout", "AlphaDropout", "#vec", "#flatten", "#identity")


def recognises(tree: Any) -> bool:
    return any(isinstance(node, Instance) and node.name.startswith("Flux.") for _, node in walk(tree))


def convert(tree: Any, job: Conversion) -> Actor:
    networks = _networks(tree)
    if not networks:
        raise job.refuse('it holds no Flux.Chain. Save the whole model: BSON.@save "model.bson" model.')
    network = list(networks.values())[job.choose({name: _sizes(node) for name, node in networks.items()})]
    parts = _flatten(network)
    is_gaussian = any(kind_of(node) == "GaussianNetwork" for _, node in walk(network))
    head = None
    if parts and _is_custom(parts[-1]):
        if not job.options.head:
            raise job.refuse(
                "its Chain ends in a Julia function, which cannot be converted. Say what the output goes through with "
                "--head clip|tanh|argmax|none, and any scale with --action-bounds."
            )
        job.assumptions.append(f"The head {job.options.head} stands in for the Julia function at the Chain's end.")
        parts.pop()
    elif parts and kind_of(parts[-1]) in ("#softmax", "#logsoftmax"):
        if job.options.head not in (None, "argmax"):
            raise job.refuse("its Chain ends in softmax, so only --head argmax fits.")
        head, parts = "argmax", parts[:-1]
    elif is_gaussian and not job.options.head:
        if not any(kind_of(node) == "PPOPolicy" for _, node in walk(tree)):
            raise job.refuse("it does not say whether the Gaussian's mean is squashed. Give --head tanh, clip or none.")
        head = "clip"

    layers = [layer for part in parts for layer in _layers(part, job)]
    ends_in_tanh = bool(layers) and isinstance(layers[-1], Activation) and layers[-1].function == "tanh"
    if ends_in_tanh and head is None and job.options.head in (None, "tanh"):
        head, layers = "tanh", layers[:-1]  # The head applies that tanh, and scales it to the bounds.
    if (job.options.head or head or "argmax") == "argmax":
        job.notes.append("Discrete actions start at 0 here, and at 1 in Julia.")
    return Actor(layers, head)


def _networks(tree: Any) -> dict[str, Instance]:
    """Find the outermost networks, each once, keyed by their paths in the file."""
    found: dict[int, tuple[str, Instance]] = {}
    inside = None
    for path, node in walk(tree):
        if kind_of(node) in _NETWORKS and (inside is None or path[: len(inside)] != inside):
            inside = path
            found.setdefault(id(node), ("/".join(path)[:200], node))
    return dict(found.values())


def _flatten(node: Any) -> list[Any]:
    """List the actor's layers and functions, in order."""
    if kind_of(node) in _WRAPPERS:
        return _flatten(node.args[0])
    if kind_of(node) == "GaussianNetwork":  # Its fields are the body, the mean and the deviation.
        return _flatten(node.args[:2])
    if kind_of(node) in ("Chain", "NamedTuple") or isinstance(node, list):
        return [part for child in (node if isinstance(node, list) else node.args) for part in _flatten(child)]
    return [] if kind_of(node) in _NO_EFFECT else [node]


def _sizes(network: Instance) -> str:
    arrays = (_untracked(part.args[0]) for part in _flatten(network) if kind_of(part) == "Dense")
    shapes = [array.shape for array in arrays if isinstance(array, np.ndarray)]
    return f"({'-'.join(map(str, [shapes[0][-1], *(shape[0] for shape in shapes)]))})" if shapes else ""


def _is_custom(part: Any) -> bool:
    """Tell whether a part of a Chain is an anonymous function, or a named one of the author's own."""
    name = getattr(part, "name", "")
    is_from_library = re.search(r"\b(NNlib|Base|Math|Flux)\.#[^#\d]", name)
    return name == CLOSURE or (kind_of(part).startswith("#") and not is_from_library)


def _untracked(value: Any) -> Any:
    return value.args[1] if kind_of(value) == "TrackedArray" else value


def _array(value: Any, job: Conversion) -> Array:
    if kind_of(value := _untracked(value)) == "CuArray":
        raise job.refuse(
            "its weights were on the GPU, so the file holds only pointers to them. "
            'Save it again from Julia: model = cpu(model); BSON.@save "model.bson" model.'
        )
    if not isinstance(value, np.ndarray):
        raise job.refuse(f"it holds weights of the type {kind_of(value) or 'unknown'}, not an array of floats.")
    return value


def _layers(part: Any, job: Conversion) -> list[Layer]:
    if kind_of(part) == "Dense":
        weight, bias, function = part.args
        weight = _array(weight, job)
        has_bias = bias is not False and kind_of(bias) != "Zeros"
        return [Dense(weight.T, _array(bias, job) if has_bias else np.zeros(len(weight))), *_layers(function, job)]
    name = kind_of(part)
    if name.startswith("#") and is_activation(name[1:]) and not _is_custom(part):
        return activation_layers(name[1:], approximate_gelu=True)
    what = "an anonymous function" if name == CLOSURE else name.lstrip("#") or "an unknown value"
    raise job.refuse(f"its Chain holds {what}, which Longrein cannot express.")
