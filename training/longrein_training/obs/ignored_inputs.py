"""Inputs that a policy takes and gives no weight."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from longrein_base.arrays import Array
from longrein_policy.layers import Conv, Dense, Layer


def ignoring(layers: Sequence[Layer], features: Array) -> tuple[Layer, ...]:
    """Give the layers with no weight on the input features that are marked. Pixels keep theirs."""
    index, sources = _first_after_convolutions(layers, len(features))
    first = layers[index]
    if not isinstance(first, Dense):
        return tuple(layers)
    is_marked = (sources >= 0) & features[sources]
    return (*layers[:index], replace(first, weight=np.where(is_marked[:, None], 0, first.weight)), *layers[index + 1 :])


def is_ignored(layers: Sequence[Layer], width: int) -> Array:
    """Tell for each of `width` input features whether the layers give it no weight."""
    index, sources = _first_after_convolutions(layers, width)
    first = layers[index]
    if not isinstance(first, Dense):
        return np.zeros(width, bool)
    return np.isin(np.arange(width), sources[~first.weight.any(1)])


def _first_after_convolutions(layers: Sequence[Layer], width: int) -> tuple[int, Array]:
    """Give that layer's index, and which feature each of its inputs is. Those from a feature map are -1."""
    index, sources = 0, np.arange(width)
    while isinstance(layer := layers[index], Conv) and index < len(layers) - 1:
        passed = [sources[part] for part in layer.passed(len(sources))]
        index, sources = index + 1, np.concatenate([*passed, np.full(np.prod(layer.output_shape), -1)])
    return index, sources
