"""PPO from pixels beside Stable-Baselines3's CnnPolicy, at equal settings: steps a second, and peak memory.

python benchmarks/pixels.py

Both have NatureCNN, 512 units after it, and 64x64 colour images from an environment that costs almost nothing. Longrein
has an encoder each for actor and critic. Stable-Baselines3 runs like that, and with its default of one for both.
"""

import argparse
import multiprocessing
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from targets import at_least, exit_on_a_miss

ENVS, ROLLOUT, MINIBATCH, EPOCHS = 16, 64, 256, 4


class Square(gymnasium.Env[np.ndarray, np.ndarray]):
    """The action moves a square, which is paid for being near the middle."""

    observation_space = gymnasium.spaces.Box(0, 255, (64, 64, 3), np.uint8)
    action_space = gymnasium.spaces.Box(-1, 1, (2,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.place, self.age = self.np_random.uniform(0, 56, 2), 0
        return self.picture(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self.place, self.age = (self.place + 2 * action).clip(0, 56), self.age + 1
        return self.picture(), -float(np.abs(self.place - 28).sum()) / 56, False, self.age == 100, {}

    def picture(self) -> np.ndarray:
        picture, (row, column) = np.zeros((64, 64, 3), np.uint8), self.place.astype(int)
        picture[row : row + 8, column : column + 8] = 255, 128, 0
        return picture


def ours(nature: bool) -> Callable[[], object]:
    import longrein

    network = {"conv": [[32, 8, 4], [64, 4, 2], [64, 3, 1]], "hidden": [512], "activation": "relu"} if nature else {}
    ppo = {"rollout": ROLLOUT, "minibatch": MINIBATCH, "epochs": EPOCHS}
    return longrein.Trainer({"env": Square, "num_envs": ENVS, "lr": 3e-4, "network": network, "ppo": ppo}).step


def peer(shared: bool) -> Callable[[], object]:
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env

    envs, options = make_vec_env(Square, ENVS), {"share_features_extractor": shared}
    model = PPO("CnnPolicy", envs, n_steps=ROLLOUT, batch_size=MINIBATCH, n_epochs=EPOCHS, policy_kwargs=options)
    return partial(model.learn, ENVS * ROLLOUT, reset_num_timesteps=False)


def measure(make: Callable[[], Callable[[], object]], iterations: int) -> tuple[float, float]:
    iterate, seconds = make(), []
    for _ in range(1 + iterations):
        start = time.perf_counter()
        iterate()
        seconds.append(time.perf_counter() - start)
    return ENVS * ROLLOUT / float(np.median(seconds[1:])), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=7)
    iterations = parser.parse_args().iterations
    cases = {
        "Stable-Baselines3": partial(peer, False),
        "Longrein": partial(ours, True),
        "Stable-Baselines3, one encoder": partial(peer, True),
        "Longrein, its default networks": partial(ours, False),
    }
    rates = []
    for name, make in cases.items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            rate, megabytes = process.submit(measure, make, iterations).result()
        rates.append(rate)
        print(f"{name:32} {rate:7,.0f} steps/s, ratio {rate / rates[0]:.2f}; {megabytes:,.0f} MB", flush=True)
    at_least("Times Stable-Baselines3 at equal settings", rates[1] / rates[0], 1.5)


if __name__ == "__main__":
    main()
    exit_on_a_miss()
