"""Parse the import options, through which the user supplies what another tool's file does not hold."""

import json
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from longrein_base.arrays import Array
from longrein_base.errors import InputError, did_you_mean
from longrein_base.redaction import redacted
from longrein_policy.heads import Head
from longrein_policy.inputs import Input
from longrein_policy.policy import Policy

# An environment's inputs, action head and control period, from its id.
DescribeEnv = Callable[[str], tuple[tuple[Input, ...], Head, float | None]]
HEADS = ("clip", "tanh", "argmax", "none")


@dataclass(frozen=True)
class ImportOptions:
    activation: str | None = None
    env: str | None = None
    action_bounds: tuple[Array, Array] | None = None
    head: str | None = None
    layers: tuple[str, ...] | None = None
    network: str | None = None
    obs_key: str | None = None
    normalizer: str | None = None  # A path, a URI or "none".
    input_sizes: tuple[tuple[int, ...], ...] | None = None  # Each input's size, or its whole shape.


def flag(option: str) -> str:
    return "--" + option.replace("_", "-")


def parse_options(given: Mapping[str, Any]) -> ImportOptions:
    """Parse options from the command line's text or from Python values. None means not given."""
    known = [field.name for field in fields(ImportOptions)]
    parsed: dict[str, Any] = {}
    for name, value in given.items():
        if name not in known:
            raise InputError(f"Unknown option {name!r}.{did_you_mean(name, known)}")
        if value is None:
            continue
        if name == "action_bounds":
            parsed[name] = _bounds(value)
        elif name == "input_sizes":
            parsed[name] = _shapes(value)
        elif name == "layers" and isinstance(value, str | list | tuple):
            parts = value.split(",") if isinstance(value, str) else value
            parsed[name] = tuple(str(part).strip() for part in parts)
            if not parsed[name] or not all(parsed[name]):
                raise InputError(f"--layers takes names such as Dense_0,Dense_1,Dense_2, not {value!r}.")
        elif isinstance(value, str | int | os.PathLike) and str(value):
            parsed[name] = str(value)
        else:
            raise InputError(f"{flag(name)} cannot be {value!r}.")
    if parsed.get("head", HEADS[0]) not in HEADS:
        raise InputError(f"--head is one of {', '.join(HEADS)}, not {parsed['head']!r}.")
    return ImportOptions(**parsed)


def with_options(
    policy: Policy, options: ImportOptions, describe_env: DescribeEnv | None
) -> tuple[Policy, tuple[str, ...]]:
    """Apply the options to a Longrein policy, which takes only --env. Return it with notes for the user."""
    if refused := [flag(name) for name, value in vars(options).items() if value is not None and name != "env"]:
        raise InputError(
            f"Leave out {' and '.join(refused)}: a Longrein policy already holds its whole path to the action."
        )
    if options.env is None or options.env == policy.env:
        return policy, ()
    inputs, head, period = describe_env(options.env) if describe_env else (policy.inputs, policy.head, None)
    # The policy may read only some of a dict observation's keys, or a lone array that has no key.
    offered, wanted = ({spec.name: spec.shape for spec in specs} for specs in (inputs, policy.inputs))
    is_lone_fit = len(offered) == len(wanted) == 1 and [*offered.values()] == [*wanted.values()]
    if not (wanted.items() <= offered.items() or is_lone_fit) or head.width != policy.head.width:
        raise InputError(
            f"The policy does not fit {options.env}: it takes {wanted} and gives {policy.head.width} outputs, "
            f"but the environment has {offered} and needs {head.width}."
        )
    notes = [f"Using {options.env} in place of {policy.env}."] if policy.env else []
    if policy.env_kwargs:
        notes.append(f"The arguments {redacted(policy.env_kwargs)} belong to {policy.env}, and are left out.")
    if policy.env and policy.robot:
        notes.append(f"The description of the robot belongs to {policy.env}, and is left out.")
    robot = None if policy.env else policy.robot
    origin = {key: value for key, value in policy.origin.items() if key != "physics"}
    moved = replace(policy, env=options.env, env_kwargs={}, control_period=period, robot=robot, origin=origin)
    return moved, tuple(notes)


def _shapes(value: Any) -> tuple[tuple[int, ...], ...]:
    parts = value if isinstance(value, list | tuple) else str(value).split(",")
    texts = ["x".join(map(str, part)) if isinstance(part, list | tuple) else str(part).strip() for part in parts]
    if not texts or not all(re.fullmatch(r"[1-9]\d{0,6}(x[1-9]\d{0,6}){0,3}", text, re.ASCII) for text in texts):
        raise InputError(f"--input-sizes takes each input's size or shape, as in 225 or 45,3 or 1x5x45; not {value!r}.")
    return tuple(tuple(map(int, text.split("x"))) for text in texts)


def _bounds(value: Any) -> tuple[Array, Array]:
    try:
        pair = value
        if isinstance(value, str):
            pair = json.loads(f"[{value.replace('inf', 'Infinity')}]") if "[" in value else value.split(",")
        low, high = np.broadcast_arrays(*(np.array(bound, np.float64) for bound in pair))
        if (low <= high).all() and (low < high).any():
            return low, high
    except (ValueError, TypeError, OverflowError, RecursionError):
        pass
    raise InputError(f"--action-bounds takes LOW,HIGH with LOW below HIGH, as in -1,1 or [0,-3],[10,1]; not {value!r}.")
