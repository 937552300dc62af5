"""What an environment's metrics cost PPO. Two trainers, one whose environment reports nothing, take turns.

python benchmarks/metrics.py
"""

import argparse
import time
from functools import partial
from statistics import median
from typing import Any

import gymnasium
from mujoco_playground._src.dm_control_suite.cartpole import Balance
from targets import at_most, exit_on_a_miss

import longrein
from longrein_training.envs.kinds import make_env
from longrein_training.envs.mujoco.builtin import builtin_task


class Filtered(gymnasium.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env_id: str, report: bool) -> None:
        super().__init__(gymnasium.make(env_id))
        self.report = report

    def step(self, action: Any) -> Any:
        *result, info = self.env.step(action)
        return *result, info if self.report else {}


def task(env_id: str, report: bool) -> Any:
    made: Any = builtin_task(env_id, make_env(env_id, {}), {})
    if not report:
        made.metrics = lambda sim: {}
    return made


class Cartpole(Balance):
    def __init__(self, report: bool) -> None:
        super().__init__(swing_up=False, sparse=False, config_overrides={"impl": "jax"})
        self.report = report

    def reset(self, rng: Any) -> Any:
        return self._filtered(super().reset(rng))

    def step(self, state: Any, action: Any) -> Any:
        return self._filtered(super().step(state, action))

    def _filtered(self, state: Any) -> Any:
        return state if self.report else state.replace(metrics={})


CASES = {
    "Reacher-v5, by Gymnasium's info": (partial(Filtered, "Reacher-v5"), 16),
    "HalfCheetah-v5, as a MujocoTask": (partial(task, "HalfCheetah-v5"), 32),
    "Hopper-v5, as a MujocoTask": (partial(task, "Hopper-v5"), 16),
    "CartpoleBalance, on MJX": (Cartpole, 256),
}


def timed_step(trainer: longrein.Trainer) -> tuple[float, int]:
    """The seconds, and the number of metrics."""
    start = time.perf_counter()
    row = trainer.step()
    return time.perf_counter() - start, sum(name.startswith(("env/", "reward/")) for name in row)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=150, help="The median of this many pairs is reported.")
    rounds = parser.parse_args().rounds
    for name, (maker, envs) in CASES.items():
        settings = {"num_envs": envs, "steps": 1e9, "preset": "none"}
        reporting, silent = (longrein.Trainer({"env": partial(maker, report), **settings}) for report in (True, False))
        costs = []
        for _ in range(rounds):
            (with_metrics, count), (without, _) = timed_step(reporting), timed_step(silent)
            costs.append(with_metrics / without - 1)
        at_most(f"{name}, the share that {count} metrics cost", median(costs), 0.03)


if __name__ == "__main__":
    main()
    exit_on_a_miss()
