"""Environments whose rewards or observations have unusual sizes, units or shapes."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Shown(gymnasium.Env):
    """Repeat the number that is shown, for ten steps. It is the second input; the first is noise, or `fixed`."""

    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, unit=1.0, fixed=None, width=2, share=1.0, other_unit=1.0):
        self.unit, self.fixed, self.share, self.other_unit = unit, fixed, share, other_unit
        self.observation_space = spaces.Box(-np.inf, np.inf, (width,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self.observe(), {}

    def step(self, action):
        self.age += 1
        reward = -abs(float(action[0]) - self.shown)
        return self.observe(), reward, False, self.age == 10, {}

    def observe(self):
        observation = np.zeros(self.observation_space.shape)
        observation[0], drawn = self.np_random.uniform(-1, 1, 2)
        self.shown = drawn * (self.np_random.random() < self.share) if self.fixed is None else self.fixed
        observation[:2] = observation[0] * self.other_unit, self.shown * self.unit
        return observation.astype(np.float32)


def stacked():
    return gymnasium.wrappers.FrameStackObservation(Shown(width=16), 20)


class Explosive(Shown):
    """One episode in 20 blows up: observation and reward grow thirtyfold a step, until they overflow."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,))

    def __init__(self):
        pass

    def reset(self, *, seed=None, options=None):
        self.growth = 1.0
        first = super().reset(seed=seed)
        self.explodes = self.np_random.random() < 0.05
        return first

    def step(self, action):
        self.growth *= 30 if self.explodes and self.age >= 3 else 1
        observation, reward, _, truncated, info = super().step(action)
        return observation, reward * self.growth**2, False, truncated and not self.explodes, info

    def observe(self):
        self.shown = self.np_random.uniform(-1, 1)
        with np.errstate(over="ignore"):
            return np.float32([self.shown * self.growth])


class Fateful(Shown):
    """Each step pays 1, but the fifth: that is a prize of 5,000, or the start of a blow-up.

    That ends in NaN, unless the environment's own check has caught it while it is finite.
    """

    def __init__(self, is_caught=False):
        super().__init__()
        self.is_caught = is_caught

    def step(self, action):
        observation, _, _, truncated, info = super().step(action)
        if self.age == 1:
            self.is_lucky = self.np_random.random() < 0.6
        if self.is_lucky or self.age < 5:
            return observation, 5000.0 if self.age == 5 else 1.0, False, truncated, info
        if truncated and self.is_caught:
            return observation + 1e6, -(100.0**self.age), True, False, info
        return observation, np.nan if truncated else -(100.0**self.age), False, False, info


class Lottery(gymnasium.Env):
    """Action 0 pays 1. Action 1 pays 5,000 once in 200 steps."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def __init__(self, unit=1.0, length=10):
        self.unit, self.length = unit, length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self.np_random.random(1, np.float32), {}

    def step(self, action):
        self.age += 1
        reward = 5000.0 * (self.np_random.random() < 1 / 200) if action else 1.0
        return self.np_random.random(1, np.float32), reward * self.unit, self.age == self.length, False, {}


class Camera(Shown):
    """Noise of any shape and type."""

    def __init__(self, shape=(84, 84), dtype="uint8"):
        self.observation_space, self.shown = spaces.Box(0, 255, tuple(shape), dtype), 0.0

    def observe(self):
        return self.np_random.uniform(0, 255, self.observation_space.shape).astype(self.observation_space.dtype)


def paid_in(unit=1.0):
    return gymnasium.wrappers.TransformReward(Shown(), lambda reward: unit * reward)
