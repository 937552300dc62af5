"""Express elements as layers, and fold those layers into the weights beside them where that is exact enough."""

from collections.abc import Sequence

import numpy as np

from longrein_base.arrays import Array
from longrein_policy.layers import Activation, Affine, Branch, Clip, Dense, Layer, LayerNorm, Select, output_width

_MAX_FOLDED_SHIFT = 1e3  # Beyond it, float32 would lose the input's digits to the shift.
_LARGEST = float(np.finfo(np.float32).max)


def gathering(elements: Array, columns: Array | None = None, width: int = 0) -> list[Layer]:
    """Make the layers that give the elements, whose values lie at `columns` of `width` features, or else in order."""
    layers: list[Layer] = [] if columns is None or np.array_equal(columns, np.arange(width)) else [Select(columns)]
    scale, offset, low, high = (elements[name] for name in ("scale", "offset", "low", "high"))
    is_far = (np.abs(offset) > _MAX_FOLDED_SHIFT) & (np.abs(scale) > 1)
    if is_far.any():  # Subtract the mean first, as a normaliser does.
        layers.append(Affine(np.ones(len(scale)), np.where(is_far, offset / scale, 0)))
    if (scale != 1).any() or offset.any():
        layers.append(Affine(scale, np.where(is_far, 0, offset)))
    bounds = set(zip(low.tolist(), high.tolist(), strict=True))
    if bounds == {(-np.inf, np.inf)}:
        return layers
    if bounds == {(0, np.inf)}:
        return [*layers, Activation("relu")]
    if bounds == {(-high[0], high[0])}:
        return [*layers, Activation("clip", high[0])]
    return [*layers, Clip(low.clip(-_LARGEST, _LARGEST), high.clip(-_LARGEST, _LARGEST))]


def fused(layers: Sequence[Layer], width: int | None = None) -> list[Layer]:
    """Fold what can be folded. Given the features' `width`, a network without branches also loses its selections."""
    is_chain = width is not None and not any(isinstance(layer, Branch) for layer in layers)
    result: list[Layer] = []
    for layer in layers:
        _append(result, Branch(tuple(fused(layer.layers))) if isinstance(layer, Branch) else layer)
        if is_chain and width and len(result) > 1 and isinstance(result[-2], Select) and isinstance(result[-1], Dense):
            result[-2:] = _without_selection(result[-2], result[-1], output_width(result[:-2], width))
    return result


def _append(layers: list[Layer], layer: Layer) -> None:
    """Add a layer to the list, folded into the last ones if it can be."""
    if isinstance(layer, Select):
        at = len(layers)
        while at and isinstance(layers[at - 1], Activation):
            at -= 1
        before = layers[at - 1] if at else None
        if isinstance(before, Dense) and len(layer.columns) <= len(before.bias):
            layers[at - 1] = Dense(before.weight[:, layer.columns], before.bias[layer.columns])
        else:
            layers.insert(at, layer)
        return
    while layers and (both := _folded(layers[-1], layer)):
        layers.pop()
        layer = both
    layers.append(layer)


def _folded(first: Layer, second: Layer) -> Layer | None:
    match first, second:
        case Dense(weight, bias), Affine(scale, offset):
            return Dense(weight * scale, bias * scale + offset)
        case LayerNorm(own_scale, bias, epsilon), Affine(scale, offset):
            return LayerNorm(own_scale * scale, bias * scale + offset, epsilon)
        case Affine(scale, offset), Dense(weight, bias) if np.abs(offset[:, None] * weight).max() <= _MAX_FOLDED_SHIFT:
            return Dense(scale[:, None] * weight, np.float64(offset) @ weight + bias)
    return None


def _without_selection(select: Select, layer: Dense, width: int) -> list[Layer]:
    if width * len(layer.bias) > 2**20 + 4 * layer.weight.size:
        return [select, layer]
    weight = np.zeros((width, len(layer.bias)), np.float32)
    np.add.at(weight, select.columns, layer.weight)
    return [Dense(weight, layer.bias)]
