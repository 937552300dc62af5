"""Turns a Gymnasium environment's spaces and time step into the policy's inputs, head and control period."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from longrein_base.errors import InputError
from longrein_policy.heads import BoxHead, ChoiceHead, Head, Squash
from longrein_policy.images import image_layout
from longrein_policy.inputs import Input
from longrein_training.envs.control_period import control_period
from longrein_training.envs.interface import EnvSpec
from longrein_training.obs.groups import members
from longrein_training.settings.schema import Settings

_IMAGE_SIDE = 16
# Action bounds that stand for none: a float type's largest number, and MuJoCo's on both sides, which dm_control gives.
_TYPE_LIMIT, _MUJOCO_LIMIT = 1e30, 1e10
KeyPath = tuple[str | int, ...]


def spec_of(env: gymnasium.Env[Any, Any], route: str, settings: Settings) -> EnvSpec:
    """Describe an environment. Observation groups that neither network sees are left out, and may be of any kind."""
    network, space, read = settings.network, env.observation_space, None
    has_teacher = bool(getattr(settings.algorithm, "teacher", None))  # It reads groups of its own.
    if network.actor_obs and network.critic_obs and not (has_teacher or settings.legacy.stores_unread_obs):
        read = members(names_in(space), network.actor_obs, "network.actor_obs")
        read += members(names_in(space), network.critic_obs, "network.critic_obs")
    leaves = dict(_leaves(space))
    inputs = tuple(replace(group, image=_pixel_type(leaves[group.path])) for group in inputs_of(space, read))
    return EnvSpec(inputs, head_of(env.action_space, "rescale"), control_period(env), route)


def names_in(space: spaces.Space[Any]) -> list[str]:
    return [_name(path) for path, _ in _leaves(space)]


def inputs_of(space: spaces.Space[Any], only: Collection[str] | None = None) -> tuple[Input, ...]:
    """List the arrays of an observation space, in order."""
    return tuple(_input(leaf, path) for path, leaf in _leaves(space) if only is None or _name(path) in only)


def arrays_of(space: spaces.Space[Any]) -> tuple[Input, ...]:
    """List the shape and the path of each array, of whatever kind it is."""
    return tuple(Input(leaf.shape or (), path) for path, leaf in _leaves(space))


def _leaves(space: spaces.Space[Any], path: KeyPath = ()) -> Iterator[tuple[KeyPath, spaces.Space[Any]]]:
    if isinstance(space, spaces.Dict | spaces.Tuple) and space.spaces:
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from _leaves(part, (*path, key))
    else:
        yield path, space


def _name(path: KeyPath) -> str:
    return Input((), path).name


def _input(space: spaces.Space[Any], path: KeyPath) -> Input:
    where = f"The observation {_name(path)!r}" if path else "The observation"
    advice = " Or leave it out of both 'network.actor_obs' and 'network.critic_obs'." if path else ""
    match space:
        case spaces.Box() if len(space.shape) > 3 and sum(side >= 2 * _IMAGE_SIDE for side in space.shape) >= 2:
            raise InputError(
                f"{where} is a stack of images {space.shape}. Give one frame, and set 'network.history'.{advice}"
            )
        case spaces.Box() | spaces.MultiBinary():
            return Input(space.shape, path)
        case spaces.Discrete() | spaces.MultiDiscrete():
            categories, start = _categories(space)
            return Input(space.shape or (), path, categories, start)
    raise InputError(
        f"{where} has the unsupported space {space}. "
        f"Use Box, Discrete, MultiDiscrete, MultiBinary, Dict or Tuple.{advice}"
    )


def head_of(space: spaces.Space[Any], squash: Squash) -> Head:
    """Make the head that gives actions in the space. `squash` matters only for a Box."""
    match space:
        case spaces.Box():
            low, high = space.low.astype(np.float64), space.high.astype(np.float64)
            is_free = (low <= -_MUJOCO_LIMIT) & (high >= _MUJOCO_LIMIT)
            low = np.where(is_free | (low <= -_TYPE_LIMIT), -np.inf, low)
            high = np.where(is_free | (high >= _TYPE_LIMIT), np.inf, high)
            return BoxHead(squash, low, high, str(space.dtype))
        case spaces.Discrete() | spaces.MultiDiscrete():
            categories, start = _categories(space)
            return ChoiceHead(categories, space.shape or (), start, str(space.dtype))
        case spaces.MultiBinary():
            return ChoiceHead((2,) * int(np.prod(space.shape)), space.shape, dtype=str(space.dtype))
    raise InputError(f"The action space {space} is not supported. Use Box, Discrete, MultiDiscrete or MultiBinary.")


def _categories(space: "spaces.Discrete[Any] | spaces.MultiDiscrete") -> tuple[tuple[int, ...], tuple[int, ...]]:
    counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return tuple(np.ravel(counts)), tuple(np.ravel(space.start))


def _pixel_type(space: spaces.Space[Any]) -> str | None:
    """Give the type in which an image's pixels are stored, or None if the space is no image."""
    if not isinstance(space, spaces.Box) or len(space.shape) not in (2, 3):
        return None
    (height, width, _), _ = image_layout(space.shape)
    if min(height, width) < _IMAGE_SIDE:
        return None
    return "uint8" if space.dtype == np.uint8 else "float32"
