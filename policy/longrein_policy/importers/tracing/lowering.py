"""Turn the steps that lead to a program's output into a normaliser, layers and a head."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from longrein_base.arrays import Array
from longrein_base.errors import InputError
from longrein_policy.heads import BoxHead, ChoiceHead
from longrein_policy.importers.actor import Actor
from longrein_policy.importers.tracing.signals import SOFTMAX, Affine, Argmax, Other, Signal, Step, bounded
from longrein_policy.inputs import Normalizer
from longrein_policy.layers import Activation, Dense, Layer, LayerNorm

_MAX_FOLDED_SHIFT = 1e3  # Beyond it, float32 would lose the input's digits to the folded bias.


def as_actor(output: Any, takes: int) -> Actor:
    """Turn a program's output into an actor of `takes` inputs. A final softmax becomes the choice of the largest."""
    if not isinstance(output, Signal):
        raise InputError("its output does not depend on the observation.")
    steps, columns, width = list(output.steps), output.columns.ravel(), output.width
    is_discrete = bool(steps) and (isinstance(steps[-1], Argmax) or steps[-1] is SOFTMAX)
    if steps and isinstance(last := steps[-1], Argmax):
        columns = last.columns
        steps.pop()
    while steps and steps[-1] is SOFTMAX:
        steps.pop()
    tail: list[Any] = []
    while not is_discrete and steps and isinstance(steps[-1], Affine):
        tail.insert(0, steps.pop())
    normalizer, layers = _network(steps, takes)
    layers = _with_outputs(columns, layers)
    if is_discrete:
        return Actor(layers, "argmax", action_space=ChoiceHead((len(columns),)), normalizer=normalizer)
    end = Affine(*(np.broadcast_to(part, width)[columns] for part in reduce(_composed, tail, Affine()).parts))
    return replace(_with_head(layers, end), normalizer=normalizer)


def _composed(first: Affine, second: Affine) -> Affine:
    """Combine two affine steps into one."""
    scale, offset = first.scale * second.scale, first.offset * second.scale + second.offset
    if not first.clips:
        return replace(second, scale=scale, offset=offset)
    ends = [second(np.where(second.scale == 0, 0, bound)) for bound in (first.low, first.high)]
    return Affine(scale, offset, np.minimum(*ends), np.maximum(*ends))


def _merged(steps: Sequence[Step]) -> list[Affine | Layer]:
    """Combine neighbouring affine steps, and refuse any step that is no layer."""
    merged: list[Affine | Layer] = []
    for step in steps:
        if isinstance(step, Other | Argmax):
            name = step.name if isinstance(step, Other) else "an argmax before its end"
            raise InputError(f"its action depends on {name}, which Longrein cannot express.")
        before = merged[-1] if merged else None
        if isinstance(step, Affine) and isinstance(before, Affine) and not (before.clips and step.moves):
            merged[-1] = _composed(before, step)
        else:
            merged.append(step)
    return merged


def _network(steps: Sequence[Step], takes: int) -> tuple[Normalizer | None, list[Layer]]:
    """Turn steps into a normaliser and layers. A scale and shift that do not come first fold into a layer beside."""
    normalizer, layers, pending = None, list[Layer](), None
    for step in _merged(steps):
        if pending and not isinstance(step, Dense):
            raise InputError("it scales or shifts values with no dense layer beside, which Longrein cannot express.")
        if not isinstance(step, Affine):
            layers.append(_folded_before(pending, step) if pending and isinstance(step, Dense) else step)
            pending = None
            continue
        clip = _clip(step)
        if step.moves and not layers and not normalizer and np.all(step.scale > 0):
            mean, std = (np.broadcast_to(part, takes) for part in (-step.offset / step.scale, 1 / step.scale))
            is_symmetric = bool(clip) and clip[0].function == "clip"
            normalizer = Normalizer(mean, std, clip.pop().parameter if is_symmetric else None)
        elif step.moves and layers and isinstance(layers[-1], Dense | LayerNorm):
            layers[-1] = _folded_after(layers[-1], step)
        elif step.moves and clip:
            raise InputError("it scales and clips values between activations, which Longrein cannot express.")
        elif step.moves:
            pending = step
        layers += clip
    if pending:
        raise InputError("it scales or shifts values with no dense layer beside, which Longrein cannot express.")
    return normalizer, layers


def _clip(step: Affine) -> list[Activation]:
    if not step.clips:
        return []
    low, high = np.unique(step.low), np.unique(step.high)
    if len(low) == len(high) == 1 and low[0] == -high[0] < 0:
        return [Activation("clip", high[0])]
    if len(low) == len(high) == 1 and (low[0], high[0]) == (0, np.inf):
        return [Activation("relu")]
    raise InputError("it clips values inside the network to uneven bounds, which Longrein cannot express.")


def _folded_after(layer: Dense | LayerNorm, step: Affine) -> Layer:
    bias = layer.bias * step.scale + step.offset
    if isinstance(layer, Dense):
        return Dense(layer.weight * step.scale, bias)
    return LayerNorm(layer.scale * step.scale, bias, layer.epsilon)


def _folded_before(step: Affine, layer: Dense) -> Dense:
    scale, offset = (np.broadcast_to(part, len(layer.weight)) for part in (step.scale, step.offset))
    if np.abs(offset).max() > _MAX_FOLDED_SHIFT:
        raise InputError("it normalises values inside the network, by deviations too small to fold into a layer.")
    return Dense(scale[:, None] * layer.weight, offset @ layer.weight + layer.bias)


def _with_outputs(columns: Array, layers: list[Layer]) -> list[Layer]:
    """Cut the layers down so that they give only these columns of their output."""
    weighted = [index for index, layer in enumerate(layers) if not isinstance(layer, Activation)]
    if not weighted:
        raise InputError("it has no layer with weights between the observation and the action.")
    at = weighted[-1]
    last: Any = layers[at]
    if isinstance(last, Dense):
        bounded([len(last.weight), len(columns)], 2**20 + last.weight.size)
        return [*layers[:at], Dense(last.weight[:, columns], last.bias[columns]), *layers[at + 1 :]]
    width = len(last.bias) if isinstance(last, LayerNorm) else last.width
    if np.array_equal(columns, np.arange(width)):
        return layers
    bounded([width, len(columns)])
    return [*layers, Dense(np.arange(width)[:, None] == columns, np.zeros(len(columns)))]


def _with_head(layers: list[Layer], end: Affine) -> Actor:
    """Turn the affine step at the network's end, with any tanh before it, into the head."""
    last = layers[-1]
    if isinstance(last, Activation) and last.function == "tanh" and (end.scale > 0).all():
        low, high = end.offset - end.scale, end.offset + end.scale
        slack = 1e-6 * (end.scale + np.abs(end.offset))
        if (end.low <= low + slack).all() and (end.high >= high - slack).all():
            space = BoxHead("tanh", end(-1).astype(np.float32), end(1).astype(np.float32))
            return Actor(layers[:-1], "tanh", action_space=space if end.moves else None)
    if end.moves and isinstance(last, Dense | LayerNorm):
        layers = [*layers[:-1], _folded_after(last, end)]
    elif end.moves:
        bounded([len(end.scale)] * 2)
        layers = [*layers, Dense(np.diag(end.scale), end.offset)]
    if end.clips:
        space = BoxHead("clip", end.low.astype(np.float32), end.high.astype(np.float32))
        return Actor(layers, "clip", action_space=space)
    return Actor(layers, "output")
