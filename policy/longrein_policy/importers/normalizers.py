"""Read observation statistics that are kept apart from the weights."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from longrein_base.arrays import Array
from longrein_base.errors import InputError
from longrein_base.storage import Location
from longrein_policy.importers.readers.files import read_settings, reading
from longrein_policy.importers.readers.trees import fields_of, walk
from longrein_policy.inputs import Input, Normalizer

Moments = tuple[Array, Array]  # Mean, and deviation with the tool's epsilon in it.
# The paths of vectors that may have the observation's size, and yet are no statistics of the actor's input.
_OTHER_VECTORS = re.compile(
    r"critic|value|vf_|teacher|privileged|state_preprocessor|rnd_|amp_|action|distribution|optim|opt_state|exp_avg"
    r"|(weight|bias|kernel)$"
)


def read_normalizer(location: Location, inputs: Sequence[Input], clip: float | None) -> Normalizer | None:
    """Read a VecNormalize pickle, a (mean, variance) pair, or a mapping with `mean` and `var` or `std`."""
    tree = read_settings(location)
    attributes = fields_of(tree)
    with reading(location):
        if attributes.get("norm_obs") is False:
            return None
        stats, epsilon = attributes.get("obs_rms", tree), attributes.get("epsilon", 1e-8)
        if "obs_rms" in attributes and isinstance(stats, dict) and moments_of(stats) is None:
            parts = [moments_of(stats.get(spec.name), epsilon) for spec in inputs]
            return _joined(parts, inputs, attributes.get("clip_obs", clip))
        moments = moments_of(stats, epsilon)
        if moments is None:
            raise InputError(f"{location} holds no observation statistics: it needs `mean`, and `var` or `std`.")
        if moments[0].size != (width := sum(spec.width for spec in inputs)):
            raise InputError(f"{location} has statistics for {moments[0].size} values, but the policy takes {width}.")
        return Normalizer(moments[0].ravel(), moments[1].ravel(), attributes.get("clip_obs", clip))


def moments_of(node: Any, epsilon: float = 1e-8) -> Moments | None:
    is_pair = isinstance(node, list | tuple) and len(node) == 2
    attributes = dict(zip(("mean", "var"), node, strict=True)) if is_pair else fields_of(node)
    if "mean" not in attributes or not {"var", "std"} & attributes.keys():
        return None
    mean = np.asarray(attributes["mean"], np.float64)
    if "var" in attributes:
        return mean, np.sqrt(np.asarray(attributes["var"], np.float64) + epsilon)
    return mean, np.asarray(attributes["std"], np.float64)


def stray_statistics(tree: Any, width: int) -> list[str]:
    """Name vectors that look like observation statistics under any name: several side by side, one all positive."""
    groups: dict[tuple[str, ...], dict[str, bool]] = {}
    for path, node in walk(tree):
        if isinstance(node, list) and len(node) == width and all(isinstance(value, float) for value in node):
            node = np.array(node)
        is_vector = isinstance(node, np.ndarray) and node.dtype.kind == "f" and node.shape in ((width,), (1, width))
        if is_vector and not _OTHER_VECTORS.search(name := ".".join(path)):
            groups.setdefault(tuple(re.split("[.,/]", name)[:-1]), {})[name[:80]] = bool((node > 0).all())
    return next((list(group)[:4] for group in groups.values() if len(group) > 1 and any(group.values())), [])


def _joined(parts: Sequence[Moments | None], inputs: Sequence[Input], clip: float | None) -> Normalizer:
    """Join each input's statistics into one normaliser. An input without statistics is left as it is."""
    # One clip serves all inputs, so a clip that only some of them have cannot be kept.
    if clip and any(part is None and not spec.categories for part, spec in zip(parts, inputs, strict=True)):
        raise InputError("Only some inputs are normalised and clipped, which Longrein cannot express.")
    filled = (part or (np.zeros(spec.width), np.ones(spec.width)) for part, spec in zip(parts, inputs, strict=True))
    mean, std = (np.concatenate([np.ravel(array) for array in arrays]) for arrays in zip(*filled, strict=True))
    return Normalizer(mean, std, clip)
