"""Any legged robot is dropped in any pose, and stands up."""

from collections.abc import Mapping
from typing import Any

import mujoco
import numpy as np

from longrein.robots.legged import gravity_direction
from longrein.robots.legged_task import GRAVITY, LeggedTask
from longrein_base.arrays import Array
from longrein_base.errors import InputError
from longrein_training.envs.tasks.simulations import Simulations

_WIDEST = 2.5  # The farthest that an action moves a joint's target, in radians.


class GetUp(LeggedTask):
    """Makes a legged robot stand up from wherever it has fallen. It also takes the arguments of LeggedTask.

    `onto` drops it on its "side" or its "back", and not in any orientation.
    """

    max_steps = 150
    only_soles_touch = False
    reward_weights: Mapping[str, float] = {
        "upright": 1.0,
        "height": 1.0,
        "pose": 1.5,
        "feet_down": 0.5,
        "spin": -0.1,
        "torque": -0.05,
        "action_change": -0.03,
    }

    def __init__(self, onto: str | None = None, **robot: Any) -> None:
        if onto not in (None, "side", "back"):
            raise InputError(f"'onto' is side or back, not {onto!r}.")
        super().__init__(**robot)
        self.onto = onto

    def default_scale(self, model: mujoco.MjModel, joint: str, angle: float, kp: float) -> float:
        """Let an action reach either end of a joint's range."""
        limits = model.joint(joint).range if model.joint(joint).limited else np.inf
        return round(min(float(np.abs(limits - angle).max()), _WIDEST), 2)

    def reset(self, sim: Simulations, ids: Array, rng: np.random.Generator) -> None:
        super().reset(sim, ids, rng)
        ground = self.terrain.spawn(sim, ids, rng, rng.random(len(ids)))
        model, data = self.model, mujoco.MjData(self.model)
        robot = (model.geom_bodyid > 0) & (model.geom_contype | model.geom_conaffinity).astype(bool)
        for index, floor in zip(ids, ground, strict=True):
            for spread in np.linspace(0.7, 0, 8):  # Until no limb lies in another.
                self.joints.reset(sim, np.array([index]), spread * rng.uniform(-self.joints.scale, self.joints.scale))
                data.qpos = sim.qpos[index]
                data.qpos[:7] = 0, 0, 1e3, *self.draw_orientation(rng)
                mujoco.mj_kinematics(model, data)
                mujoco.mj_collision(model, data)
                if not data.ncon:
                    break
            sim.qpos[index] = data.qpos
            sim.qpos[index, 2] += floor + 0.01 - (data.geom_xpos[robot, 2] - model.geom_rbound[robot]).min()

    def draw_orientation(self, rng: np.random.Generator) -> Array:
        quaternion = rng.normal(size=4)
        if self.onto:
            back = [0, -90, 0] if len(self.anatomy.feet) == 2 else [180, 0, 0]  # A biped's is behind it, not above.
            angles = back if self.onto == "back" else [rng.choice([-90, 90]), 0, 0]
            mujoco.mju_euler2Quat(quaternion, np.radians(angles), "xyz")
        return quaternion / np.linalg.norm(quaternion)

    def reward(self, sim: Simulations, action: Array) -> dict[str, Array]:
        up = self.uprightness(sim)
        is_level = np.clip(2 * up - 1, 0, 1)  # Standing counts only once the robot has rolled over.
        return {
            "upright": (1 + up) / 2,
            "height": is_level * np.minimum(self.heights(sim)[0] / self.height, 1),
            "pose": is_level * np.exp(-2 * np.abs(self.joints.angles(sim) - self.joints.pose).mean(1)),
            "feet_down": is_level * self.feet.contact(sim).mean(1),
            "spin": np.square(sim.qvel[:, 3:6]).sum(1) * self.height / GRAVITY,
            "torque": np.square(self.joints.torques(sim) / (self.weight * self.height)).sum(1),
            "action_change": sim.memory["action_change"],
        }

    def metrics(self, sim: Simulations) -> dict[str, Array]:
        return {"is_success": (self.uprightness(sim) > 0.95) & (self.heights(sim)[0] > 0.8 * self.height)}

    def uprightness(self, sim: Simulations) -> Array:
        """Give 1 for a robot whose trunk is level, and -1 for one that is upside down."""
        return -gravity_direction(sim.qpos[:, 3:7])[:, 2]

    mirror = LeggedTask.mirror  # It still holds for the hooks above.
