"""Tiny environments whose right values are known."""

import os
import sys
import time

import gymnasium
import numpy as np
from gymnasium import spaces


class Toy(gymnasium.Env):
    """One step, a constant observation and a reward of 1. Subclasses change what they test."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,))
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, length=1, truncates=False):
        self.length, self.truncates = length, truncates

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age, self.cue = 0, self.np_random.choice([-1.0, 1.0])
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.age += 1
        reward, is_over = self.reward(action), self.age == self.length
        return self.observe(), reward, is_over and not self.truncates, is_over and self.truncates, {}

    def observe(self):
        return np.zeros(1, np.float32)

    def reward(self, action):
        return 1.0


class Counter(Toy):
    def observe(self):
        return np.array([self.age], np.float32)


class Awkward(Toy):
    """Far-from-zero float64 observations, lopsided or tiny bounds, and a reward with a large constant part."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = spaces.Box(np.array([-0.1, 20]), np.array([0.1, 30]), dtype=np.float64)

    def observe(self):
        return np.array([1800.1, 1000 + 50 * self.cue])

    def reward(self, action):
        return -20 - abs(action[0] - 0.1 * self.cue) / 0.2 - abs(action[1] - (25 + 3 * self.cue)) / 10


class Recall(Toy):
    """The cue shows only at the first step, and must be repeated at the last."""

    action_space = spaces.Discrete(2)

    def __init__(self):
        super().__init__(length=4)

    def observe(self):
        return np.array([self.cue * (self.age == 0)], np.float32)

    def reward(self, action):
        return float(self.age == self.length and (action == 1) == (self.cue > 0))


ACTION_SPACES = {
    "discrete": (spaces.Discrete(3, start=-1), -1, 1),
    "multi_discrete": (spaces.MultiDiscrete([[2], [3]], start=[[5], [0]]), [[5], [2]], [[6], [1]]),
    "multi_binary": (spaces.MultiBinary(2), [0, 1], [1, 0]),
    "integer_box": (spaces.Box(0, 2, (1, 2), np.int32), [[0, 2]], [[2, 0]]),
}


class Nested(Toy):
    """Every kind of observation at once. The cue is in `seen.side`; `secret` is for a critic."""

    observation_space = spaces.Dict(
        seen=spaces.Dict(side=spaces.Discrete(2, start=7), grid=spaces.Box(0, 9, (2, 2), np.int16)),
        pair=spaces.Tuple([spaces.MultiBinary(2), spaces.MultiDiscrete([2, 3], start=[1, -1])]),
        secret=spaces.Box(-1, 1, (), np.float64),
    )

    def __init__(self, actions="discrete"):
        super().__init__()
        self.action_space, *self.answers = ACTION_SPACES[actions]

    def observe(self):
        seen = {"side": 7 + int(self.cue > 0), "grid": np.full((2, 2), 3, np.int16)}
        return {"secret": np.array(self.cue), "pair": (np.array([0, 1], np.int8), np.array([2, -1])), "seen": seen}

    def reward(self, action):
        return np.mean(action == np.array(self.answers[int(self.cue > 0)]))


class Unrepeatable(Counter):
    def reward(self, action):
        return os.urandom(4)[0] + time.time() % 1


class Slow(Counter):
    def observe(self):
        time.sleep(0.001)
        return super().observe() + np.float32(self.cue)


class Faulty(Counter):
    """The `made`-th instance since the count was cleared goes wrong at its step `at`."""

    count = 0

    def __init__(self, fault, at=1, made=None):
        super().__init__(length=10**6)
        self.fault, self.at = (fault if made in (None, Faulty.count) else None), at
        Faulty.count += 1

    def step(self, action):
        observation, reward, *rest = super().step(action)
        match self.fault if self.age == self.at else None:
            case "nan":
                observation[0] = np.nan
            case "nan_reward":
                reward = np.inf
            case "raises":
                reward = self.explode()
            case "exits":
                sys.exit(0)
            case "shape":
                observation = np.zeros(3)
            case "old_step":
                return observation, reward, False, {}
        return observation, reward, *rest

    def explode(self):
        return 1 / 0


class OldReset(Toy):
    def reset(self):
        return self.observe()


class OldStep(Toy):
    def step(self, action):
        return self.observe(), 0.0, False, {}


class BareReset(Toy):
    def reset(self, *, seed=None, options=None):
        return self.observe()


class OutOfBounds(Counter):
    observation_space = spaces.Box(-1, 0.5, (1,))


class Reporter(Counter):
    """Its `info` is one dict, which it changes in place. The cue decides whether an episode is a success."""

    def __init__(self, length=4, names=(), late=None):
        super().__init__(length)
        self.info, self.calls, self.late = dict.fromkeys(names, 1), 0, late

    def step(self, action):
        *result, _ = super().step(action)
        self.calls += 1
        self.info.update(age=self.age, cue=np.float32(self.cue), text="a", vector=np.zeros(2), nothing=None)
        self.info.update(
            costs={"torque": np.array([0.1 * self.age])}, is_success=self.age == self.length and self.cue > 0
        )
        self.info["sometimes"] = 7 if self.age == 2 else np.nan
        if self.late is not None and self.calls > self.late:
            self.info["late"] = 5
        return *result, self.info


class Camera(Toy):
    observation_space = spaces.Box(0, 255, (64, 64, 3), np.uint8)


class Stacked(Toy):
    observation_space = spaces.Box(0, 255, (4, 64, 64, 3), np.uint8)


class Wordy(Toy):
    observation_space = spaces.Dict(name=spaces.Text(4))


class DictActions(Toy):
    action_space = spaces.Dict(a=spaces.Discrete(2))


gymnasium.register("Counter-v0", Counter, max_episode_steps=3, kwargs={"length": 99})
gymnasium.register("OldStep-v0", OldStep, max_episode_steps=3)
