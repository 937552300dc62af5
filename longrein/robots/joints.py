"""Drives a robot's joints as its motor controllers do, and describes them for the policy file."""

import math
import re
from collections.abc import Mapping, Sequence
from numbers import Real

import mujoco
import numpy as np
from gymnasium.spaces import Box

from longrein_base.arrays import Array
from longrein_base.errors import InputError
from longrein_policy.robot import Actuator, Part, Robot
from longrein_training.envs.actuators import actuators_on, force_range, gains, with_force_range
from longrein_training.envs.tasks.simulations import Simulations

Patterns = str | Sequence[str]  # Regular expressions, each for a whole name.
ByPattern = float | Mapping[str, float]  # One number for all joints, or numbers by pattern.
_ONE_AXIS = (mujoco.mjtJoint.mjJNT_HINGE, mujoco.mjtJoint.mjJNT_SLIDE)


def matching(patterns: Patterns, names: Sequence[str], argument: str) -> list[str]:
    """List the names that match any pattern, in their own order. A pattern that matches none is refused."""
    found = set()
    for pattern in patterns if isinstance(patterns, list | tuple) else [patterns]:
        try:
            matches = [name for name in names if name == pattern or re.fullmatch(str(pattern), name)]
        except re.error:
            raise InputError(f"In {argument!r}, {pattern!r} is no regular expression, such as '.*knee.*'.") from None
        if not matches:
            raise InputError(f"In {argument!r}, {pattern!r} matches the whole of none of these: {', '.join(names)}.")
        found.update(matches)
    return [name for name in names if name in found]


def by_pattern(values: ByPattern | None, names: Sequence[str], argument: str, least: float = -1e30) -> dict[str, float]:
    """Give a number for each name that `values` covers. Of several patterns, the one that matches fewest names wins.

    Their order cannot decide, since stored settings need not keep it.
    """
    if not isinstance(values, Mapping):
        values = {} if values is None else {".*": values}
    matches = {pattern: matching(pattern, names, argument) for pattern in values}
    for value in values.values():
        if not isinstance(value, Real) or isinstance(value, bool) or not least <= float(value) < 1e30:
            kind = "a number" if least < 0 else "a number above 0" if least else "a number that is not negative"
            raise InputError(f"{argument!r} takes {kind}, or such numbers by pattern; not {value!r}.")
    found = {}
    for name in names:
        ranked = sorted((len(matched), values[pattern]) for pattern, matched in matches.items() if name in matched)
        if len({value for count, value in ranked if count == ranked[0][0]}) > 1:
            raise InputError(f"In {argument!r}, two patterns that are equally narrow give {name} different numbers.")
        if ranked:
            found[name] = float(ranked[0][1])
    return found


def motor_joints(model: mujoco.MjModel) -> list[str]:
    """Name the hinges and slides that have an actuator, or all of them in a model without actuators."""
    actuated = model.actuator_trnid[model.actuator_trntype == mujoco.mjtTrn.mjTRN_JOINT.value, 0]
    joints = [model.joint(index) for index in range(model.njnt) if index in actuated or not model.nu]
    return [joint.name for joint in joints if int(joint.type[0]) in _ONE_AXIS]


class Joints:
    """Gives each motor joint of `spec` a position servo, in place of its actuators. Make it before compiling.

    An action from -1 to 1 sets the target of a `driven` joint to `pose + scale * action`. The others hold their pose.
    `max_torque` is by default the model's. A motor's torque falls linearly to zero at `max_speed`. `motor_ids` are the
    motors' numbers in the maker's interface. `max_delay` is the longest delay that `randomize` may set, in seconds.
    """

    def __init__(
        self,
        spec: mujoco.MjSpec,
        driven: Patterns = ".*",
        *,
        kp: ByPattern,
        kd: ByPattern,
        pose: ByPattern = 0.0,
        scale: ByPattern = 0.5,
        max_torque: ByPattern | None = None,
        max_speed: ByPattern | None = None,
        motor_ids: Mapping[str, int] | None = None,
        max_delay: float = 0.0,
    ) -> None:
        model = spec.compile()
        motors = motor_joints(model)
        self.names = matching(driven, motors, "joints")  # In the model's order, which is that of the action.
        poses, torques = by_pattern(pose, motors, "pose"), by_pattern(max_torque, motors, "max_torque", 1e-9)
        ids, speeds = by_pattern(motor_ids, motors, "motor_ids", 0), by_pattern(max_speed, motors, "max_speed", 1e-9)
        if len(set(ids.values())) < len(ids) or any(number % 1 for number in ids.values()):
            raise InputError("'motor_ids' must give each joint a whole number of its own.")
        kps, kds = for_each(kp, motors, motors, "kp", 1e-9), for_each(kd, motors, motors, "kd", 0)
        scales = for_each(scale, motors, self.names, "scale", 1e-9)

        self._servos: dict[str, Actuator] = {}
        for name in motors:
            angle, limit = poses.get(name, 0.0), torques.get(name)
            low, high = (-limit, limit) if limit else force_range(model, model.joint(name).id)
            servo = Actuator(
                name,
                "position",
                scales[name] if name in self.names else 0.0,
                angle,
                *_targets(model, name),
                stiffness=kps[name],
                damping=kds[name],
                joint_damping=model.joint(name).damping[0],
                default_position=angle,
                motor_id=int(ids[name]) if name in ids else None,
            )
            self._servos[name] = with_force_range(servo, low, high)
            _install(spec, self._servos[name], max_delay)
            if limit:
                spec.joint(name).actfrclimited = mujoco.mjtLimited.mjLIMITED_FALSE

        self.pose = np.array([poses.get(name, 0.0) for name in self.names])
        self.scale = np.array([scales[name] for name in self.names])
        self.action_space = Box(-1, 1, (len(self.names),))
        self.measurements: tuple[Part, ...] = ()  # What the observation's groups measure, if the task says so.
        self._max_speeds = speeds
        self._find_columns(spec.compile())

    def weld(self, spec: mujoco.MjSpec, names: Sequence[str]) -> None:
        """Fix these held joints at their pose, which makes the simulation faster. They stay in the description."""
        model = spec.compile()
        data = mujoco.MjData(model)
        for name in names:
            data.joint(name).qpos = self._servos[name].offset
        mujoco.mj_kinematics(model, data)
        for name in names:
            body, posed = spec.joint(name).parent, data.body(model.joint(name).bodyid[0])
            parent = data.body(model.body_parentid[posed.id])
            body.set_frame(body.parent.add_frame())  # Its place is now relative to its parent alone.
            body.alt.type = mujoco.mjtOrientation.mjORIENTATION_QUAT
            body.pos = (posed.xpos - parent.xpos) @ parent.xmat.reshape(3, 3)
            mujoco.mju_mulQuat(body.quat, parent.xquat * [1, -1, -1, -1], posed.xquat)
        for element in [*(one for one in spec.actuators if one.target in names), *map(spec.joint, names)]:
            spec.delete(element)
        self._find_columns(spec.compile())

    def reset(self, sim: Simulations, ids: Array, offset: Array | float = 0.0) -> None:
        """Put all joints at their pose, and the driven ones `offset` from it, within their limits. Target the pose."""
        sim.qpos[ids[:, None], self._all_positions] = sim.ctrl[ids[:, None], self._all_motors] = self._all_poses
        sim.qpos[ids[:, None], self._positions] = np.clip(self.pose + offset, *self._limits.T)

    def randomize(self, sim: Simulations, ids: Array, stiffness: Array, damping: Array, delay: Array) -> None:
        """Set factors on the gains, and the delay in seconds. Each is [len(ids), 1]."""
        rows, motors = ids[:, None], self._all_motors
        sim.expand("actuator_delay")[rows, motors] = delay
        sim.expand("actuator_gainprm")[rows, motors, 0] = self._kp * stiffness
        sim.expand("actuator_biasprm")[rows, motors, 1] = -self._kp * stiffness
        sim.expand("actuator_biasprm")[rows, motors, 2] = -self._kd * damping

    def control(self, sim: Simulations, action: Array) -> None:
        """Set the driven joints' targets, and limit their torques."""
        sim.ctrl[:, self._motors] = self.pose + self.scale * action
        self.limit_torques(sim)

    def limit_torques(self, sim: Simulations) -> None:
        """Lower the torque with which each motor can speed its joint up. A task's `substep` may call this too."""
        if self._max_speeds:
            share = sim.qvel[:, self._all_speeds, None] / self._max_speed[:, None] * [-1, 1]
            sim.expand("actuator_forcerange")[:, self._all_motors] = self._forces * np.clip(1 - share, 1e-6, 1)

    def angles(self, sim: Simulations) -> Array:
        """Give the driven joints' positions [simulations, joints]."""
        return sim.qpos[:, self._positions]

    def speeds(self, sim: Simulations) -> Array:
        """Give the driven joints' velocities [simulations, joints]."""
        return sim.qvel[:, self._speeds]

    def torques(self, sim: Simulations) -> Array:
        """Give the driven joints' torques [simulations, joints]."""
        return sim.actuator_force[:, self._motors]

    def declared_robot(self) -> Robot:
        """Describe the servos for the policy file."""
        held = tuple(servo for name, servo in self._servos.items() if name not in self.names)
        return Robot(tuple(self._servos[name] for name in self.names), held=held)

    def _find_columns(self, model: mujoco.MjModel) -> None:
        """Find the servos and their joints in the arrays of `sim`: all that are not welded, and the driven ones."""
        on_joints = np.flatnonzero(model.actuator_trntype == mujoco.mjtTrn.mjTRN_JOINT.value)
        motors = [index for index in on_joints if model.joint(model.actuator_trnid[index, 0]).name in self._servos]
        joints = model.actuator_trnid[motors, 0]
        names = [model.joint(joint).name for joint in joints]
        self._all_motors = np.array(motors)
        self._all_positions, self._all_speeds = model.jnt_qposadr[joints], model.jnt_dofadr[joints]
        self._all_poses = np.array([self._servos[name].offset for name in names])
        self._kp, self._kd = model.actuator_gainprm[motors, 0], -model.actuator_biasprm[motors, 2]
        self._forces = model.actuator_forcerange[motors]
        self._max_speed = np.array([self._max_speeds.get(name, math.inf) for name in names])
        if unlimited := [name for name in self._max_speeds if self._servos[name].force_limit is None]:
            raise InputError(f"'max_speed' needs a torque limit, and {unlimited[0]} has none. Give 'max_torque'.")
        driven = [names.index(name) for name in self.names]
        self._motors = self._all_motors[driven]
        self._limits = np.where(model.jnt_limited[:, None], model.jnt_range, [-math.inf, math.inf])[joints[driven]]
        self._positions, self._speeds = self._all_positions[driven], self._all_speeds[driven]


def for_each(
    values: ByPattern, names: Sequence[str], needed: Sequence[str], argument: str, least: float
) -> dict[str, float]:
    """Give numbers as `by_pattern` does, and refuse to go without one for any of the `needed` names."""
    found = by_pattern(values, names, argument, least)
    if missing := [name for name in needed if name not in found]:
        raise InputError(f"Give {argument!r} for {', '.join(missing)}: a number, or numbers by pattern.")
    return found


def _targets(model: mujoco.MjModel, joint: str) -> tuple[float | None, float | None]:
    """Give the range of targets that the model's own servo on this joint takes, if it has one."""
    for index in actuators_on(model, model.joint(joint).id):
        gain, stiffness, _ = gains(model, index)
        if stiffness and model.actuator_ctrllimited[index]:
            return tuple(np.sort(model.actuator_ctrlrange[index] * (gain / stiffness)))
    return None, None


def _install(spec: mujoco.MjSpec, servo: Actuator, max_delay: float) -> None:
    """Make the servo the one actuator of its joint."""
    direct = mujoco.mjtTrn.mjTRN_JOINT
    found = [one for one in spec.actuators if one.trntype == direct and one.target == servo.joint]
    motor = found[0] if found else spec.add_actuator(target=servo.joint, trntype=direct)
    for other in found[1:]:
        spec.delete(other)
    gear = motor.gear[0]
    motor.gear[0], motor.armature, motor.damping = 1, gear**2 * motor.armature, gear**2 * motor.damping
    motor.set_to_position(kp=servo.stiffness, kv=servo.damping)
    motor.dyntype = mujoco.mjtDyn.mjDYN_NONE
    motor.ctrllimited, motor.forcelimited = int(servo.target_min is not None), int(servo.force_limit is not None)
    motor.ctrlrange = servo.target_range if motor.ctrllimited else (0, 0)
    motor.forcerange = servo.force_range if motor.forcelimited else (0, 0)
    motor.nsample = int(max_delay / spec.option.timestep) + 2 if max_delay else 0  # The length of its delay line.
