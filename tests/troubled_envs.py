"""Environments that go wrong, or mislead, as users' do."""

import random

import gymnasium
import mujoco
import numpy as np
from gymnasium import spaces

import longrein

SERVO = """
<mujoco>
  <option timestep="0.01"><flag sleep="{sleep}"/></option>
  <worldbody><body><joint name="x" type="slide" axis="1 0 0"/><geom size="0.1" mass="1"/></body></worldbody>
  <actuator>
    <general joint="x" ctrlrange="-1 1" gainprm="100" biastype="affine" biasprm="0 -100 -10"/>
  </actuator>
</mujoco>"""


class Match(gymnasium.Env):
    """Repeat the number that is shown, for ten steps. With the chance `rate`, an episode has `trouble` at step 3."""

    observation_space = spaces.Box(-1, 1, (1,))

    def __init__(self, trouble=None, rate=1.0, bound=1.0, length=10):
        self.trouble, self.rate, self.length = trouble, rate, length
        self.action_space = spaces.Box(-bound, bound, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age, self.is_troubled = 0, self.np_random.random() < self.rate
        if self.is_troubled and self.trouble == "reset_raises":
            raise ConnectionError("no simulator")
        return self.observe() * np.float32(np.nan if self.is_troubled and self.trouble == "reset_nan" else 1), {}

    def step(self, action):
        self.age += 1
        reward, observation = -abs(float(action[0]) - self.shown), self.observe()
        match self.trouble if self.is_troubled and self.age == 3 else None:
            case "nan":
                observation[0] = np.nan
            case "inf_reward":
                reward = np.inf
            case "raises":
                raise ConnectionError("no simulator")
        return observation, reward, self.age == self.length, False, {"age": self.age}

    def observe(self):
        self.shown = self.draw()
        return np.array([self.shown], np.float32)

    def draw(self):
        return self.np_random.uniform(-1, 1)


class Spike(Match):
    """The 3,000th step of all instances together gives 1e6."""

    steps = 0

    def step(self, action):
        observation, reward, *rest = super().step(action)
        Spike.steps += 1
        if Spike.steps == 3000:
            return observation + 1e6 * (self.trouble == "observation"), reward + 1e6 * (self.trouble == "reward"), *rest
        return observation, reward, *rest


class Jackpot(Match):
    """Every 50th step gives 5,000."""

    steps = 0

    def step(self, action):
        observation, reward, *rest = super().step(action)
        self.steps += 1
        return observation, 5000 if self.steps % 50 == 0 else reward, *rest


class Global(Match):
    def draw(self):
        return np.random.uniform(-1, 1) if self.trouble == "numpy" else random.uniform(-1, 1)


class LateGlobal(Match):
    def draw(self):
        return np.random.uniform(-1, 1) if self.age > 25 else super().draw()


class Filmed(Match):
    """Its camera fails whoever reads it."""

    observation_space = spaces.Dict(camera=spaces.Box(0, 255, (2, 64, 64, 3), np.uint8), state=Match.observation_space)

    def observe(self):
        return {"camera": object(), "state": super().observe()}

    def reset(self, *, seed=None, options=None):
        gymnasium.Env.reset(self, seed=seed)
        self.age, self.is_troubled = 0, False
        return self.observe(), {}


class Centred(gymnasium.ObservationWrapper):
    running_mean = 0.0

    def observation(self, observation):
        self.running_mean += 0.01 * (float(observation[0]) - self.running_mean)
        return observation - np.float32(self.running_mean)


class Renamed(gymnasium.wrappers.NormalizeObservation):
    pass


class Frozen(Renamed):
    def __init__(self, env):
        super().__init__(env)
        self.update_running_mean = False


class Scaled(gymnasium.RewardWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.stats = gymnasium.wrappers.utils.RunningMeanStd()

    def reward(self, reward):
        self.stats.update(np.array([reward]))
        return reward / np.sqrt(self.stats.var + 1)


class Smoothed(Centred):
    """A filter, which each episode starts anew."""

    def reset(self, **kwargs):
        self.running_mean = 0.0
        return super().reset(**kwargs)


class Promoting(gymnasium.Wrapper):
    """A curriculum that follows a mean."""

    mean_reward = 0.0

    def step(self, action):
        self.unwrapped.g = 10 + self.mean_reward
        result = super().step(action)
        self.mean_reward += 0.01 * (result[1] - self.mean_reward)
        return result


class Filter:
    def __init__(self):
        self.rms = {"state": gymnasium.wrappers.utils.RunningMeanStd(shape=(1,))}

    def __call__(self, observation):
        self.rms["state"].update(observation[None, :1])
        return (observation - self.rms["state"].mean).astype(np.float32)


class Transformed(gymnasium.wrappers.TransformObservation):
    def __init__(self, env):
        super().__init__(env, Filter(), None)


class Bound(gymnasium.wrappers.TransformObservation):
    def __init__(self, env):
        super().__init__(env, Filter().__call__, None)


class Enclosed(gymnasium.wrappers.TransformObservation):
    def __init__(self, env):
        mean = 0.0

        def centre(observation):
            nonlocal mean
            mean += 0.01 * (float(observation[0]) - mean)
            return observation - mean

        super().__init__(env, centre, None)


class Listed(gymnasium.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.filters = [Filter()]

    def observation(self, observation):
        return self.filters[0](observation)


class Whitened(gymnasium.ObservationWrapper):
    """Normalises observations by running statistics, which it keeps under none of the usual names."""

    def __init__(self, env):
        super().__init__(env)
        self.n, self.total, self.squares = 1, np.zeros(3), np.ones(3)

    def observation(self, observation):
        self.n, self.total, self.squares = self.n + 1, self.total + observation, self.squares + observation**2
        return np.float32((observation - self.total / self.n) / np.sqrt(self.squares / self.n))


class ByLargest(gymnasium.ObservationWrapper):
    top = 1.0

    def observation(self, observation):
        self.top = max(self.top, float(np.abs(observation).max()))
        return observation / np.float32(self.top)


class LowPass(gymnasium.ObservationWrapper):
    """A filter that no reset clears."""

    last = 0.0

    def observation(self, observation):
        self.last = 0.9 * self.last + 0.1 * observation
        return self.last


class Drifting(gymnasium.ObservationWrapper):
    """A sensor whose bias wanders from one episode to the next."""

    bias = 0.0

    def observation(self, observation):
        self.bias += 0.01 * self.np_random.normal()
        return np.clip(observation + np.float32(self.bias), -1, 1)


class SelfCentring(Match):
    obs_mean = 0.0

    def observe(self):
        observation = super().observe()
        self.obs_mean += 0.01 * (self.shown - self.obs_mean)
        return observation - np.float32(self.obs_mean)


class SelfNormalizing(Match):
    def __init__(self):
        super().__init__()
        self.filter = Filter()

    def observe(self):
        return self.filter(super().observe())


class Penalizing(gymnasium.RewardWrapper):
    """A curriculum whose penalty follows a mean."""

    avg_error = 1.0

    def reward(self, reward):
        self.avg_error += 0.001 * (-reward - self.avg_error)
        return reward - 0.1 * (1 - self.avg_error)


def wrapped(wrapper):
    return (globals().get(wrapper) or getattr(gymnasium.wrappers, wrapper))(gymnasium.make("Pendulum-v1"))


def deeply_wrapped():
    env = gymnasium.make("Pendulum-v1")
    env = gymnasium.wrappers.NormalizeReward(env)
    return gymnasium.wrappers.ClipAction(env)


class Servo(longrein.MujocoTask):
    """Move to a goal. With the chance `rate`, the mass is so small that the servo's damping is unstable."""

    frame_skip, max_steps = 2, 25
    memory = {"goal": (1,)}  # noqa: RUF012

    def __init__(self, rate=0.0, trouble=None, sleep="disable"):
        self.model, self.rate, self.trouble = mujoco.MjModel.from_xml_string(SERVO.format(sleep=sleep)), rate, trouble

    def reset(self, sim, ids, rng):
        is_troubled = rng.random(len(ids)) < self.rate
        sim.memory["goal"][ids] = rng.uniform(-1, 1, (len(ids), 1))
        if self.trouble == "reset_nan":
            sim.memory["goal"][ids[is_troubled]] = np.nan
        sim.expand("body_mass")[ids, 1] = np.where(is_troubled & (self.trouble is None), 0.01, 1)

    def observe(self, sim):
        return np.hstack([sim.qpos, sim.qvel, sim.memory["goal"]])

    def reward(self, sim, action):
        if self.trouble == "raises" and sim.time.max() > 0.05:
            raise ConnectionError("no simulator")
        return 1 - np.square(sim.qpos - sim.memory["goal"])[:, 0]

    def metrics(self, sim):
        return {"time": sim.time}


class Kicked(Match):
    """A simulation behind Gymnasium's interface, whose reset does not clear MuJoCo's count of warnings."""

    def __init__(self):
        super().__init__()
        self.model = mujoco.MjModel.from_xml_string(SERVO.format(sleep="disable"))
        self.state = mujoco.MjData(self.model)

    def step(self, action):
        self.state.qvel[:] = 1e11 if self.age == 2 else 0
        mujoco.mj_step(self.model, self.state)
        return super().step(action)
