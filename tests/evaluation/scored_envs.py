"""Environments whose right scores are known."""

from pathlib import Path
from types import SimpleNamespace

import gymnasium
import mujoco
import numpy as np
from gymnasium import spaces

from longrein_training.envs.tasks.task import MujocoTask


class Steady(gymnasium.Env):
    """It pays 1 a step, and succeeds at its end. Seeds below `failing` earn `earned`, and then go NaN."""

    observation_space = action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, length=10, failing=0, earned=0):
        self.length, self.failing, self.earned = length, failing, earned

    def reset(self, *, seed=None, options=None):
        self.steps, self.fails = 0, seed is not None and seed < self.failing
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        reward, is_over = np.nan if self.fails and self.steps > self.earned else 1.0, self.steps == self.length
        return np.zeros(1, np.float32), reward, False, is_over, {"is_success": True} if is_over else {}


def wrapped():
    return gymnasium.wrappers.RecordEpisodeStatistics(gymnasium.wrappers.TimeLimit(Steady(None), 10_003))


class OwnLimit(Steady):
    def reset(self, *, seed=None, options=None):
        self.length = self.max_steps = 10_003
        return super().reset(seed=seed)


class Configured(Steady):
    def __init__(self):
        super().__init__(10_003)
        self.args = SimpleNamespace(episode=SimpleNamespace(max_steps=10_003))


class ConfiguredByDict(Steady):
    def __init__(self):
        super().__init__(10_003)
        self.config = {"episode_limit": 10_003}


class Curriculum(Steady):
    def reset(self, *, seed=None, options=None):
        self.length += 1
        return super().reset(seed=seed)


class LongTask(MujocoTask):
    max_steps = 10_003

    def __init__(self):
        self.model = mujoco.MjModel.from_xml_string("""<mujoco><worldbody><body><joint name="a"/><geom size=".1"/>
            </body></worldbody><actuator><motor joint="a" gear="0"/></actuator></mujoco>""")

    def reset(self, sim, ids, rng):
        pass

    def observe(self, sim):
        return sim.qpos

    def reward(self, sim, action):
        return np.ones(len(action))


class Remote(Steady):
    """It works only with its key and its password, and quotes them when it fails."""

    def __init__(self, api_key, server, failing=0):
        super().__init__(server["length"])
        self.login, self.raises_below = f"{api_key} at {server['url']}", failing
        if not (api_key.startswith("hunter2") and "hunter3" in server["url"]):
            raise PermissionError(self.login)

    def reset(self, *, seed=None, options=None):
        if seed is not None and seed < self.raises_below:
            raise ConnectionError(self.login)
        return super().reset(seed=seed)


class Edited(Steady):
    """Its reward is the product of what a module and a data file say, which it reads only once it steps."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}  # noqa: RUF012

    def __init__(self, render_mode=None):
        super().__init__()
        self.render_mode = render_mode

    def step(self, action):
        if self.np_random_seed == 1 and "stop" in {file.name for file in Path().iterdir()}:
            raise ConnectionError
        observation, _, *rest = super().step(action)
        return observation, self.reward(), *rest

    def reset(self, *, seed=None, options=None):
        gymnasium.Env.reset(self, seed=seed)
        return super().reset(seed=seed)

    def reward(self):
        import helper

        return helper.SCALE * float(Path("scale.txt").read_text())

    def render(self):
        return np.full((32, 32, 3), self.reward() % 256, np.uint8)
