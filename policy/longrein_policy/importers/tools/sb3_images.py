"""Import the image encoder of Stable-Baselines3's CnnPolicy and MultiInputPolicy."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from longrein_base.errors import InputError
from longrein_policy.images import Encoder, conv_layers
from longrein_policy.importers.readers.trees import fields_of
from longrein_policy.importers.spaces import stored_array
from longrein_policy.importers.state_dicts import StateDict
from longrein_policy.inputs import Input
from longrein_policy.layers import Dense, Layer, Recurrent, convolved_sides

_STRIDES = {0: 4, 2: 2, 4: 1}  # By position in NatureCNN, whose weights do not tell them.


def with_encoders(
    layers: Sequence[Layer], inputs: Sequence[Input], space: Any, scales: bool, weights: StateDict, extractor: str
) -> tuple[list[Layer], tuple[Input, ...]]:
    """Put the convolutions of the module `extractor` before the layers, and mark the inputs that are images.

    `scales` is the model's `normalize_images`.
    """
    encoders, marked, start, from_image = [], [], 0, list[bool]()
    for spec in inputs:
        attributes = fields_of(fields_of(space)["spaces"][spec.path[0]] if spec.path else space)
        low, high = (stored_array(attributes.get(side, 0)) for side in ("low", "high"))
        is_scaled = scales and low.ndim == 3 and low.dtype == np.uint8 and not low.any() and (high == 255).all()
        name = f"{extractor}.extractors.{spec.name}" if spec.path else extractor
        if f"{name}.cnn.0" in weights:
            encoders.append(_nature_cnn(weights, name, spec.shape, start, 1 / 255 if is_scaled else 1))
            marked.append(replace(spec, image="uint8" if low.dtype == np.uint8 else "float32"))
            _, last_bias, _ = encoders[-1].filters[-1]
            from_image += [True] * len(last_bias)
        elif is_scaled:
            raise InputError("its images go through no convolution. Of policies for images, only CnnPolicy is known.")
        else:
            marked.append(spec)
            from_image += [False] * spec.width
        start += spec.width
    first, *rest = layers
    if encoders and isinstance(first, (Dense, *Recurrent)):
        # In Stable-Baselines3 an encoder's output takes its image's place. Ours follows the other features.
        field = "weight" if isinstance(first, Dense) else "input_weight"
        changes: dict[str, Any] = {field: getattr(first, field)[np.argsort(from_image, kind="stable")]}
        first = replace(first, **changes)
    return [*conv_layers(start, encoders), first, *rest], tuple(marked)


def _nature_cnn(weights: StateDict, name: str, shape: tuple[int, ...], start: int, scale: float) -> Encoder:
    channels, height, width = shape
    filters, sides = [], shape[1:]
    for position, stride in _STRIDES.items():
        weight = weights.take(f"{name}.cnn.{position}.weight").transpose(2, 3, 1, 0) * (1 if position else scale)
        filters.append((weight, weights.take(f"{name}.cnn.{position}.bias"), stride))
        sides = convolved_sides(sides, weight.shape[:2], stride)
    # Its last layer is dense, which is a convolution whose kernel covers the whole feature map.
    last = weights.dense(f"{name}.linear.0")
    filters.append((last.weight.reshape(-1, *sides, len(last.bias)).transpose(1, 2, 0, 3), last.bias, 1))
    return Encoder((height, width, channels), True, [start], filters)
