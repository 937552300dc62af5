"""Random streams. Each is a function of the trial's seed and a counter, so the counters are all there is to save."""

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


def seed_global_generators(seed: int, *counters: int) -> None:
    """Seed `random` and `np.random`, for the environments that draw from them."""
    process.seed_global_generators(int(stream(seed, Stream.GLOBAL_GENERATORS, *counters).integers(2**32)))
