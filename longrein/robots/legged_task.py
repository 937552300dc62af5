"""Turns a maker's model, a pose and gains into a robot on its ground, for Walk, GetUp and tasks like them."""

import math
from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any

import mujoco
import numpy as np

from longrein.robots import simplify as cheaper
from longrein.robots.anatomy import Anatomy, given_twins
from longrein.robots.dynamics import MAX_DELAY, Dynamics, check_number
from longrein.robots.joints import ByPattern, Joints, Patterns, by_pattern, for_each, matching, motor_joints
from longrein.robots.legged import Feet, gravity_direction, to_local
from longrein.robots.reading import read_robot
from longrein.robots.terrain import Terrain
from longrein_base.arrays import Array
from longrein_base.errors import InputError
from longrein_policy.robot import Part
from longrein_training.envs.actuators import actuators_on, gains
from longrein_training.envs.tasks.simulations import Simulations
from longrein_training.envs.tasks.task import MujocoTask

PERIOD = 0.02  # Seconds between actions.
GRAVITY = 9.81


class LeggedTask(MujocoTask):
    """Builds any legged robot, randomises it, drives its joints, and observes what it can measure.

    docs/own-robot.md explains the arguments.
    """

    only_soles_touch = True  # Whether the simplified model may drop all other contacts.
    noise: Mapping[str, float | Array] = {
        "base_ang_vel": 0.2,
        "projected_gravity": 0.05,
        "joint_pos_rel": 0.01,
        "joint_vel_rel": 1.5,
    }

    def __init__(
        self,
        model: str | None = None,
        pose: ByPattern | None = None,
        kp: ByPattern | None = None,
        kd: ByPattern | None = None,
        joints: Patterns | None = None,
        terrain: str | Mapping[str, float] = "flat",
        simplify: bool = True,
        scale: ByPattern | None = None,
        armature: ByPattern | None = None,
        max_torque: ByPattern | None = None,
        max_speed: ByPattern | None = None,
        motor_ids: Mapping[str, int] | None = None,
        trunk: str | None = None,
        axes: Sequence[str] | None = None,
        feet: Patterns | None = None,
        height: float | None = None,
        twins: Mapping[str, str] | None = None,
        friction: float | None = None,
        payload: float | None = None,
        delay: float | None = None,
        reward_weights: Mapping[str, float] | None = None,
    ) -> None:
        if not isinstance(model, str | PathLike):
            raise InputError("Give the robot's 'model': an MJCF or URDF file, or menagerie:NAME.")
        if not isinstance(reward_weights, Mapping | None):
            raise InputError(f"'reward_weights' must be terms with their weights, not {reward_weights!r}.")
        check_number(height, "height", 0.01, 100)
        if not isinstance(simplify, bool):
            raise InputError(f"'simplify' is true or false, not {simplify!r}.")
        self.reward_weights = {**self.reward_weights, **(reward_weights or {})}

        spec, keyframe, self.notes = read_robot(str(model), trunk, axes)
        if pose is None and not keyframe:
            self.notes.append("No keyframe: every joint stands at 0. If the knees are straight then, give 'pose'.")
        compiled = spec.compile()
        motors = motor_joints(compiled)
        pose = dict.fromkeys(motors, 0.0) | (keyframe if pose is None else by_pattern(pose, motors, "pose"))
        kp, kd = _gains(spec, compiled, kp, kd)
        for name, value in by_pattern(armature, motors, "armature", 0).items():
            spec.joint(name).armature = value
        self.anatomy = anatomy = Anatomy(spec, pose, feet)
        if axes is None and anatomy.faces_sideways:
            raise InputError("The legs swing along y. Give 'axes', the trunk's forward and up, as in [y, z] or [x, z].")
        if not (simplify and self.only_soles_touch):
            anatomy.exclude_overlaps(spec)
        self.height, self.weight = height or anatomy.height, GRAVITY * anatomy.mass
        driven = anatomy.legs if joints is None else matching(joints, motors, "joints")
        scales = {name: self.default_scale(compiled, name, pose[name], kp[name]) for name in driven}
        scales |= by_pattern(scale, motors, "scale")

        spec.option.integrator = mujoco.mjtIntegrator.mjINT_IMPLICITFAST  # A real servo is far faster than a step.
        spec.option.timestep = PERIOD / math.ceil(PERIOD / spec.option.timestep - 1e-6)
        if simplify:
            cheaper.coarsen(spec, self.height, PERIOD)
        limits: dict[str, Any] = {"max_torque": max_torque, "max_speed": max_speed, "motor_ids": motor_ids}
        self.joints = Joints(spec, driven, kp=kp, kd=kd, pose=pose, scale=scales, max_delay=MAX_DELAY, **limits)
        self.held = [name for name in motors if name not in driven]
        self.welded = cheaper.light_joints(spec, anatomy, self.held) if simplify else []
        if self.welded:
            self.joints.weld(spec, self.welded)
        soles = cheaper.keep_only_soles(spec, anatomy) if simplify and self.only_soles_touch else []
        self.terrain = Terrain(
            spec, terrain, cell=round(self.height, 1) or self.height, boxes=not simplify, soles=soles
        )
        self.feet = Feet(spec, bodies={foot.body: foot.centre for foot in anatomy.feet}, forces=True)
        spec.compiler.fusestatic = simplify
        self.model = spec.compile()
        self.frame_skip = round(PERIOD / self.model.opt.timestep)

        heaviest = int(self.model.body_mass.argmax())
        check_number(payload, "payload", -0.9 * self.model.body_mass[heaviest], 100 * anatomy.mass)
        payloads = max(-0.05 * anatomy.mass, -0.5 * self.model.body_mass[heaviest]), 0.15 * anatomy.mass
        colliding = np.flatnonzero(self.model.geom_contype | self.model.geom_conaffinity).tolist()
        given = friction, payload, delay
        self.dynamics = Dynamics(colliding, heaviest, payloads, given, slippery=not self.terrain.is_flat)
        self.twins = anatomy.joint_twins(driven) if twins is None else given_twins(twins, driven)
        self.foot_twins = anatomy.foot_twins()
        self.action_space, count = self.joints.action_space, len(driven)
        self.memory = {**self.memory, "action": (count,), "action_change": (), "dynamics": (5,)}
        self.joints.measurements = _measurements(self.joints)

    def __str__(self) -> str:
        anatomy, guessed = self.anatomy, self.anatomy.guessed_soles
        lines = [
            f"Trunk: {anatomy.trunk}, {self.height:.3g} m above the ground. The robot has {anatomy.mass:.3g} kg.",
            f"Feet: {', '.join(foot.body for foot in anatomy.feet)}."
            + (f" They have no colliding geom, so they stand on {', '.join(guessed)}." if guessed else ""),
            f"Joints: {len(self.joints.names)} driven and {len(self.held)} held, of which {len(self.welded)} are "
            f"welded. Left and right {'differ' if self.twins is None or self.foot_twins is None else 'are alike'}.",
            f"Physics: {self.frame_skip} steps of {1000 * self.model.opt.timestep:.3g} ms for each action.",
        ]
        if unlimited := [servo.joint for servo in self.joints.declared_robot().actuators if not servo.force_limit]:
            lines.append(f"No torque limit: {len(unlimited)} driven joints, such as {unlimited[0]}. Give 'max_torque'.")
        if not (self.model.dof_armature.any() or self.model.actuator_armature.any()):
            lines.append("No rotor inertia, so the joints move more easily than geared ones do. Give 'armature'.")
        return "\n".join([*lines, *self.notes])

    def default_scale(self, model: mujoco.MjModel, joint: str, angle: float, kp: float) -> float:
        """Choose how far an action of 1 moves a joint's target: farther if it is soft for the robot's weight."""
        if model.joint(joint).type[0] != mujoco.mjtJoint.mjJNT_HINGE:
            return self.height / 2
        share = 1 if self.anatomy.pitches(joint) else 0.5  # Steering takes less motion than a stride.
        return round(share * float(np.clip(0.7 * self.weight * self.height / kp, 0.6, 1)), 2)

    def reset(self, sim: Simulations, ids: Array, rng: np.random.Generator) -> None:
        sim.memory["dynamics"][ids] = self.dynamics.randomize(sim, ids, rng, self.joints)
        if self.model.neq:  # A linkage has joints without motors, and then none is welded.
            sim.qpos[ids] = self.anatomy.qpos

    def control(self, sim: Simulations, action: Array) -> None:
        self.joints.control(sim, action)
        self.terrain.follow(sim, self.feet.position(sim))
        sim.memory["action_change"][:] = np.square(action - sim.memory["action"]).sum(1)
        sim.memory["action"][:] = action

    def observe(self, sim: Simulations) -> dict[str, Array]:
        """Give the actor what Unitree's controller can supply, under its names, and the critic the true state."""
        return {
            "base_ang_vel": sim.qvel[:, 3:6],
            "projected_gravity": gravity_direction(sim.qpos[:, 3:7]),
            "joint_pos_rel": self.joints.angles(sim) - self.joints.pose,
            "joint_vel_rel": self.joints.speeds(sim),
            "last_action": sim.memory["action"],
            "privileged_velocity": to_local(sim.qpos[:, 3:7], sim.qvel[:, :3]),
            "privileged_feet": np.hstack([self.feet.contact(sim), self.heights(sim)[1]]),
            "privileged_body": np.column_stack([self.heights(sim)[0], sim.memory["dynamics"]]),
        }

    def mirror(self, obs: Mapping[str, Array], action: Array) -> tuple[dict[str, Array], Array]:
        if self.twins is None or self.foot_twins is None:
            raise NotImplementedError("the robot's left and right differ in this pose. If they are alike, give 'twins'")
        (order, signs), feet = self.twins, self.foot_twins
        mirrored = {
            "base_ang_vel": obs["base_ang_vel"] * [-1, 1, -1],
            "projected_gravity": obs["projected_gravity"] * [1, -1, 1],
            **{name: obs[name][:, order] * signs for name in ("joint_pos_rel", "joint_vel_rel", "last_action")},
            "privileged_velocity": obs["privileged_velocity"] * [1, -1, 1],
            "privileged_feet": obs["privileged_feet"][:, [*feet, *feet + len(feet)]],
            "privileged_body": obs["privileged_body"],
        }
        return mirrored, action[:, order] * signs

    def heights(self, sim: Simulations) -> tuple[Array, Array]:
        """Give the height above the ground of the trunk [simulations] and of the feet [simulations, feet]."""
        feet = self.feet.position(sim)
        ground = self.terrain.height(sim, feet)
        return sim.qpos[:, 2] - ground.mean(1), feet[..., 2] - ground - [foot.radius for foot in self.anatomy.feet]


def _measurements(joints: Joints) -> tuple[Part, ...]:
    """Say for the policy file what the actor's groups measure."""
    names, count = tuple(joints.names), len(joints.names)
    return (
        Part("base_ang_vel", 0, 3, measures="angular_velocity"),
        Part("projected_gravity", 0, 3, measures="gravity"),
        Part("joint_pos_rel", 0, count, measures="joint_position", joints=names, offset=tuple(joints.pose)),
        Part("joint_vel_rel", 0, count, measures="joint_velocity", joints=names),
        Part("last_action", 0, count, measures="last_action"),
    )


def _gains(
    spec: mujoco.MjSpec, model: mujoco.MjModel, kp: ByPattern | None, kd: ByPattern | None
) -> tuple[dict[str, float], dict[str, float]]:
    """Give kp and kd for each motor joint: as given, or else those of the model's servos."""
    motors, own_kp, own_kd = motor_joints(model), {}, {}
    for name in motors:
        terms = [gains(model, index) for index in actuators_on(model, model.joint(name).id)]
        _, stiffness, damping = np.reshape(terms, (-1, 3)).sum(0)
        if stiffness:
            own_kp[name], own_kd[name] = stiffness, damping or model.joint(name).damping[0]
        if stiffness and not damping:  # Such a model keeps the servo's damping in its joint.
            spec.joint(name).damping[:] = 0
    kp, kd = own_kp | by_pattern(kp, motors, "kp"), own_kd | by_pattern(kd, motors, "kd")
    return for_each(kp, motors, motors, "kp", 1e-9), for_each(kd, motors, motors, "kd", 0)
