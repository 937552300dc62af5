"""Tell an image's axes apart, and turn image encoders into the layers of a policy."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from longrein_base.arrays import Array
from longrein_policy.layers import Conv


class Encoder(NamedTuple):
    """Describes the convolutions of one image, each followed by a ReLU."""

    shape: tuple[int, ...]  # Height, width, channels.
    channels_first: bool
    starts: Sequence[int]  # Where each of the image's frames begins in the features that the network gets.
    filters: Sequence[tuple[Array, Array, int]]  # Each convolution's weight, bias and stride.


def image_layout(shape: Sequence[int]) -> tuple[tuple[int, ...], bool]:
    """Return (height, width, channels), and whether the channels come first.

    They do if the first axis is shorter than the last.
    """
    if len(shape) == 2:
        return (*shape, 1), False
    return ((*shape[1:], shape[0]), True) if shape[0] < shape[2] else (tuple(shape), False)


def conv_layers(width: int, encoders: Sequence[Encoder]) -> list[Conv]:
    """Build the encoders' layers for `width` features.

    Together they give the features that are no image, then each encoder's last feature map.
    """
    layers = []
    taken: dict[int, int] = {}  # The size of each frame that an earlier encoder has consumed, by its start.
    for shape, channels_first, frame_starts, filters in encoders:
        starts = tuple(start - sum(size for other, size in taken.items() if other < start) for start in frame_starts)
        taken |= dict.fromkeys(frame_starts, math.prod(shape))
        for weight, bias, stride in filters:
            layer = Conv(weight, bias, stride, shape, starts, channels_first)
            layers.append(layer)
            width += layer.added_width
            shape, channels_first = layer.output_shape, False
            starts = (width - math.prod(shape),)  # The feature map comes last.
    return layers
