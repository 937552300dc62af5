"""Random streams. Each is a function of the trial's seed and a counter, so the counters are all there is to save."""

import random
from enum import IntEnum

import numpy as np

from longrein_training import process


class Stream(IntEnum):
    WEIGHTS = 0
    LEARNER = 1
    RESETS = 2
    MODELS = 3
    GLOBAL_GENERATORS = 4
    TASK_STEPS = 5
    OBS_NOISE = 6


def stream(seed: int, purpose: Stream, *counters: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(purpose, *counters)))


def of_shard(slots: range) -> tuple[int, ...]:
    """Give the counters that set a shard's streams apart. The first shard has those of a trial with one."""
    return (slots.start,) if slots.start else ()


def set_apart(generator: np.random.Generator | np.random.RandomState | random.Random, slots: range) -> None:
    """Make a task's own generator draw other numbers than its copies in the other shards do."""
    seed = np.random.SeedSequence(int(generator.random() * 2**53), spawn_key=of_shard(slots)).generate_state(4)
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, np.random.RandomState):
        generator.seed(seed)
    else:
        generator.seed(seed.tobytes())


def seed_global_generators(seed: int, *counters: int) -> None:
    """Seed `random` and `np.random`, for the environments that draw from them."""
    process.seed_global_generators(int(stream(seed, Stream.GLOBAL_GENERATORS, *counters).integers(2**32)))
