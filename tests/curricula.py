"""Environments and tasks that keep state of their own from one episode to the next."""

import argparse
import enum
import itertools
import random
from collections import OrderedDict, defaultdict, deque
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple

import gymnasium
import numpy as np
from gymnasium.envs.mujoco.inverted_pendulum_v5 import InvertedPendulumEnv

from troubled_envs import Match, Servo


class Phase(enum.Enum):
    EASY, HARD = 1, 2


class Result(NamedTuple):
    age: int
    score: float


@dataclass(frozen=True, slots=True)
class Goal:
    place: float = 0.0


@dataclass
class Schedule:
    gain: float
    seen: int = 0
    results: deque = field(default_factory=lambda: deque(maxlen=3))

    def count(self, reward):
        self.seen += 1
        return reward + self.seen


class Levels(Match):
    """Its level rises at each reset and shows in the reward."""

    def __init__(self, level=0, gain=1.0, length=3):
        super().__init__(length=length)
        self.level, self.schedule = level, Schedule(gain)

    def reset(self, **kwargs):
        self.level += 1
        return super().reset(**kwargs)

    def step(self, action):
        self.schedule.seen += 1
        observation, reward, *ends, _ = super().step(action)
        return observation, self.schedule.gain * reward + self.bonus(), *ends, {"seen": self.schedule.seen}

    def bonus(self):
        return self.level + 0.01 * self.schedule.seen


class Hoarder(Levels):
    """Every kind of plain data counts toward its reward."""

    def __init__(self):
        super().__init__()
        self.rng, self.dice, self.visits = np.random.default_rng(1), random.Random(2), np.zeros((300, 300))
        self.stages = [{"wins": 0}, {"wins": 0}]
        self.goal, self.phase, self.recent, self.temporary = Goal(), Phase.EASY, OrderedDict(a=1, b=2), 1

    def reset(self, **kwargs):
        self.stage, self.row = self.stages[self.level % 2], self.visits[self.level % 5]
        self.goal = replace(self.goal, place=self.goal.place + self.rng.random())
        self.recent.move_to_end(next(iter(self.recent)))
        if self.level == 4:
            self.phase, self.names = Phase.HARD, set()
            self.tally, self.late_rng = defaultdict(int), np.random.default_rng(3)
            del self.temporary
        return super().reset(**kwargs)

    def bonus(self):
        self.stage["wins"] += 1
        self.row[0] += 1
        self.schedule.results.append(Result(self.age, np.float32(self.dice.random())))
        bonus = self.stages[0]["wins"] + self.visits[:5, 0] @ np.arange(5) + self.schedule.results[0].score
        if self.phase is Phase.HARD:
            self.tally[self.age, "x"] += 1
            self.names.add(f"level {self.level}")
            bonus += self.tally[1, "x"] + len(self.names) + self.late_rng.random()
        return bonus + self.goal.place + next(iter(self.recent.values())) + hasattr(self, "temporary")


class Together(Match):
    """All environments count their episodes in the class."""

    episodes = 0

    def __init__(self):
        super().__init__(length=3)

    def reset(self, **kwargs):
        Together.episodes += 1
        self.level = Together.episodes
        return super().reset(**kwargs)

    def draw(self):
        return super().draw() / self.level


class Unseeded(Levels):
    def __init__(self):
        super().__init__(level=np.random.default_rng().random())


class Counting(Levels):
    def __init__(self):
        super().__init__()
        self.numbers, self.pattern = itertools.count(), np.poly1d([1, 2])


level = 0


class InGlobal(Match):
    def reset(self, **kwargs):
        global level
        level += 1
        return super().reset(**kwargs)


class Lazy(Levels):
    """It derives values from `goal` on their first use."""

    def __init__(self, goal=1.0):
        super().__init__()
        self.goal, self.table, self.memo = goal, None, {}

    @cached_property
    def doubled(self):
        return 2 * self.goal

    def reset(self, **kwargs):
        if self.table is None:
            self.table = np.full(3, self.goal)
        return super().reset(**kwargs)

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.table[0] + self.doubled + self.memo.setdefault(self.age, self.goal), *rest


class LateLazy(Levels):
    """This environment first derives a value at an episode's end."""

    def __init__(self, goal=1.0):
        super().__init__()
        self.goal = goal

    @cached_property
    def prize(self):
        return 4 * self.goal

    def step(self, action):
        observation, _, terminated, *rest = super().step(action)
        return observation, self.prize if terminated else 4 * self.goal, terminated, *rest


class RandomLazy(Levels):
    """This environment draws its goals in its first reset."""

    def __init__(self, count=1, seeded=True):
        super().__init__()
        self.count, self.seeded, self.goals = count, seeded, None

    def reset(self, **kwargs):
        first = super().reset(**kwargs)
        if self.goals is None:
            self.goals = (self.np_random if self.seeded else np.random.default_rng()).random(self.count)
        assert len(self.goals) == self.count
        return first


class LazyTask(Servo):
    def __init__(self, goal=1.0):
        super().__init__()
        self.goal, self.level = goal, 0

    @cached_property
    def table(self):
        return np.full(3, 4 * self.goal)

    def reward(self, sim, action):
        self.level += 1
        return np.full(sim.nsim, self.table[0])


class RandomLazyTask(Servo):
    """This task draws each simulation's payload in its first reset, and a slope in its first step."""

    def __init__(self, goal=1.0):
        super().__init__()
        self.goal, self.payload, self.slope = goal, None, None

    def reset(self, sim, ids, rng):
        super().reset(sim, ids, rng)
        if self.payload is None:
            self.payload = self.goal * rng.uniform(1, 2, sim.nsim)

    def after_step(self, sim):
        if self.slope is None:
            self.slope = self.goal * sim.rng.uniform(1, 2)


class InLibraries(Levels):
    """Its levels are in other libraries' objects, and first rise after the check."""

    def __init__(self):
        import jax.numpy as jnp
        from ml_collections import ConfigDict

        super().__init__()
        self.arguments, self.config, self.array = argparse.Namespace(level=0), ConfigDict({"level": 0}), jnp.zeros(())

    def reset(self, **kwargs):
        if self.level % 10 == 9:
            self.arguments.level += 1
            self.config.level += 1
            self.array += 1
        return super().reset(**kwargs)

    def bonus(self):
        return self.arguments.level + self.config.level + float(self.array)


class Heavier(gymnasium.Wrapper):
    """It changes the environment behind it, or that one's MuJoCo model."""

    resets = 0

    def reset(self, **kwargs):
        self.resets += 1
        if isinstance(self.unwrapped, InvertedPendulumEnv):
            self.unwrapped.model.opt.gravity[2] -= 0.1
            self.unwrapped.model.body_mass[1] += 0.01 * self.resets
        else:
            self.unwrapped.gravity += 0.1 * self.resets
        return super().reset(**kwargs)


def captured():
    """Make an environment whose counters are in a closure, behind a bound method and in a partial."""
    calls, levels = 0, Levels()

    def count(reward):
        nonlocal calls
        calls += 1
        return reward + calls

    def tally(seen, reward):
        seen.append(reward)
        return reward + len(seen)

    for function in (count, Schedule(1.0).count, partial(tally, [])):
        levels = gymnasium.wrappers.TransformReward(levels, function)
    return levels


def heavier(name="CartPole-v1"):
    return Heavier(gymnasium.make(name, max_episode_steps=5))


class LevelTask(Servo):
    max_steps = 3
    persistent = {"lifetime": ()}  # noqa: RUF012

    def __init__(self, level=0, gain=1.0, counts=False):
        super().__init__()
        self.level, self.schedule, self.terrain = level, Schedule(gain), np.zeros((300, 300))
        self.numbers, self.masses = itertools.count() if counts else None, {}

    def reset(self, sim, ids, rng):
        super().reset(sim, ids, rng)
        self.level += 1
        if not hasattr(self, "starts"):
            self.starts, self.goals = np.zeros(sim.nsim), sim.memory["goal"][:, 0]
            self.sizes = {index: rng.random() for index in reversed(range(sim.nsim))}
        self.masses |= {index: rng.random() for index in ids.tolist()}
        if self.level > 4:
            self.bonus = self.late_bonus
        self.starts[ids] += 1

    def after_step(self, sim):
        self.schedule.seen += 1
        self.terrain[0, 0] += self.level > 4
        sim.persistent["lifetime"] += 1

    def metrics(self, sim):
        return {"seen": self.schedule.seen, "lifetime": sim.persistent["lifetime"]}

    def reward(self, sim, action):
        return self.level + 0.01 * self.schedule.seen + self.starts + self.goals + self.terrain[0, 0] + self.bonus()

    def bonus(self):
        return 0

    def late_bonus(self):
        return 10
