"""A user's module. Tests copy it into their working folder."""

import os
import random
import signal
import time
from pathlib import Path

import gymnasium
import mujoco
import numpy as np
from gymnasium import spaces

from longrein_training.envs.tasks.task import MujocoTask

Path("imported").touch()


class Corridor(gymnasium.Env):
    """Dict observations and discrete actions. It draws nothing, and draws numbers from the global generator."""

    observation_space = spaces.Dict(z=spaces.Box(-9, 9, (2,)), a=spaces.Discrete(3), secret=spaces.Box(0, 1, (1,)))
    action_space = spaces.Discrete(3, start=-1)

    def __init__(self, length=12, diary=None, trouble=None):
        self.length, self.diary, self.trouble = length, diary, trouble

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.seed = 0, seed
        if self.diary:
            self.keep_diary(Path(self.diary))
        return self.observe(), {}

    def keep_diary(self, folder):
        """Seed 2 kills its worker once, and seeds from 5 on wait while a file named `hold` exists."""
        with (folder / "seeds").open("a") as file:
            print(self.seed, repr(os.environ.get("CUDA_VISIBLE_DEVICES")), file=file)
        if self.seed == 2 and not (folder / "killed").exists():
            (folder / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        while self.seed >= 5 and (folder / "hold").exists():
            time.sleep(0.05)

    def step(self, action):
        assert self.action_space.contains(action)
        self.steps += 1
        observation, reward = self.observe(), action + random.random()
        if (self.seed, self.steps) == (1, 3):
            if self.trouble == "raise":
                raise ZeroDivisionError("the wheel came off")
            if self.trouble == "crash":
                print("the last words")
                os._exit(7)
            observation["z"][0] = np.nan if self.trouble == "observation" else observation["z"][0]
            reward = np.nan if self.trouble == "reward" else reward
        return observation, reward, self.steps == self.length, False, {}

    def observe(self):
        return {"z": self.np_random.uniform(-9, 9, 2), "a": self.steps % 3, "secret": np.zeros(1)}


class Drawn(Corridor):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}  # noqa: RUF012

    def __init__(self, render_mode=None, broken=False):
        super().__init__()
        self.render_mode, self.broken = render_mode, broken

    def render(self):
        if self.broken and self.steps == 5:
            raise RuntimeError("out of paint")
        return np.full((33, 51, 3), 20 * self.steps, np.uint8)


class Ball(MujocoTask):
    """It rolls out of any fixed view, over an endless floor with no camera or light."""

    frame_skip, max_steps = 10, 20

    def __init__(self):
        self.model = mujoco.MjModel.from_xml_string("""<mujoco><worldbody><geom type="plane" size="0 0 .1"/>
            <body pos="0 0 .3"><freejoint name="root"/><geom size=".1" rgba="1 0 0 1"/></body></worldbody>
            <actuator><motor joint="root"/></actuator></mujoco>""")

    def reset(self, sim, ids, rng):
        sim.qvel[ids, 0] = 8

    def observe(self, sim):
        return sim.qvel[:, :3]

    def reward(self, sim, action):
        return sim.qvel[:, 0]


class Puck(MujocoTask):
    """It glides at the velocity that the action gives. It sets its command anew at every step."""

    frame_skip, max_steps = 4, 100
    memory = {"command": (3,)}  # noqa: RUF012

    def __init__(self, grip=20):
        self.model = mujoco.MjModel.from_xml_string(f"""<mujoco><option timestep=".005"/><worldbody>
            <geom type="plane" size="0 0 .1"/><body pos="0 0 .11" euler="0 0 90">
            <joint name="x" type="slide" axis="1 0 0"/><joint name="y" type="slide" axis="0 1 0"/>
            <geom type="box" size=".2 .2 .1" mass="2" rgba="1 0 0 1"/></body></worldbody>
            <actuator><velocity joint="x" kv="{grip}"/><velocity joint="y" kv="{grip}"/></actuator></mujoco>""")

    def reset(self, sim, ids, rng):
        sim.memory["command"][ids] = [0.25, 0, 0]

    def observe(self, sim):
        return sim.memory["command"]

    def reward(self, sim, action):
        sim.memory["command"][:] = [0.25, 0, 0]
        return sim.qvel[:, 0]
