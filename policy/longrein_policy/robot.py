"""Describe the robot for a controller: what each action drives, and where each measurement goes in the observation."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import pairwise
from typing import Any, Literal, Self, get_args

import numpy as np

from longrein_base.errors import InputError
from longrein_policy.inputs import Input
from longrein_policy.layers import whole_numbers

Control = Literal["position", "velocity", "force"]
Quantity = Literal["angular_velocity", "gravity", "command", "joint_position", "joint_velocity", "last_action", "clock"]
_SIZES = {"angular_velocity": 3, "gravity": 3, "command": 3, "clock": 2}
# The keys that came with format 3, by the list that holds them. They are written only where they are set.
_PART_KEYS = ("measures", "joints", "offset", "ranges", "period", "zero_below")
_NEW_KEYS = {"actuators": ("force_min",), "held": ("force_min",), "observation": _PART_KEYS}


def _number(value: Any, name: str) -> float:
    is_number = isinstance(value, int | float | np.integer | np.floating) and not isinstance(value, bool)
    if not (is_number and abs(value) < 1e38):  # The C export stores it as a float.
        raise InputError(f"The robot's {name} must be a finite number, not {str(value)[:80]!r}.")
    return float(value)


@dataclass(frozen=True)
class Actuator:
    """Describes what one element of the action does to one joint, in SI units. None means unknown, or no limit.

    target = clip(offset + scale * action, target_min, target_max), and the force, within `force_range`, is
    for position: stiffness * (target - position) - damping * velocity,
    for velocity: damping * (target - velocity), and for force: the target.
    """

    joint: str | None
    control: Control
    scale: Any  # This and the offset are floats. Only an imported file may leave them unknown.
    offset: Any
    target_min: float | None = None
    target_max: float | None = None
    stiffness: float | None = None
    damping: float | None = None
    force_limit: float | None = None
    joint_damping: float | None = None  # The simulated joint's damping. In many models it replaces the motor's.
    default_position: float | None = None  # The joint's place in the default pose.
    motor_id: int | None = None  # The motor's number in the maker's interface.
    force_min: float | None = None  # The force's lower limit, where that is not -force_limit.

    def __post_init__(self) -> None:
        if not isinstance(self.joint, str | None):
            raise InputError(f"A joint's name must be text, not {str(self.joint)[:80]}.")
        if self.control not in get_args(Control):
            raise InputError(f"Unknown kind of control {str(self.control)[:80]!r}.")
        for name, value in list(vars(self).items()):
            if value is not None and name not in ("joint", "control", "motor_id"):
                object.__setattr__(self, name, _number(value, name))
        if self.motor_id is not None:
            object.__setattr__(self, "motor_id", whole_numbers([self.motor_id], 0)[0])
        if self.target_range[0] > self.target_range[1]:
            raise InputError(f"The targets of joint {self.joint!r} have a minimum above their maximum.")

    @property
    def target_range(self) -> tuple[float, float]:
        low, high = self.target_min, self.target_max
        return -math.inf if low is None else low, math.inf if high is None else high

    @property
    def force_range(self) -> tuple[float, float]:
        high = math.inf if self.force_limit is None else self.force_limit
        return -high if self.force_min is None else self.force_min, high


@dataclass(frozen=True)
class Part:
    """Names a slice of the observation, counted in the raw inputs flattened and joined, and says what it holds.

    Its values are (measurement - offset) * scale. docs/policy-file.md defines each quantity.
    """

    name: str
    start: int
    size: int
    scale: tuple[float, ...] = ()  # The controller must multiply each measurement by these. Empty means by 1.
    measures: Quantity | None = None
    joints: tuple[str, ...] = ()  # For joint positions and velocities: the joint of each value.
    offset: tuple[float, ...] = ()  # Empty means 0.
    ranges: tuple[tuple[float, float], ...] = ()  # For a command: each value's lowest and highest in training.
    period: float | None = None  # For a clock: the seconds that one turn takes.
    zero_below: float | None = None  # For a clock: it is zero while the command's length is below this.

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise InputError(f"The name of a part of the observation must be text, not {str(self.name)[:80]}.")
        object.__setattr__(self, "start", whole_numbers([self.start], 0)[0])
        object.__setattr__(self, "size", whole_numbers([self.size], 1)[0])
        for name in ("scale", "offset"):
            values = tuple(_number(value, f"observation {name}") for value in getattr(self, name))
            object.__setattr__(self, name, values)
            if len(values) not in (0, self.size):
                raise InputError(f"The part {self.name!r} has {self.size} values, but {len(values)} {name}s.")
        for name in ("period", "zero_below"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, _number(getattr(self, name), f"clock's {name}"))
        ranges = tuple((_number(low, "command"), _number(high, "command")) for low, high in self.ranges)
        object.__setattr__(self, "ranges", ranges)
        object.__setattr__(self, "joints", tuple(map(str, self.joints)))
        if self.measures is not None and (lack := self._lack(self.measures)):
            raise InputError(f"The part {self.name!r} measures {str(self.measures)[:80]}, and so needs {lack}.")

    def _lack(self, quantity: str) -> str | None:
        """Say what the part lacks to describe that quantity."""
        if quantity not in get_args(Quantity):
            return f"a known quantity: {', '.join(get_args(Quantity))}"
        if self.size != _SIZES.get(quantity, self.size):
            return f"{_SIZES[quantity]} values"
        if quantity.startswith("joint") and len(self.joints) != self.size:
            return "one joint for each value"
        if quantity == "command" and sum(low <= high for low, high in self.ranges) != self.size:
            return "a range from low to high for each value"
        if quantity == "clock" and not (self.period or 0) > 0:
            return "a period above zero"
        return None


@dataclass(frozen=True)
class Robot:
    """Tells a controller what each action drives, and where each measurement goes."""

    actuators: tuple[Actuator, ...] = ()  # One for each element of the flattened action, or none.
    observation: tuple[Part, ...] = ()  # In order. Empty where the inputs' own names say all that is known.
    held: tuple[Actuator, ...] = ()  # The joints that no action drives. Each holds its offset, and has a scale of 0.

    def __post_init__(self) -> None:
        for name in ("actuators", "observation", "held"):
            object.__setattr__(self, name, tuple(getattr(self, name)))
        for before, after in pairwise(self.observation):
            if before.start + before.size > after.start:
                raise InputError(f"The parts {before.name!r} and {after.name!r} overlap or are out of order.")
        if any(actuator.scale for actuator in self.held):
            raise InputError("A joint that is only held must have a scale of 0.")

    @classmethod
    def from_json(cls, entry: Mapping[str, Any]) -> Self:
        """Rebuild a robot from the result of `as_json`."""
        return cls(
            tuple(Actuator(**actuator) for actuator in entry["actuators"]),
            tuple(Part(**part) for part in entry["observation"]),
            tuple(Actuator(**actuator) for actuator in entry.get("held", ())),
        )

    def as_json(self) -> dict[str, Any]:
        """Describe the robot for JSON, without any key of format 3 that is not set."""
        return {
            group: [
                {key: value for key, value in entry.items() if key not in _NEW_KEYS[group] or value not in (None, ())}
                for entry in entries
            ]
            for group, entries in asdict(self).items()
            if entries or group != "held"
        }

    @property
    def needs_format_3(self) -> bool:
        keys = ((group, key) for group, entries in self.as_json().items() for entry in entries for key in entry)
        has_unknowns = any(None in (actuator.scale, actuator.offset) for actuator in self.actuators)
        return has_unknowns or any(group == "held" or key in _NEW_KEYS[group] for group, key in keys)

    def check_fits(self, observation_size: int, action_size: int) -> None:
        if len(self.actuators) not in (0, action_size):
            raise InputError(f"The robot has {len(self.actuators)} joints, but the action has {action_size} values.")
        end = max((part.start + part.size for part in self.observation), default=0)
        if end > observation_size:
            raise InputError(f"The robot's observation has {end} values, but the inputs have {observation_size}.")


def observation_parts(inputs: Sequence[Input], robot: Robot | None) -> tuple[Part, ...]:
    """Return the observation's parts as the robot names them, or else one part for each input."""
    return robot.observation if robot and robot.observation else lay_out(inputs, ())


def lay_out(inputs: Sequence[Input], declared: Iterable[Part]) -> tuple[Part, ...]:
    """Give each input the declared part of its name, moved to the input's place, or else a plain part."""
    by_name, parts, start = {part.name: part for part in declared}, [], 0
    for spec in inputs:
        part = by_name.get(spec.name, Part(spec.name, 0, spec.size))
        if part.size != spec.size:
            raise InputError(f"The input {spec.name!r} has {spec.size} values, but is declared with {part.size}.")
        parts.append(replace(part, start=start))
        start += spec.size
    return tuple(parts)
