"""Describe the robot for a controller: what each action drives, and where each measurement goes in the observation."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal, Self, get_args

import numpy as np

from longrein_base.errors import InputError
from longrein_policy.inputs import Input
from longrein_policy.layers import whole_numbers

Control = Literal["position", "velocity", "force"]
_OPTIONAL_NUMBERS = (
    "target_min",
    "target_max",
    "stiffness",
    "damping",
    "force_limit",
    "joint_damping",
    "default_position",
)


def _number(value: Any, name: str) -> float:
    is_number = isinstance(value, int | float | np.integer | np.floating) and not isinstance(value, bool)
    if not (is_number and abs(value) < 1e38):  # The C export stores it as a float.
        raise InputError(f"The robot's {name} must be a finite number, not {str(value)[:80]!r}.")
    return float(value)


@dataclass(frozen=True)
class Actuator:
    """Describes what one element of the action does to one joint, in SI units. None means unknown, or no limit.

    target = clip(offset + scale * action, target_min, target_max), and the force, within ±force_limit, is
    for position: stiffness * (target - position) - damping * velocity,
    for velocity: damping * (target - velocity), and for force: the target.
    """

    joint: str | None
    control: Control
    scale: float
    offset: float
    target_min: float | None = None
    target_max: float | None = None
    stiffness: float | None = None
    damping: float | None = None
    force_limit: float | None = None
    joint_damping: float | None = None  # The simulated joint's damping. In many models it replaces the motor's.
    default_position: float | None = None  # The joint's place in the default pose.
    motor_id: int | None = None  # The motor's number in the maker's interface.

    def __post_init__(self) -> None:
        if not isinstance(self.joint, str | None):
            raise InputError(f"A joint's name must be text, not {str(self.joint)[:80]}.")
        if self.control not in get_args(Control):
            raise InputError(f"Unknown kind of control {str(self.control)[:80]!r}.")
        given = [name for name in _OPTIONAL_NUMBERS if getattr(self, name) is not None]
        for name in ("scale", "offset", *given):
            object.__setattr__(self, name, _number(getattr(self, name), name))
        if self.motor_id is not None:
            object.__setattr__(self, "motor_id", whole_numbers([self.motor_id], 0)[0])
        if self.target_range[0] > self.target_range[1]:
            raise InputError(f"The targets of joint {self.joint!r} have a minimum above their maximum.")

    @property
    def target_range(self) -> tuple[float, float]:
        low, high = self.target_min, self.target_max
        return -math.inf if low is None else low, math.inf if high is None else high


@dataclass(frozen=True)
class Part:
    """Names a slice of the observation, counted in the raw inputs flattened and joined."""

    name: str
    start: int
    size: int
    scale: tuple[float, ...] = ()  # The controller must multiply each measurement by these. Empty means by 1.

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise InputError(f"The name of a part of the observation must be text, not {str(self.name)[:80]}.")
        object.__setattr__(self, "start", whole_numbers([self.start], 0)[0])
        object.__setattr__(self, "size", whole_numbers([self.size], 1)[0])
        object.__setattr__(self, "scale", tuple(_number(value, "observation scale") for value in self.scale))
        if len(self.scale) not in (0, self.size):
            raise InputError(f"The part {self.name!r} has {self.size} values, but {len(self.scale)} scales.")


@dataclass(frozen=True)
class Robot:
    actuators: tuple[Actuator, ...] = ()  # One for each element of the flattened action, or none.
    observation: tuple[Part, ...] = ()  # In order. Empty where the inputs' own names say all that is known.

    def __post_init__(self) -> None:
        object.__setattr__(self, "actuators", tuple(self.actuators))
        object.__setattr__(self, "observation", tuple(self.observation))
        for before, after in pairwise(self.observation):
            if before.start + before.size > after.start:
                raise InputError(f"The parts {before.name!r} and {after.name!r} overlap or are out of order.")

    @classmethod
    def from_json(cls, entry: Mapping[str, Any]) -> Self:
        """Rebuild a robot from the result of `dataclasses.asdict`."""
        return cls(
            tuple(Actuator(**actuator) for actuator in entry["actuators"]),
            tuple(Part(**part) for part in entry["observation"]),
        )

    def check_fits(self, observation_size: int, action_size: int) -> None:
        if len(self.actuators) not in (0, action_size):
            raise InputError(f"The robot has {len(self.actuators)} joints, but the action has {action_size} values.")
        end = max((part.start + part.size for part in self.observation), default=0)
        if end > observation_size:
            raise InputError(f"The robot's observation has {end} values, but the inputs have {observation_size}.")


def observation_parts(inputs: Sequence[Input], robot: Robot | None) -> tuple[Part, ...]:
    """Return the observation's parts as the robot names them, or else one part for each input."""
    if robot and robot.observation:
        return robot.observation
    parts, start = [], 0
    for spec in inputs:
        parts.append(Part(spec.name, start, spec.size))
        start += spec.size
    return tuple(parts)
