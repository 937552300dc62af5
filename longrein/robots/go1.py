"""Unitree's Go1 follows a commanded velocity, with only the sensors that the real robot has."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import mujoco
import numpy as np
from gymnasium.spaces import Box

from longrein.robots.dynamics import MAX_DELAY, Dynamics, check_number, check_numbers
from longrein.robots.joints import Joints, motor_joints
from longrein.robots.legged import Feet, gravity_direction, to_local
from longrein_base.arrays import Array
from longrein_training.envs.tasks.simulations import Simulations
from longrein_training.envs.tasks.task import MujocoTask

LEGS = ("FR", "FL", "RR", "RL")  # Each has a hip, a thigh and a calf joint, in that order.
STANDING = np.tile([0, 0.85, -1.6], 4)  # Joint angles.
STANDING_HEIGHT = 0.3
PERIOD = 0.02  # Seconds between actions.
KP, KD, ACTION_SCALE = 30.0, 0.7, 0.6
MAX_COMMAND = np.array([1.0, 0.5, 1.0])  # Forward and sideways in m/s, and yaw in rad/s.
STRIDE_HZ, FOOT_LIFT, FOOT_RADIUS = 2.5, 0.08, 0.023
TROT = np.array([1.0, -1, -1, 1])  # Diagonal legs swing together.
OTHER_SIDE = [1, 0, 3, 2]  # For each leg.


class Go1Walk(MujocoTask):
    """Makes Unitree's Go1 follow a commanded velocity.

    `command`, `friction`, `payload` (kg) and `delay` (s) are drawn for each episode unless they are given.
    `push` is the largest kick in m/s; by default there are kicks only in training. `model` is an MJCF file of a Go1.
    """

    max_steps = 500
    action_space = Box(-1, 1, (12,))
    memory: Mapping[str, tuple[int, ...]] = {
        "command": (3,),
        "action": (12,),
        "action_change": (),
        "velocity": (3,),
        "dynamics": (5,),
    }
    persistent: Mapping[str, tuple[int, ...]] = {"level": ()}  # 0 to 1: how hard commands and pushes are.
    noise: Mapping[str, float | Array] = {"gyro": 0.2, "gravity": 0.05, "joint_angles": 0.01, "joint_speeds": 1.5}
    reward_weights: Mapping[str, float] = {
        "speed": 1.5,
        "yaw": 1.0,
        "gait": 0.5,
        "foot_height": 0.5,
        "slip": -0.1,
        "bounce": -0.5,
        "sway": -0.02,
        "tilt": -5.0,
        "height": -30.0,
        "pose": -0.1,
        "torque": -1e-4,
        "action_change": -0.03,
        "fidget": -0.04,
        "fall": -20.0,
    }

    def __init__(
        self,
        command: Sequence[float] | None = None,
        friction: float | None = None,
        payload: float | None = None,
        delay: float | None = None,
        push: float | None = None,
        model: str | None = None,
        reward_weights: Mapping[str, float] | None = None,
    ) -> None:
        check_numbers(command, "command", 3, "forward, sideways, yaw")
        check_number(push, "push", 0, 100)
        self.command, self.push = command, push
        self.reward_weights = {**self.reward_weights, **(reward_weights or {})}

        spec = mujoco.MjSpec.from_file(str(model or Path(__file__).with_name("go1.xml")))
        for joint in spec.joints:
            joint.damping[:] = 0  # Some models hold the controller's damping there.
        pose = dict(zip(motor_joints(spec.compile()), STANDING, strict=True))
        self.joints = Joints(spec, kp=KP, kd=KD, pose=pose, scale=ACTION_SCALE, max_delay=MAX_DELAY)
        self.feet = Feet(spec, LEGS)
        self.model = spec.compile()
        self.frame_skip = round(PERIOD / self.model.opt.timestep)
        self.trunk, self.foot_geoms = self.model.body("trunk").id, [self.model.geom(leg).id for leg in LEGS]
        self.dynamics = Dynamics(self.foot_geoms, self.trunk, (-1, 2.5), (friction, payload, delay))

    def reset(self, sim: Simulations, ids: Array, rng: np.random.Generator) -> None:
        count = len(ids)
        sim.qpos[ids, 2] = STANDING_HEIGHT + 0.03
        sim.qpos[ids, 7:] = STANDING + rng.uniform(-0.1, 0.1, (count, 12))
        sim.ctrl[ids] = STANDING  # The motors' target until the first action has passed the delay.
        sim.memory["command"][ids] = self.draw_commands(sim, ids, rng)
        sim.memory["dynamics"][ids] = self.dynamics.randomize(sim, ids, rng, self.joints)

    def draw_commands(self, sim: Simulations, ids: Array, rng: np.random.Generator) -> Array:
        if self.command is not None:
            return np.tile(self.command, (len(ids), 1))
        reach = 0.5 + 0.7 * sim.persistent["level"][ids, None] if sim.training else 1
        is_moving = rng.random((len(ids), 1)) > 0.1
        return is_moving * reach * rng.uniform(-MAX_COMMAND, MAX_COMMAND, (len(ids), 3))

    def control(self, sim: Simulations, action: Array) -> None:
        sim.ctrl[:] = STANDING + ACTION_SCALE * action
        sim.memory["action_change"][:] = np.square(action - sim.memory["action"]).sum(1)
        sim.memory["action"][:] = action

    def after_step(self, sim: Simulations) -> None:
        level = sim.persistent["level"]
        is_due = sim.rng.random((2, sim.nsim)) < PERIOD / 5  # Each about every 5 s.
        redrawn, pushed = is_due[0].nonzero()[0], is_due[1].nonzero()[0]
        if self.command is None and redrawn.size:
            sim.memory["command"][redrawn] = self.draw_commands(sim, redrawn, sim.rng)
        if pushed.size:
            push = 0.5 * sim.training * level[pushed, None] if self.push is None else self.push
            sim.qvel[pushed, :2] += push * sim.rng.uniform(-1, 1, (len(pushed), 2))
        sim.memory["velocity"][:] = to_local(sim.qpos[:, 3:7], sim.qvel[:, :3])
        level[:] = (level + 0.001 * np.sign(0.25 - self.errors(sim)[0])).clip(0.0, 1.0)

    def observe(self, sim: Simulations) -> dict[str, Array]:
        memory = sim.memory
        true_state = [memory["velocity"], sim.qpos[:, 2], self.feet.contact(sim), self.feet.position(sim)[..., 2]]
        return {
            "gyro": sim.qvel[:, 3:6],
            "gravity": gravity_direction(sim.qpos[:, 3:7]),
            "command": memory["command"],
            "clock": self.clock(sim),
            "joint_angles": sim.qpos[:, 7:],
            "joint_speeds": sim.qvel[:, 6:],
            "last_action": memory["action"],
            "privileged": np.column_stack([*true_state, memory["dynamics"]]),
        }

    def reward(self, sim: Simulations, action: Array) -> dict[str, Array]:
        speed_error, yaw_error = self.errors(sim)
        contact, swing = self.feet.contact(sim), self.clock(sim)[:, :1] * TROT  # A foot swings while this is above 0.
        height_error = self.feet.position(sim)[..., 2] - FOOT_RADIUS - FOOT_LIFT * np.maximum(swing, 0)
        return {
            "speed": np.exp(-speed_error / 0.3),
            "yaw": np.exp(-yaw_error / 0.4),
            "gait": (contact == (swing <= 0.1)).sum(1) / len(LEGS),
            "foot_height": np.exp(-np.square(height_error).sum(1) / 0.004),
            "slip": (contact * np.square(self.feet.velocity(sim)[..., :2]).sum(2)).sum(1),
            "bounce": np.square(sim.qvel[:, 2]),
            "sway": np.square(sim.qvel[:, 3:5]).sum(1),
            "tilt": np.square(gravity_direction(sim.qpos[:, 3:7])[:, :2]).sum(1),
            "height": np.square(sim.qpos[:, 2] - STANDING_HEIGHT),
            "pose": np.square(sim.qpos[:, 7:] - STANDING).sum(1),
            "torque": np.square(sim.actuator_force).sum(1),
            "action_change": sim.memory["action_change"],
            "fidget": ~sim.memory["command"].any(1) * np.abs(sim.qvel[:, 6:]).sum(1),
            "fall": self.terminated(sim),
        }

    def terminated(self, sim: Simulations) -> Array:
        return (gravity_direction(sim.qpos[:, 3:7])[:, 2] > -0.7) | (sim.qpos[:, 2] < 0.17)

    def metrics(self, sim: Simulations) -> dict[str, Array]:
        speed_error, yaw_error = self.errors(sim)
        return {"tracking_error": speed_error, "yaw_error": yaw_error, "level": sim.persistent["level"]}

    def mirror(self, obs: Mapping[str, Array], action: Array) -> tuple[dict[str, Array], Array]:
        def joints(values: Array) -> Array:
            return (values.reshape(-1, 4, 3)[:, OTHER_SIDE] * [-1, 1, 1]).reshape(-1, 12)

        velocity, height, contact, foot_height, dynamics = np.split(obs["privileged"], [3, 4, 8, 12], 1)
        true_state = [velocity * [1, -1, 1], height, contact[:, OTHER_SIDE], foot_height[:, OTHER_SIDE]]
        mirrored = {
            "gyro": obs["gyro"] * [-1, 1, -1],
            "gravity": obs["gravity"] * [1, -1, 1],
            "command": obs["command"] * [1, -1, -1],
            "clock": -obs["clock"],  # Half a stride later, the other pair of legs swings.
            "joint_angles": joints(obs["joint_angles"]),
            "joint_speeds": joints(obs["joint_speeds"]),
            "last_action": joints(obs["last_action"]),
            "privileged": np.column_stack([*true_state, dynamics]),
        }
        return mirrored, joints(action)

    def clock(self, sim: Simulations) -> Array:
        """Give the sine and cosine of the stride's phase. Both are zero while the command is to stand."""
        phase = 2 * np.pi * STRIDE_HZ * sim.time
        return (np.array([np.sin(phase), np.cos(phase)]) * sim.memory["command"].any(1)).T

    def errors(self, sim: Simulations) -> tuple[Array, Array]:
        """Measure how far the velocity (m/s) and the yaw rate (rad/s) are from the command."""
        command = sim.memory["command"]
        miss = sim.memory["velocity"] - command
        return np.hypot(miss[:, 0], miss[:, 1]), np.abs(sim.qvel[:, 5] - command[:, 2])
