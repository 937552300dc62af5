"""Recognise activations by the names that other tools give them."""

import math

from longrein_base.errors import InputError, did_you_mean
from longrein_policy.layers import ACTIVATIONS, Activation, Layer

# Keys are in lower case, without underscores. None is the identity.
_NAMES = {name.replace("_", ""): name for name in ACTIVATIONS} | {
    "silu": "swish",
    "lrelu": "leaky_relu",
    "celu": "elu",  # The same at the default alpha of 1.
    "crelu": "elu",  # rsl_rl's name for CELU.
    "hardtanh": "clip",
    "tanhfast": "tanh",
    "sigmoidfast": "sigmoid",
    "\N{GREEK SMALL LETTER SIGMA}": "sigmoid",
    "geluerf": "gelu",
    "identity": None,
    "linear": None,
    "none": None,
}


def is_activation(name: object) -> bool:
    return isinstance(name, str) and _key(name) in _NAMES


def activation_layers(name: str, approximate_gelu: bool = False) -> list[Layer]:
    """Return the layer for a named activation in a list, which is empty for the identity.

    `leaky_relu:0.2` sets the parameter. `approximate_gelu` is for JAX and Flux, whose gelu is the tanh form.
    """
    word, _, number = name.partition(":")
    if not is_activation(word):
        hint = did_you_mean(word, ACTIVATIONS) or f" Known are {', '.join(ACTIVATIONS)}."
        raise InputError(f"Unknown activation {word[:80]!r}.{hint}")
    function = "gelu_tanh" if approximate_gelu and _key(word) == "gelu" else _NAMES[_key(word)]
    try:
        parameter = float(number) if number else None
    except ValueError:
        parameter = math.nan
    if parameter is not None and not (function in ("elu", "leaky_relu", "clip") and math.isfinite(parameter)):
        raise InputError(f"Only elu, leaky_relu and clip take a number, as in leaky_relu:0.2; not {name[:80]!r}.")
    return [Activation(function, parameter)] if function else []


def _key(name: str) -> str:
    return name.strip().lower().replace("_", "")
