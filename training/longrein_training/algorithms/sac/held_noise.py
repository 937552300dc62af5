"""Holds exploration noise for several steps, which moves a robot further than a new draw at each step would."""

from typing import NamedTuple

import numpy as np

from longrein_base.arrays import Array


class HeldNoise(NamedTuple):
    noise: Array  # [env, action size]
    steps_left: Array  # [env]

    @staticmethod
    def create(envs: int, action_size: int) -> "HeldNoise":
        return HeldNoise(np.zeros((envs, action_size)), np.zeros(envs, np.int64))

    def hold(self, rng: np.random.Generator, draws: Array, longest: int) -> tuple[Array, "HeldNoise"]:
        """Hold some of the `draws` [time, env, action size], each for k steps with a chance proportional to 1/k²."""
        lengths = np.arange(1, longest + 1)
        chances = 1 / lengths**2
        drawn_lengths = rng.choice(lengths, draws.shape[:2], p=chances / chances.sum())
        (noise, steps_left), held = self, []
        for draw, length in zip(draws, drawn_lengths, strict=True):
            is_over = steps_left == 0
            noise = np.where(is_over[:, None], draw, noise)
            steps_left = np.where(is_over, length, steps_left) - 1
            held.append(noise)
        return np.array(held), HeldNoise(noise, steps_left)
