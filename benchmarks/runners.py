"""When to choose the RLlib engine: PPO on a simulator that waits 5 ms a step, by the number of env runners.

Waiting takes no core, so the runners stand for those of a cluster. The JAX engine has this node's cores.
"""

import os
import tempfile
import time
from pathlib import Path
from typing import Any

import gymnasium
import pyarrow.parquet as pq

import longrein

SETTINGS = {"env": "runners:Waiting", "num_envs": 16, "ppo": {"rollout": 64, "minibatch": 256, "epochs": 4}}


class Waiting(gymnasium.Wrapper[Any, Any, Any, Any]):
    def __init__(self) -> None:
        super().__init__(gymnasium.make("Pendulum-v1"))

    def step(self, action: Any) -> Any:
        time.sleep(0.005)
        return self.env.step(action)


def rate(settings: dict[str, Any], iterations: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        run = longrein.train(SETTINGS | settings | {"steps": 1024 * iterations}, folder)
        first, *_, last = pq.read_table(run.trials[0].metrics).to_pylist()
    return (last["steps"] - first["steps"]) / (last["seconds"] - first["seconds"])


def main() -> None:
    os.chdir(Path(__file__).parent)
    rates = {"engine=jax": rate({}, 5)}
    for runners in (1, 2, 4, 8):
        small = {"num_env_runners": runners, "num_cpus_per_env_runner": 0.1}
        rates[f"engine=rllib, {runners} runners"] = rate({"engine": "rllib", "rllib": small}, 3 + runners)
    for name, steps in rates.items():
        print(f"{name:26} {steps:6,.0f} steps/s {steps / rates['engine=jax']:6.2f}")


if __name__ == "__main__":
    main()
