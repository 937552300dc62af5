"""The environments of the runs in fixtures/. Those runs are never made again, so these must not change."""

import gymnasium
import mujoco
import numpy as np
from gymnasium import spaces

import longrein

SLIDER = """
<mujoco>
  <worldbody><body><joint name="x" type="slide" axis="1 0 0" damping="1"/><geom size="0.1"/></body></worldbody>
  <actuator><motor joint="x" gear="20" ctrlrange="-1 1"/></actuator>
</mujoco>"""


class Slider(longrein.MujocoTask):
    """Has memory, a randomised model, a derived field and a privileged group."""

    frame_skip, max_steps = 5, 13
    memory = {"goal": (1,)}  # noqa: RUF012

    def __init__(self):
        self.model = mujoco.MjModel.from_xml_string(SLIDER)

    def reset(self, sim, ids, rng):
        sim.memory["goal"][ids] = rng.uniform(-1, 1, (len(ids), 1))
        sim.expand("body_mass")[ids, 1] = rng.uniform(1, 2, len(ids))

    def observe(self, sim):
        state = np.hstack([sim.xpos[:, 1, :1], sim.qvel, sim.memory["goal"]])
        return {"state": state, "privileged": sim.expand("body_mass")[:, 1:]}

    def reward(self, sim, action):
        return -np.abs(sim.qpos - sim.memory["goal"])[:, 0]


class Drift(gymnasium.Env):
    """Only sums and products, so that an episode replays exactly on any CPU."""

    observation_space = spaces.Dict(position=spaces.Box(-99, 99, (2,)), privileged_wind=spaces.Box(-1, 1, (2,)))

    def __init__(self, discrete=False):
        self.action_space = spaces.MultiDiscrete([3, 2]) if discrete else spaces.Box(-2, 2, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age, (self.position, self.wind) = 0, self.np_random.uniform(-1, 1, (2, 2))
        return self.observe(), {}

    def step(self, action):
        self.age += 1
        self.position = self.position + 0.25 * (action + self.wind)
        distance = float(np.abs(self.position).sum())
        return self.observe(), -distance, distance > 4, self.age == 13, {}

    def observe(self):
        return {"position": self.position.astype(np.float32), "privileged_wind": self.wind.astype(np.float32)}


class SeenDrift(Drift):
    """Its position is a bright pixel."""

    observation_space = spaces.Dict(camera=spaces.Box(0, 255, (16, 16), np.uint8), wind=spaces.Box(-1, 1, (2,)))

    def observe(self):
        camera = np.zeros((16, 16), np.uint8)
        camera[tuple((self.position + 8).astype(int))] = 255
        return {"camera": camera, "wind": self.wind.astype(np.float32)}
