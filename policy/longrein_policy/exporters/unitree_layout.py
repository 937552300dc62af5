"""Map a policy's inputs and actions onto the terms and motors of Unitree's controller, or say why not."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from longrein_base.arrays import Array
from longrein_base.errors import InputError, did_you_mean
from longrein_policy.heads import BoxHead
from longrein_policy.history import stack_episode
from longrein_policy.policy import Policy
from longrein_policy.robot import Actuator, Part, Robot, observation_parts

MOTORS = 35  # The most that Unitree's messages hold. The controller does not check a motor's number.
UNUSED = "-"
# The controller's name for each quantity.
TERMS = {
    "angular_velocity": "base_ang_vel",
    "gravity": "projected_gravity",
    "command": "velocity_commands",
    "clock": "gait_phase",
    "joint_position": "joint_pos_rel",
    "joint_velocity": "joint_vel_rel",
    "last_action": "last_action",
}


@dataclass(frozen=True)
class Layout:
    """Says how one frame of the controller's terms, side by side, becomes the policy's features.

    A feature is frame[column] * scale + offset, or zero while the command's length is below its threshold.
    """

    joints: tuple[Actuator, ...]  # Those that the policy drives, then those that are held.
    terms: dict[str, Part]  # By the controller's name for each term. A part's start is its place in a frame.
    columns: Array
    scale: Array
    offset: Array
    threshold: Array

    @property
    def frame_size(self) -> int:
        return sum(term.size for term in self.terms.values())

    def places(self, history: int) -> Array:
        """Locate each frame's values [history, frame size] in the controller's buffer, which holds term after term."""
        blocks = [
            term.start * history + np.arange(history * term.size).reshape(history, -1) for term in self.terms.values()
        ]
        return np.concatenate(blocks, 1)

    def command(self, frames: Array) -> Array:
        return frames[..., self.terms["velocity_commands"].start :][..., :3]

    def features(self, frames: Array) -> Array:
        features = frames[..., self.columns] * self.scale + self.offset
        if not self.threshold.any():
            return features
        return np.where(np.linalg.norm(self.command(frames), axis=-1, keepdims=True) < self.threshold, 0, features)


def layout_of(policy: Policy) -> Layout:
    robot = _checked_robot(policy)
    joints, parts = (*robot.actuators, *robot.held), observation_parts(policy.inputs, robot)
    names = [joint.joint for joint in joints]
    terms: dict[str, Part] = {}
    columns, offsets = [], []
    for part in parts:
        size = len(joints) if part.measures in ("joint_position", "joint_velocity", "last_action") else part.size
        start = sum(term.size for term in terms.values())
        term = terms.setdefault(
            TERMS[str(part.measures)], replace(part, start=start, size=size, measures=None, scale=(), offset=())
        )
        if (term.period, term.ranges) != (part.period, part.ranges):
            raise _refusal(f"the controller has one {part.measures}, but {term.name!r} and {part.name!r} differ")
        if strangers := [name for name in part.joints if name not in names]:
            raise _refusal(f"its input {part.name!r} reads the joint {strangers[0]!r}, which has no motor")
        if part.measures == "last_action" and part.size != len(robot.actuators):
            raise _refusal(f"its input {part.name!r} has {part.size} values, but the action has {len(robot.actuators)}")
        own = (
            [names.index(name) for name in part.joints] if str(part.measures).startswith("joint") else range(part.size)
        )
        columns += [term.start + index for index in own]
        subtracted = [rest_position(joints[index]) if part.measures == "joint_position" else 0 for index in own]
        offsets.append(np.subtract(subtracted, part.offset or 0))
    scale = np.concatenate([part.scale or np.ones(part.size) for part in parts])
    threshold = np.concatenate([np.full(part.size, part.zero_below or 0) for part in parts])
    if threshold.any() and "velocity_commands" not in terms:
        raise _refusal("its clock stops with the command, which is none of its inputs")
    numbers = (array.astype(np.float32) for array in (scale, np.concatenate(offsets) * scale, threshold))
    return Layout(joints, terms, np.array(columns), *numbers)


def rest_position(joint: Actuator) -> float:
    return float(joint.offset if joint.default_position is None else joint.default_position)


def _refusal(cause: str) -> InputError:
    return InputError(f"Unitree's controller cannot run this policy: {cause}.")


def _checked_robot(policy: Policy) -> Robot:
    robot = policy.robot
    if policy.is_recurrent:
        raise _refusal("it is recurrent, and the controller keeps no hidden state. Train with network.history instead")
    if not (robot and robot.actuators and isinstance(policy.head, BoxHead)):
        reason = str(policy.origin.get("no_robot", "")).rstrip(".")
        raise _refusal(f"it does not describe its robot's joints{f'. {reason}' if reason else ''}")
    if not policy.control_period:
        raise _refusal("its control period is unknown")
    joints = (*robot.actuators, *robot.held)
    for index, joint in enumerate(joints):
        name = f"the joint {joint.joint!r}" if joint.joint else f"the joint of action {index}"
        if joint.control != "position":
            raise _refusal(f"{name} has {joint.control} control, and the controller sends only positions")
        if unknown := [
            key for key in ("joint", "scale", "offset", "stiffness", "damping") if getattr(joint, key) is None
        ]:
            raise _refusal(f"{name} has no known {unknown[0].replace('joint', 'name')}")
        if not joint.damping and joint.joint_damping:
            raise _refusal(f"{name} has its damping in the simulated joint, so that its motor would get none")
        if sum(other.joint == joint.joint for other in joints) > 1:
            raise _refusal(f"{name} has more than one motor")
    parts = observation_parts(policy.inputs, robot)
    if unknown := [repr(part.name) for part in parts if part.measures is None]:
        raise _refusal(
            f"it cannot supply {', '.join(unknown)}. It supplies inputs that a task declares as {', '.join(TERMS)}"
        )
    if sum(part.size for part in parts) != policy.feature_width or any(spec.categories for spec in policy.inputs):
        raise _refusal("a part of its observation is discrete, or is not declared")
    return robot


def with_motors(policy: Policy, motors: Sequence[str] | None) -> Policy:
    """Give each joint its motor's number: the declared one, or its place among `motors`."""
    robot = _checked_robot(policy)
    joints = [*robot.actuators, *robot.held]
    names = [str(joint.joint) for joint in joints]
    if motors is not None:
        for name in motors:
            if name != UNUSED and name not in names:
                raise InputError(
                    f"--motors names {name!r}, which is no joint of this policy.{did_you_mean(name, names)}"
                )
        for index, (name, joint) in enumerate(zip(names, joints, strict=True)):
            if motors.count(name) != 1:
                raise InputError(f"--motors must name {name} once, not {motors.count(name)} times.")
            if joint.motor_id not in (None, motors.index(name)):
                raise InputError(
                    f"--motors makes {name} motor {motors.index(name)}, but its task says {joint.motor_id}."
                )
            joints[index] = replace(joint, motor_id=motors.index(name))
    numbers = [math.nan if joint.motor_id is None else joint.motor_id for joint in joints]
    if np.isnan(numbers).any():
        raise InputError(
            "A model does not tell the motors' order. Give --motors with these joints, in the order of the motors' "
            f"numbers in your robot's SDK, and {UNUSED} for an unused number. Their order here is the policy's:\n"
            f"  {', '.join(names)}"
        )
    if len(set(numbers)) < len(numbers) or max(numbers) >= MOTORS:
        raise InputError(f"The joints need different motors, numbered below {MOTORS}, not {numbers}.")
    driven = len(robot.actuators)
    return replace(policy, robot=replace(robot, actuators=tuple(joints[:driven]), held=tuple(joints[driven:])))


def trial_episode(policy: Policy, layout: Layout) -> tuple[dict[str, Array], Array]:
    """Draw an episode. Return the policy's observations, and the controller's buffer at each step."""
    frames = np.random.default_rng(0).standard_normal((policy.history + 7, layout.frame_size), np.float32) / 2
    if layout.threshold.any():
        layout.command(frames)[::3] *= layout.threshold.max() / 10
    buffers = np.zeros((len(frames), policy.history * layout.frame_size), np.float32)
    buffers[:, layout.places(policy.history).ravel()] = stack_episode(frames, policy.history)
    ends = np.cumsum([spec.size for spec in policy.inputs])
    parts = zip(policy.inputs, np.split(layout.features(frames), ends[:-1], 1), strict=True)
    return {spec.name: values.reshape(-1, *spec.shape) for spec, values in parts}, buffers
