"""Tying mirrored weights, which makes an actor equivariant and a critic invariant. The layers stay ordinary ones.

Hidden units are paired, 0 with 1 and so on. Mirroring a network then permutes each of its arrays, with signs, and the
network is symmetric if that leaves the arrays as they are.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from longrein_base.arrays import Array
from longrein_base.errors import InputError
from longrein_policy.layers import GRU, LSTM, Activation, Dense, Layer, LayerNorm
from longrein_policy.policy import Policy
from longrein_training.obs.mirror import Reflection

Axes = tuple[Reflection, ...]  # How mirroring acts on each axis of an array.


@dataclass(frozen=True, eq=False)
class Ties:
    """How mirroring acts on a network's parameters, by the end of their paths."""

    axes: Mapping[str, Axes]

    def average(self, tree: Any, path: str = "") -> Any:
        """Average each array of a tree of parameters, or of their gradients, with its mirror image."""
        if isinstance(tree, Mapping):
            return {key: self.average(child, f"{path}/{key}") for key, child in tree.items()}
        (axes,) = (axes for end, axes in self.axes.items() if path.endswith(f"/{end}"))
        return (tree + _image(tree, axes)) / 2

    def save(self) -> dict[str, Array]:
        """Give nothing for a checkpoint to hold, since the ties follow from the task."""
        return {}

    def restore(self, saved: Mapping[str, Array]) -> None: ...


def tie(layers: Sequence[Layer], inputs: Reflection, outputs: Reflection) -> tuple[list[Layer], Ties]:
    """Give the layers with one of each two mirrored weights copied to the other, and the ties that keep them so."""
    tied: list[Layer] = []
    ties: dict[str, Axes] = {}
    for index, (layer, arrays) in enumerate(zip(layers, _axes_of(layers, inputs, outputs), strict=True)):
        copied: dict[str, Any] = {name: _copied(getattr(layer, name), axes) for name, axes in arrays.items()}
        tied.append(replace(layer, **copied))
        ties |= {f"layers_{index}/{name.replace('weight', 'kernel')}": axes for name, axes in arrays.items()}
    return tied, Ties(ties | {"log_std": (outputs.unsigned,)})


def is_tied(policy: Policy, inputs: Reflection, outputs: Reflection) -> bool:
    """Tell whether a policy's weights and statistics are their own mirror image."""
    layers, normalizer = policy.layers, policy.normalizer
    if not isinstance(layers[-1], Dense):
        return False
    pairs = [
        (getattr(layer, name), axes)
        for layer, arrays in zip(layers, _axes_of(layers, inputs, outputs), strict=True)
        for name, axes in arrays.items()
    ]
    if normalizer:
        pairs += [(normalizer.mean, (inputs,)), (normalizer.std, (inputs.unsigned,))]
    return all(np.array_equal(array, _image(array, axes)) for array, axes in pairs)


def _axes_of(layers: Sequence[Layer], inputs: Reflection, outputs: Reflection) -> Iterator[dict[str, Axes]]:
    """Give for each layer how mirroring acts on its arrays. The last layer is dense."""
    for index, layer in enumerate(layers):
        if isinstance(layer, Dense):
            units = outputs if index == len(layers) - 1 else _paired(len(layer.bias))
            yield {"weight": (inputs, units), "bias": (units,)}
            inputs = units
        elif isinstance(layer, GRU | LSTM):
            units = _paired(layer.width)
            gates = Reflection.joined(*[units] * (layer.hidden_weight.shape[1] // layer.width))
            biases = ("input_bias", "hidden_bias") if isinstance(layer, GRU) else ("bias",)
            yield {"input_weight": (inputs, gates), "hidden_weight": (units, gates)} | dict.fromkeys(biases, (gates,))
            inputs = units
        elif isinstance(layer, LayerNorm) and index > 0:
            yield {"scale": (inputs,), "bias": (inputs,)}
        elif isinstance(layer, Activation) and index > 0:
            yield {}
        else:
            raise InputError(f"layer {index} of the actor, of kind {layer.kind}, cannot be tied.")


def _paired(width: int) -> Reflection:
    """Pair the units of a hidden layer. An odd one is its own mirror image."""
    return Reflection(np.minimum(np.arange(width) ^ 1, width - 1), np.ones(width, np.float32))


def _image(array: Any, axes: Axes) -> Any:
    for axis, reflection in enumerate(axes):
        array = reflection(array, axis)
    return array


def _copied(array: Array, axes: Axes) -> Array:
    """Copy the first of each two mirrored entries to the second. Their mean would have half the variance."""
    place = np.arange(array.size).reshape(array.shape)
    other, image = _image(place, tuple(axis.unsigned for axis in axes)), _image(array, axes)
    return np.select([place < other, place > other], [array, image], (array + image) / 2)
