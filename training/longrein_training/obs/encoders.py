"""The shapes of the convolutions that a new network has for its images."""

import numpy as np

from longrein_policy.images import Encoder, conv_layers, image_layout
from longrein_policy.layers import Conv, convolved_sides
from longrein_training.obs.view import View
from longrein_training.settings.schema import DEFAULT_CONV, Settings


def convolutions(view: View, settings: Settings) -> tuple[list[Conv], int]:
    """Give the convolutions of the view's images, with weights of zero, and the number of features after them."""
    encoders = []
    for image, starts in view.images():
        shape, channels_first = image_layout(image.shape)
        sides: tuple[int, ...] = shape[:2]
        filters, channels = [], len(starts) * shape[2]
        for outputs, size, stride in settings.network.conv or DEFAULT_CONV:
            kernel = [
                min(size, side) if settings.legacy.crops_images else _covering(side, size, stride) for side in sides
            ]
            filters.append((np.zeros((*kernel, channels, outputs), np.float32), np.zeros(outputs), stride))
            sides, channels = convolved_sides(sides, kernel, stride), outputs
        encoders.append(Encoder(shape, channels_first, starts, filters))
    layers = conv_layers(view.width, encoders)
    return layers, view.width + sum(layer.added_width for layer in layers)


def _covering(side: int, kernel: int, stride: int) -> int:
    """Fit a kernel to a side, and widen it until its strides leave out no pixel, between them or at the far edge."""
    kernel = min(max(kernel, stride), side)
    return kernel + (side - kernel) % stride
