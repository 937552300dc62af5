"""A small four-legged robot that is dropped in any pose and learns to stand up. See docs/own-robot.md."""

import mujoco
import numpy as np
from gymnasium.spaces import Box

import longrein
from longrein import Simulations

LEG = """
<body pos="{x} {y} 0">
  <joint name="{name}_roll" axis="1 0 0" range="-2.2 2.2"/>
  <joint name="{name}_pitch" axis="0 1 0" range="-2.2 2.2"/>
  <geom type="capsule" fromto="0 0 0 0 0 -0.11" mass="0.15"/>
  <body pos="0 0 -0.11">
    <joint name="{name}_knee" axis="0 1 0" range="-2.4 2.4"/>
    <geom type="capsule" fromto="0 0 0 0 0 -0.11" mass="0.1" rgba="0.2 0.2 0.25 1"/>
  </body>
</body>"""
MODEL = """
<mujoco>
  <compiler angle="radian"/>
  <option timestep="0.01" integrator="implicitfast"/>
  <default>
    <joint armature="0.01" damping="0.02"/>
    <geom size="0.016" contype="1" conaffinity="0" rgba="0.9 0.5 0.15 1"/>
    <position kp="{kp}" kv="{kd}" forcerange="-3 3"/>
  </default>
  <asset>
    <texture type="skybox" builtin="gradient" rgb1="0.7 0.8 0.9" rgb2="1 1 1" width="64" height="64"/>
    <texture name="tiles" type="2d" builtin="checker" rgb1="0.6 0.62 0.65" rgb2="0.8 0.8 0.8" width="64" height="64"/>
    <material name="tiles" texture="tiles" texrepeat="3 3" texuniform="true"/>
  </asset>
  <worldbody>
    <light pos="0 -1 3" dir="0 0.3 -1" directional="true"/>
    <geom name="floor" type="plane" size="5 5 1" conaffinity="1" priority="1" material="tiles" rgba="1 1 1 1"/>
    <body name="trunk" pos="0 0 0.3">
      <freejoint/>
      <camera name="track" mode="trackcom" pos="0.6 -0.7 0.3" xyaxes="0.76 0.65 0 -0.2 0.24 0.95"/>
      <geom type="box" size="0.15 0.06 0.035" mass="1.5"/>
      <geom type="box" size="0.08 0.035 0.004" pos="0 0 0.035" mass="0" contype="0" rgba="0.1 0.4 0.8 1"/>
      {legs}
    </body>
  </worldbody>
  <actuator>{motors}</actuator>
</mujoco>"""
HIPS = {"fl": (0.12, 0.08), "fr": (0.12, -0.08), "hl": (-0.12, 0.08), "hr": (-0.12, -0.08)}
STANDING = np.tile([0, 0.6, -1.2], 4)  # Joint angles.
STANDING_HEIGHT = 0.19


class GetUp(longrein.MujocoTask):
    frame_skip = 4
    max_steps = 100
    memory = {"last_action": (12,)}  # noqa: RUF012
    noise = {"gravity": 0.05, "spin": 0.2}  # noqa: RUF012
    reward_weights = {"restless": -0.002}  # noqa: RUF012
    action_space = Box(-1, 1, (12,))

    def __init__(self, kp: float = 12, kd: float = 0.4) -> None:
        legs = "".join(LEG.format(name=name, x=x, y=y) for name, (x, y) in HIPS.items())
        motors = "".join(f'<position joint="{leg}_{part}"/>' for leg in HIPS for part in ("roll", "pitch", "knee"))
        self.model = mujoco.MjModel.from_xml_string(MODEL.format(kp=kp, kd=kd, legs=legs, motors=motors))
        self.trunk, self.floor = self.model.body("trunk").id, self.model.geom("floor").id

    def reset(self, sim: Simulations, ids: np.ndarray, rng: np.random.Generator) -> None:
        roll = rng.uniform(-np.pi, np.pi, len(ids))
        sim.qpos[ids, 2] = 0.25
        sim.qpos[ids, 3], sim.qpos[ids, 4] = np.cos(roll / 2), np.sin(roll / 2)
        sim.qpos[ids, 7:] = rng.uniform(-2, 2, (len(ids), 12))
        sim.expand("body_mass")[ids, self.trunk] = rng.uniform(1.2, 1.8, len(ids))
        sim.expand("geom_friction")[ids, self.floor, 0] = rng.uniform(0.6, 1.2, len(ids))

    def control(self, sim: Simulations, action: np.ndarray) -> None:
        sim.ctrl[:] = STANDING + 2 * action  # Targets for the PD controllers.
        sim.memory["last_action"][:] = action

    def observe(self, sim: Simulations) -> dict[str, np.ndarray]:
        mass, friction = sim.expand("body_mass")[:, self.trunk], sim.expand("geom_friction")[:, self.floor, 0]
        return {
            "joints": np.hstack([sim.qpos[:, 7:], sim.qvel[:, 6:]]),
            "gravity": -sim.xmat[:, self.trunk, 6:],  # In the trunk's frame, as an IMU gives it.
            "spin": sim.qvel[:, 3:6],
            "last_action": sim.memory["last_action"],
            "privileged": np.column_stack([sim.qpos[:, 2], sim.qvel[:, :3], mass, friction]),
        }

    def reward(self, sim: Simulations, action: np.ndarray) -> dict[str, np.ndarray]:
        upright = sim.xmat[:, self.trunk, 8]  # 1 on its feet, -1 on its back.
        return {
            "upright": upright,
            "height": (upright > 0.8) * np.minimum(sim.qpos[:, 2] / STANDING_HEIGHT, 1),
            "posture": (upright > 0.8) * np.exp(-np.square(sim.qpos[:, 7:] - STANDING).mean(1)),
            "restless": np.square(sim.qvel[:, 6:]).mean(1),
        }

    def metrics(self, sim: Simulations) -> dict[str, np.ndarray]:
        height = sim.qpos[:, 2]
        return {"height": height, "is_success": (sim.xmat[:, self.trunk, 8] > 0.9) & (height > 0.15)}
