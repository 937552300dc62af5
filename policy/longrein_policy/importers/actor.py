"""Make a policy of the actor that an importer finds in a checkpoint, with the user's options and the environment."""

import re
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from longrein_base.errors import LongreinError
from longrein_base.storage import Location
from longrein_policy.heads import BoxHead, ChoiceHead, Head
from longrein_policy.importers.conversion import Conversion
from longrein_policy.importers.normalizers import read_normalizer
from longrein_policy.importers.options import DescribeEnv
from longrein_policy.inputs import Input, Normalizer
from longrein_policy.layers import Conv, Dense, Layer, Recurrent, output_width
from longrein_policy.policy import Policy, Probes
from longrein_policy.robot import Robot


@dataclass(frozen=True)
class Actor:
    """Holds what an importer has found in a checkpoint. `complete` makes a policy of it."""

    layers: Sequence[Layer]
    # clip, rescale, tanh, argmax or none. `output` is a program's own result, which is `none` unless the actions are
    # discrete. None where the checkpoint gives no sign.
    head: str | None
    inputs: tuple[Input, ...] | None = None  # None unless the checkpoint stores the spaces.
    action_space: Head | None = None
    normalizer: Normalizer | None = None
    normalizer_clip: float | None = None  # The tool's clip, for statistics from --normalizer.
    env: Any = None
    env_kwargs: Mapping[str, Any] = field(default_factory=dict)
    control_period: float | None = None
    algo: str | None = None
    probes: Probes | None = None  # Their actions come from the tool's own runtime.
    robot: Robot | None = None
    is_normalizer_a_layer: bool = False  # If so, it belongs to the network, and --normalizer must not replace it.
    has_spare_statistics: bool = False  # Whether the tool saves observation statistics even if it does not use them.
    takes: int | None = None  # How many values the layers take, where their first weights do not show it.

    @property
    def sizes(self) -> tuple[int, int]:
        return (self.takes, output_width(self.layers, self.takes)) if self.takes else network_sizes(self.layers)


@dataclass(frozen=True)
class _Env:
    name: str | None = None
    inputs: tuple[Input, ...] | None = None
    head: Head | None = None
    control_period: float | None = None


def first_outputs(layer: Dense, count: int) -> Dense:
    """Keep a layer's first `count` outputs: the means, where the others are their deviations."""
    return Dense(layer.weight[:, :count], layer.bias[:count])


def input_width(layers: Sequence[Layer]) -> int:
    weighted = (layer for layer in layers if isinstance(layer, (Dense, *Recurrent)))
    sizes = (len(layer.weight if isinstance(layer, Dense) else layer.input_weight) for layer in weighted)
    return next(sizes, 0) - sum(layer.added_width for layer in layers if isinstance(layer, Conv))


def network_sizes(layers: Sequence[Layer]) -> tuple[int, int]:
    """Count the values that the layers take, and those that they give."""
    takes = input_width(layers)
    return takes, output_width(tuple(layers), takes)


def control_period(timestep: Any, repeat: Any) -> float | None:
    """Multiply a side file's timestep by its action repeat. Return None if either is absent or absurd."""
    is_valid = isinstance(timestep, float) and isinstance(repeat, int) and 0 < timestep * repeat < 1e3
    return timestep * repeat if is_valid else None


def env_in_path(job: Conversion) -> str | None:
    """Find an environment's id in the name of the checkpoint, or of a folder just above it."""
    names = " ".join(place.name for place in (job.location, *job.folders(2)))
    match = re.search(r"[A-Z][A-Za-z0-9]*-v\d+", names)
    return match[0] if match else None


def complete(actor: Actor, job: Conversion, describe_env: DescribeEnv | None) -> Policy:
    """Give the actor its inputs, normaliser and head, from the options, the checkpoint and the environment."""
    if not (actor.takes or input_width(actor.layers)):
        raise job.refuse("it holds no layer with weights where the tool keeps its actor.")
    takes, gives = actor.sizes
    env = _environment(actor, job, describe_env, takes, gives)
    actor = _with_channel_order_of(env, actor, job)
    inputs = _inputs(actor, job, env, takes)
    normalizer = actor.normalizer
    given = job.take("normalizer")
    if given and normalizer and actor.is_normalizer_a_layer:
        if given != "none":
            raise job.refuse("its network scales the input itself, and Longrein cannot put --normalizer before that.")
        job.warnings.append("The network's own scaling of its input stays, with --normalizer none too.")
    elif given:
        normalizer = None if given == "none" else read_normalizer(Location.parse(given), inputs, actor.normalizer_clip)
    return Policy(
        inputs=inputs,
        normalizer=normalizer,
        layers=tuple(actor.layers),
        head=_head(actor, job, env, gives),
        env=env.name,
        env_kwargs=actor.env_kwargs if env.name and env.name == actor.env else {},
        control_period=actor.control_period or env.control_period,
        robot=actor.robot,
    )


def _environment(actor: Actor, job: Conversion, describe_env: DescribeEnv | None, takes: int, gives: int) -> _Env:
    """Look up the environment of --env, or else the checkpoint's own, or a newer version of that."""
    keys = {job.options.obs_key} if job.options.obs_key else {spec.name for spec in actor.inputs or () if spec.path}

    def described(name: str) -> tuple[_Env, str]:
        """Describe the environment, and say how it differs from the network. The text is empty if they fit."""
        if describe_env is None or (name == actor.env and actor.env_kwargs):
            return _Env(name), ""
        inputs, head, period = describe_env(name)
        inputs = tuple(spec for spec in inputs if spec.name in keys) or inputs
        fitting = tuple(spec for spec in inputs if spec.width == takes)
        if len(inputs) > 1 and len(fitting) == 1 and not keys and not actor.inputs and head.width == gives:
            job.assumptions.append(f"The network reads {fitting[0].name}, the one key of its size. See --obs-key.")
            inputs = fitting
        sizes = sum(spec.width for spec in inputs), head.width
        misfit = f"{name} has {sizes[0]} inputs and {sizes[1]} outputs, but the network has {takes} and {gives}."
        return _Env(name, inputs, head, period), "" if sizes == (takes, gives) else misfit

    if given := job.take("env"):
        env, misfit = described(given)
        if misfit:
            raise job.refuse(misfit)
        return env
    # Only a plain id is looked up: `module:name` from a file would import that module.
    match = re.fullmatch(r"([A-Za-z][\w-]{0,80})-v(\d{1,3})", actor.env) if isinstance(actor.env, str) else None
    if not match:
        return _Env()
    for newer in (0, 3, 2, 1):  # Try the stored version, then its successors, newest first.
        # Gymnasium warns of each old version, which the note below covers.
        with suppress(LongreinError), warnings.catch_warnings(record=True):
            env, misfit = described(f"{match[1]}-v{int(match[2]) + newer}")
            if not misfit:
                if newer:
                    job.assumptions.append(f"{env.name} stands in for {actor.env}, which is not installed. See --env.")
                return env
            if not newer:
                job.warnings.append(f"{misfit} It was probably trained with wrappers, which you must apply yourself.")
                return _Env()
    return _Env(actor.env)


def _with_channel_order_of(env: _Env, actor: Actor, job: Conversion) -> Actor:
    """Make each image input take the environment's order of axes.

    Stable-Baselines3 moves an image's channels to the front, and stores only the resulting shape.
    """
    shapes = {spec.name: spec.shape for spec in env.inputs or ()}
    inputs, layers = list(actor.inputs or ()), list(actor.layers)
    images = [(index, spec) for index, spec in enumerate(inputs) if spec.image]
    first_convs = [(index, x) for index, x in enumerate(layers) if isinstance(x, Conv) and x.channels_first]
    for (input_index, spec), (layer_index, conv) in zip(images, first_convs, strict=True):
        if spec.name not in shapes:
            job.assumptions.append(f"{spec.name} has its channels first. If the environment's are last, give --env.")
        elif shapes[spec.name] == conv.shape != spec.shape:
            inputs[input_index] = replace(spec, shape=conv.shape)
            layers[layer_index] = replace(conv, channels_first=False)
    return replace(actor, inputs=tuple(inputs) or None, layers=layers)


def _inputs(actor: Actor, job: Conversion, env: _Env, takes: int) -> tuple[Input, ...]:
    if actor.inputs:
        return actor.inputs
    if key := job.take("obs_key"):
        return tuple(spec for spec in env.inputs or () if spec.name == key) or (Input((takes,), (key,)),)
    if env.inputs and len(env.inputs) > 1:
        job.assumptions.append(f"The network reads {', '.join(spec.name for spec in env.inputs)} in this order.")
    return env.inputs or (Input((takes,)),)


def _head(actor: Actor, job: Conversion, env: _Env, gives: int) -> Head:
    """Build the head from the user's options, the checkpoint and the environment, in that order of precedence."""
    space, bounds, given = actor.action_space or env.head, job.take("action_bounds"), job.take("head")
    kind = given or actor.head or _guess_head(job, space, bounds is not None, gives)
    if kind == "output":
        kind = "argmax" if isinstance(space, ChoiceHead) else "none"
    if given and actor.head not in (None, "output", given):
        job.warnings.append(f"The head is {given}, as given, but the checkpoint's own is {actor.head}.")
    if space and isinstance(space, ChoiceHead) != (kind == "argmax") and not (given == "none" or bounds):
        actions = "continuous" if kind == "argmax" else "discrete"
        raise job.refuse(f"the head {kind} does not fit the {actions} actions.")
    if bounds and (kind == "argmax" or given == "none"):
        raise job.refuse(f"--action-bounds does not go with the head {kind}.")
    if kind == "argmax":
        return space or ChoiceHead((gives,))
    box = space if isinstance(space, BoxHead) else BoxHead("clip", np.full(gives, -np.inf), np.full(gives, np.inf))
    squash: Any = "clip" if kind == "none" else kind
    if bounds:
        if bounds[0].size not in (1, gives):
            raise job.refuse(f"--action-bounds has {bounds[0].size} values, but the action has {gives}.")
        # Rounded as the action will be, so that a saturated action equals its bound.
        low, high = (np.resize(bound, box.shape).astype(box.dtype) for bound in bounds)
        return BoxHead(squash, low, high, box.dtype)
    if given == "none" or (kind == "none" and actor.action_space):
        return BoxHead("clip", np.full(box.shape, -np.inf), np.full(box.shape, np.inf), box.dtype)
    if space is None and kind in ("tanh", "rescale"):
        job.assumptions.append("Actions lie in -1..1. For other bounds, give --action-bounds or --env.")
        return BoxHead(squash, -np.ones(gives), np.ones(gives))
    if space is None and kind != "none":
        raise job.refuse(
            f"the head {kind} needs the bounds, which are not stored. "
            "Give --action-bounds=LOW,HIGH or --env, or --head none for actions without bounds."
        )
    if space and not actor.action_space:
        how = "clipped" if squash == "clip" else "scaled"
        job.assumptions.append(f"Actions are {how} to the bounds of {env.name}.")
    return replace(box, squash=squash)


def _guess_head(job: Conversion, space: Head | None, has_bounds: bool, gives: int) -> str:
    if isinstance(space, ChoiceHead):
        return "argmax"
    if space or has_bounds or gives == 1:
        raise job.refuse("it does not say how the output becomes the action. Give --head clip, tanh or none.")
    job.assumptions.append("The action is discrete: the position of the largest output, from 0. If not, give --head.")
    return "argmax"
