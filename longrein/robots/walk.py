"""Any quadruped or biped follows a commanded velocity, with only the sensors that a real robot has."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from longrein.robots.dynamics import check_number, check_numbers
from longrein.robots.legged import gravity_direction, to_local
from longrein.robots.legged_task import GRAVITY, PERIOD, LeggedTask
from longrein.robots.terrain import LEVELS
from longrein_base.arrays import Array
from longrein_base.errors import InputError
from longrein_policy.robot import Part
from longrein_training.envs.tasks.simulations import Simulations

STANDING_COMMAND = 0.1  # A smaller command means to stand, since a joystick never gives zero.


class Walk(LeggedTask):
    """Makes a legged robot follow a commanded velocity. It also takes the arguments of LeggedTask.

    Lengths, times and forces in the rewards are in units of the robot's height and weight, so one set of weights
    serves robots of any size. `gait` has each foot's phase, from 0 to 1.
    """

    max_steps = 500
    memory: Mapping[str, tuple[int, ...]] = {"command": (3,), "first_phase": (), "velocity": (3,), "progress": (2,)}
    # Each is from 0 to 1: how hard commands and pushes are, and how hard the ground is.
    persistent: Mapping[str, tuple[int, ...]] = {"level": (), "terrain_level": ()}
    reward_weights: Mapping[str, float] = {
        "speed": 3.0,
        "yaw": 2.75,
        "lag": -5.0,
        "yaw_lag": -3.5,
        "stride": 1.0,
        "gait": 0.5,
        "foot_height": 1.0,
        "swing_load": -0.5,
        "fold": -1.5,
        "slip": -0.6,
        "crossing": -3.0,
        "bounce": -1.5,
        "sway": -0.65,
        "tilt": -5.0,
        "height": -5.0,
        "pose": -0.1,
        "torque": -0.15,
        "action_change": -0.08,
        "fidget": -0.04,
        "fall": -20.0,
    }

    def __init__(
        self,
        command: Sequence[float] | None = None,
        push: float | None = None,
        max_command: Sequence[float] | None = None,
        gait: Sequence[float] | None = None,
        stride_rate: float | None = None,
        lift: float | None = None,
        scan: bool = False,
        **robot: Any,
    ) -> None:
        check_numbers(command, "command", 3, "forward, sideways, yaw")
        check_numbers(max_command, "max_command", 3, "forward, sideways, yaw")
        check_number(push, "push", 0, 100)
        check_number(stride_rate, "stride_rate", 0.1, 10)
        check_number(lift, "lift", 0.001, 10)
        if not isinstance(scan, bool):
            raise InputError(f"'scan' is true or false, not {scan!r}.")
        super().__init__(**robot)
        anatomy, joints, height = self.anatomy, self.joints, self.height
        x, y, _ = np.array([foot.place for foot in anatomy.feet]).T
        check_numbers(gait, "gait", len(y), ", ".join(f"the phase of {foot.body}" for foot in anatomy.feet))
        if gait is None and len(y) not in (2, 4):
            raise InputError(f"The robot has {len(y)} feet. Give 'gait', with each one's phase from 0 to 1, or 'feet'.")

        self.command, self.push, self.is_biped = command, push, len(y) == 2
        self.top_speed = min(1.0, math.sqrt(height / 0.25))  # In m/s. A small robot is asked for less.
        self.max_command = np.abs([self.top_speed, self.top_speed / 2, 1.0] if max_command is None else max_command)
        # Two legs take turns, and of four the diagonal ones swing together.
        is_second = y < 0 if self.is_biped else (x > x.mean()) == (y < 0)
        self.gait = 0.5 * is_second if gait is None else np.array(gait)
        self.stride_rate = stride_rate or round((0.47 if self.is_biped else 0.4) * math.sqrt(GRAVITY / height), 2)
        least = lift or height * (0.11 if self.is_biped else 0.27)
        self.lift = least if lift or self.terrain.is_flat else 1.8 * least
        folds = self.lift / least * np.column_stack([anatomy.fold(foot, joints.names, least) for foot in anatomy.feet])
        self.folding = folds / np.square(folds).sum(0)  # Turns joint angles into how far each leg is folded.
        self.places = x + 1j * y  # Complex numbers make short work of vectors in the plane.
        self.sides = np.sign(y) / np.abs(y).sum()
        self.pose_weights = np.array([1 if n in anatomy.legs and anatomy.pitches(n) else 5 for n in joints.names])
        self.scan_group = "height_scan" if scan else None if self.terrain.is_flat else "privileged_scan"
        # A biped that is told to stand steps on the spot, which makes it fall less.
        self.stands_below = None if self.is_biped else STANDING_COMMAND
        joints.measurements += (
            Part("velocity_commands", 0, 3, measures="command", ranges=tuple((-top, top) for top in self.max_command)),
            Part("gait_phase", 0, 2, measures="clock", period=1 / self.stride_rate, zero_below=self.stands_below),
        )

    def __str__(self) -> str:
        gait = f"Gait: phases {self.gait.tolist()} at {self.stride_rate:g} Hz, with feet lifted by {self.lift:.2g} m."
        return f"{super().__str__()}\n{gait}"

    def reset(self, sim: Simulations, ids: Array, rng: np.random.Generator) -> None:
        super().reset(sim, ids, rng)
        count = len(ids)
        level = sim.persistent["terrain_level"][ids] if sim.training else rng.random(count)
        ground = self.terrain.spawn(sim, ids, rng, level)
        heading = rng.uniform(-np.pi, np.pi, count) * (self.command is None)
        sim.qpos[ids, :7] = 0
        sim.qpos[ids, 2] = ground + self.anatomy.height + 0.02
        sim.qpos[ids, 3], sim.qpos[ids, 6] = np.cos(heading / 2), np.sin(heading / 2)
        self.joints.reset(sim, ids, 0.1 * self.joints.scale * rng.uniform(-1, 1, (count, len(self.joints.names))))
        sim.memory["first_phase"][ids] = rng.random(count)
        sim.memory["command"][ids] = self.draw_commands(sim, ids, rng)

    def draw_commands(self, sim: Simulations, ids: Array, rng: np.random.Generator) -> Array:
        if self.command is not None:
            return np.tile(self.command, (len(ids), 1))
        reach = 0.5 + 0.7 * sim.persistent["level"][ids, None] if sim.training else 1
        is_moving = rng.random((len(ids), 1)) > 0.1
        commands = rng.uniform(-1, 1, (len(ids), 3))
        if sim.training and not self.terrain.is_flat:  # Most commands lead in circles, which cross little ground.
            is_straight = rng.random(len(ids)) < 0.5
            commands[is_straight] = [0.6, 0, 0] + commands[is_straight] * [0.3, 0.1, 0.1]
        return is_moving * reach * self.max_command * commands

    def after_step(self, sim: Simulations) -> None:
        level, command, velocity = sim.persistent["level"], sim.memory["command"], sim.memory["velocity"]
        redrawn, pushed = map(np.flatnonzero, sim.rng.random((2, sim.nsim)) < PERIOD / 5)  # Each about every 5 s.
        command[redrawn] = self.draw_commands(sim, redrawn, sim.rng)
        push = 0.5 * self.top_speed * sim.training * level[pushed, None] if self.push is None else self.push
        sim.qvel[pushed, :2] += push * sim.rng.uniform(-1, 1, (len(pushed), 2))
        velocity[:] = to_local(sim.qpos[:, 3:7], sim.qvel[:, :3])
        level[:] = np.clip(level + 0.001 * np.sign(0.3 * self.top_speed - self.errors(sim)[0]), 0, 1)
        sim.memory["progress"] += np.column_stack(
            [np.vecdot(one[:, :2], command[:, :2]) for one in (velocity, command)]
        )

    def observe(self, sim: Simulations) -> dict[str, Array]:
        angle = 2 * np.pi * self.phase(sim)
        obs = super().observe(sim)
        obs["velocity_commands"] = sim.memory["command"]
        obs["gait_phase"] = np.column_stack([np.sin(angle), np.cos(angle)]) * ~self.is_standing(sim)[:, None]
        if self.scan_group:
            obs[self.scan_group] = self.terrain.scan(sim, sim.qpos[:, :3], sim.qpos[:, 3:7]).reshape(sim.nsim, -1)
            obs["privileged_rise"] = self.rise(sim)
        return obs

    def mirror(self, obs: Mapping[str, Array], action: Array) -> tuple[dict[str, Array], Array]:
        mirrored, action = super().mirror(obs, action)
        shift = np.cos(2 * np.pi * (self.gait[self.foot_twins] - self.gait))  # It is -1 if the sides take turns.
        if not np.allclose(shift, np.sign(shift[0])):
            raise NotImplementedError("in this 'gait', left and right neither take turns nor move together")
        mirrored["velocity_commands"] = obs["velocity_commands"] * [1, -1, -1]
        mirrored["gait_phase"] = obs["gait_phase"] * np.sign(shift[0])
        if self.scan_group:
            mirrored[self.scan_group] = obs[self.scan_group].reshape(-1, 7, 5)[..., ::-1].reshape(len(action), -1)
            mirrored["privileged_rise"] = obs["privileged_rise"][:, self.foot_twins]
        return mirrored, action

    def reward(self, sim: Simulations, action: Array) -> dict[str, Array]:
        speed_error, yaw_error = self.errors(sim)
        contact, swing, (height, foot_heights) = self.feet.contact(sim), self.swing(sim), self.heights(sim)
        angles = self.joints.angles(sim) - self.joints.pose
        feet = to_local(sim.qpos[:, None, 3:7], self.feet.position(sim) - sim.qpos[:, None, :3])
        strictness = 1 if self.terrain.is_flat else 0.3  # Uneven ground asks for uneven postures.
        insistence = 2 if self.is_biped or not self.terrain.is_flat else 1  # Where a step is risky, it would shuffle.
        level = sim.persistent["level"]  # Haste and smoothness are asked only of a robot that can walk.
        too_low = swing + ((swing > 0) * self.rise(sim) - foot_heights) / self.lift
        lifted = 1 - 2 * np.maximum(too_low, -strictness * too_low).clip(0, 1).mean(1)  # 1 if all feet are right.
        credit = np.clip(lifted / 0.7, 0, 1) if self.is_biped else 1  # A shuffle earns little by following commands.
        slip = (contact * np.square(self.feet.velocity(sim)[..., :2]).sum(2)).sum(1)
        return {
            "speed": credit * np.exp(-speed_error / (0.45 * self.top_speed)),
            "yaw": credit * np.exp(-yaw_error / 0.4),
            # These two have a slope far from the command too.
            "lag": level * np.minimum(speed_error / self.top_speed, 2),
            "yaw_lag": level * np.minimum(yaw_error, 1),
            "stride": credit * insistence * strictness * np.exp(-self.stride_error(sim, feet) / (0.4 * self.top_speed)),
            "gait": insistence * (contact == (swing == 0)).mean(1),
            # These three have a slope while all feet are down. Without them, a biped only learns to stand.
            "foot_height": insistence * lifted,
            "swing_load": insistence * np.clip(((swing > 0) * self.feet.force(sim)[..., 2]).sum(1) / self.weight, 0, 1),
            "fold": insistence * strictness * (angles @ self.folding - swing).var(1),
            "slip": slip / (GRAVITY * self.height) / strictness,  # On a slope, grip counts for more.
            "crossing": np.maximum(0.7 - feet[..., 1] @ self.sides, 0),  # The simplified legs pass through each other.
            "bounce": strictness * np.square(sim.qvel[:, 2]) / (GRAVITY * self.height),
            "sway": np.square(sim.qvel[:, 3:5]).sum(1) * self.height / GRAVITY,
            "tilt": strictness * np.square(gravity_direction(sim.qpos[:, 3:7])[:, :2]).sum(1),
            "height": np.square(height / self.height - 1),
            "pose": np.square(angles) @ self.pose_weights,
            "torque": np.square(self.joints.torques(sim) / (self.weight * self.height)).sum(1),
            "action_change": (1 + 6 * level * strictness) * sim.memory["action_change"],
            "fidget": self.is_standing(sim) * np.abs(self.joints.speeds(sim)).sum(1),
            "fall": (1 + 9 * level) * self.terminated(sim),  # A robot that lags must not gain by ending its episode.
        }

    def terminated(self, sim: Simulations) -> Array:
        return (gravity_direction(sim.qpos[:, 3:7])[:, 2] > -0.6) | (self.heights(sim)[0] < 0.5 * self.height)

    def truncated(self, sim: Simulations) -> Array:
        return self.terrain.is_crossed(sim.qpos)

    def end_episodes(self, sim: Simulations, ids: Array) -> None:
        """Make the ground harder for a robot that kept up with its commands, and easier for one that fell or stuck."""
        made, asked = sim.memory["progress"][ids].T
        change = np.select([self.terminated(sim)[ids] | (made < 0.4 * asked), made > 0.6 * asked], [-1, 1])
        sim.persistent["terrain_level"][ids] = np.clip(sim.persistent["terrain_level"][ids] + change / LEVELS, 0, 1)

    def metrics(self, sim: Simulations) -> dict[str, Array]:
        speed_error, yaw_error = self.errors(sim)
        metrics = {"tracking_error": speed_error, "yaw_error": yaw_error, "level": sim.persistent["level"]}
        if not self.terrain.is_flat:
            metrics |= {"terrain_level": sim.persistent["terrain_level"], "is_success": self.truncated(sim)}
        return metrics

    def phase(self, sim: Simulations) -> Array:
        """Count the strides. As in Unitree's controller, this goes on while the robot stands."""
        return sim.memory["first_phase"] + self.stride_rate * sim.time

    def swing(self, sim: Simulations) -> Array:
        """Give how high each foot should be [simulations, feet], from 0 to 1. All are down between two steps."""
        wave = np.sin(2 * np.pi * (self.phase(sim)[:, None] + self.gait))
        return np.maximum(wave - 0.15, 0) / 0.85 * ~self.is_standing(sim)[:, None]

    def stride_error(self, sim: Simulations, feet: Array) -> Array:
        """Measure in m/s how far the feet's stride is from the command's. Moving them all alike, to balance, is free.

        A step changes the trunk's speed only later, so a biped learns far sooner from this than from its speed.
        """
        forward, sideways, yaw = sim.memory["command"].T[..., None]
        velocity = forward + 1j * (sideways + yaw * self.places)
        sweep = -velocity * np.cos(2 * np.pi * (self.phase(sim)[:, None] + self.gait))
        room = 0.5j * np.sign(self.sides) * np.abs(sideways)  # Steps to the side need a wider stance.
        miss = 4 * self.stride_rate * (feet[..., 0] + 1j * feet[..., 1] - self.places) - sweep - room
        return np.abs(miss - miss.mean(1, keepdims=True)).mean(1)

    def rise(self, sim: Simulations) -> Array:
        """Give how much higher the ground is where the command takes each foot next [simulations, feet]."""
        feet = self.feet.position(sim)
        ahead = to_local(sim.qpos[:, 3:7] * [1, -1, -1, -1], sim.memory["command"] * [1, 1, 0]) / (3 * self.stride_rate)
        return np.maximum(self.terrain.height(sim, feet + ahead[:, None]) - self.terrain.height(sim, feet), 0)

    def is_standing(self, sim: Simulations) -> Array:
        """Tell which robots should keep their feet still. Their clock reads zero."""
        return np.linalg.norm(sim.memory["command"], axis=1) < (self.stands_below or 0)

    def errors(self, sim: Simulations) -> tuple[Array, Array]:
        """Measure how far the velocity (m/s) and the yaw rate (rad/s) are from the command."""
        command = sim.memory["command"]
        return np.hypot(*(sim.memory["velocity"][:, :2] - command[:, :2]).T), np.abs(sim.qvel[:, 5] - command[:, 2])
