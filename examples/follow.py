"""A robot that follows a rolling ball, which it sees only with a depth camera. See docs/images.md."""

import mujoco
import numpy as np
from gymnasium.spaces import Box

import longrein
from longrein import Simulations

MODEL = """
<mujoco>
  <option timestep="0.025" integrator="implicitfast" gravity="0 0 0"/>
  <default><geom contype="0" conaffinity="0"/></default>
  <worldbody>
    <geom type="plane" size="0 0 1" rgba="0.7 0.72 0.75 1"/>
    <body name="ball" mocap="true" pos="1 0 0.15"><geom size="0.15" rgba="0.9 0.3 0.2 1"/></body>
    <body name="robot" pos="0 0 0.06">
      <joint type="slide" axis="1 0 0"/>
      <joint type="slide" axis="0 1 0"/>
      <joint axis="0 0 1"/>
      <geom type="box" size="0.14 0.1 0.05" mass="2" rgba="0.1 0.4 0.8 1"/>
      <site name="wheels"/>
      <camera name="eye" pos="0.1 0 0.15" xyaxes="0 -1 0 0 0 1" fovy="90"/>
      <camera name="track" mode="track" pos="-1.2 -1.6 1.6" xyaxes="0.8 -0.6 0 0.37 0.5 0.78"/>
    </body>
  </worldbody>
  <actuator>
    <velocity site="wheels" gear="1 0 0 0 0 0" kv="10"/>
    <velocity site="wheels" gear="0 0 0 0 0 1" kv="0.1"/>
    <velocity site="wheels" gear="0 1 0 0 0 0" kv="40"/>
  </actuator>
</mujoco>"""
SIDE, FAR = 32, 3.0  # The camera's pixels each way, and its range in metres.
GAP, BALL_SPEED = 0.7, 0.5


class Follow(longrein.MujocoTask):
    frame_skip, max_steps = 4, 100
    memory = {"ball_heading": ()}  # noqa: RUF012
    action_space = Box(-1, 1, (2,))

    def __init__(self) -> None:
        self.model = mujoco.MjModel.from_xml_string(MODEL)
        self.eye, self.robot = self.model.camera("eye").id, self.model.body("robot").id
        # A camera looks along its -z. With z = -1, a ray's length is the pixel's depth.
        ticks = np.linspace(-1, 1, SIDE) * np.tan(np.radians(self.model.cam_fovy[self.eye] / 2))
        right, up = np.meshgrid(ticks, -ticks)
        self.rays = np.column_stack([right.ravel(), up.ravel(), -np.ones(SIDE * SIDE)])

    def reset(self, sim: Simulations, ids: np.ndarray, rng: np.random.Generator) -> None:
        bearing, distance = rng.uniform(-0.6, 0.6, len(ids)), rng.uniform(0.6, 2, len(ids))
        sim.mocap_pos[ids, 0, :2] = distance[:, None] * direction(bearing)
        sim.memory["ball_heading"][ids] = rng.uniform(-np.pi, np.pi, len(ids))

    def control(self, sim: Simulations, action: np.ndarray) -> None:
        sim.ctrl[:, :2] = action * [1.0, 2.5]  # m/s and rad/s. The third actuator keeps the wheels from sliding.

    def after_step(self, sim: Simulations) -> None:
        sim.memory["ball_heading"] += sim.rng.normal(0, 0.3, sim.nsim)
        sim.mocap_pos[:, 0, :2] += 0.1 * BALL_SPEED * direction(sim.memory["ball_heading"])

    def observe(self, sim: Simulations) -> dict[str, np.ndarray]:
        origins, axes = sim.cam_xpos[:, self.eye, None], sim.cam_xmat[:, self.eye].reshape(-1, 3, 3)
        depth, _ = sim.ray(origins, self.rays @ axes.transpose(0, 2, 1), bodyexclude=self.robot)
        depth = np.where(depth < 0, FAR, np.minimum(depth, FAR))  # A ray that hits nothing gives -1.
        return {"depth": depth.reshape(-1, SIDE, SIDE), "privileged_ball": self.ball(sim)}

    def reward(self, sim: Simulations, action: np.ndarray) -> np.ndarray:
        return np.exp(-2 * np.linalg.norm(self.ball(sim) - [GAP, 0], axis=1))

    def ball(self, sim: Simulations) -> np.ndarray:
        """Measure how far the ball is ahead of the robot, and to its left."""
        offset, yaw = sim.mocap_pos[:, 0, :2] - sim.qpos[:, :2], sim.qpos[:, 2]
        return np.column_stack([(offset * direction(angle)).sum(1) for angle in (yaw, yaw + np.pi / 2)])


def direction(angle: np.ndarray) -> np.ndarray:
    return np.column_stack([np.cos(angle), np.sin(angle)])
