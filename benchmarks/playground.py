"""PPO on Playground's tasks with each physics engine, and native rollouts beside MuJoCo's `Batch` alone.

python benchmarks/playground.py Go1JoystickFlatTerrain --physics native jax

`Batch` alone repeats one rollout's calls, from the same states and controls, so its contacts are the same.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

import jax
import numpy as np
from mujoco.batch import Batch

import longrein
from longrein_training.configure.text import read_assignments


def median_seconds(function: Callable[[], object], budget: float) -> float:
    seconds: list[float] = []
    while sum(seconds) < budget:
        start = time.perf_counter()
        jax.block_until_ready(function())
        seconds.append(time.perf_counter() - start)
    return float(np.median(seconds))


def recorded_steps(rollout: Callable[[], object]) -> Callable[[], None]:
    calls, step = [], Batch.step

    def record(batch: Batch, nstep: int) -> None:
        calls.append((batch, batch.state.copy(), nstep))
        step(batch, nstep=nstep)

    def repeat() -> None:
        for batch, state, nstep in calls:
            batch.state[:] = state
            batch.step(nstep=nstep)

    with patch.object(Batch, "step", record):
        rollout()
    return repeat


def measure(settings: dict[str, Any], budget: float) -> str:
    start = time.perf_counter()
    with longrein.Trainer(settings) as trainer:
        steps = trainer.step()["steps"]
        first = time.perf_counter() - start
        training = median_seconds(trainer.step, budget)
        line = f"{first:15.1f} {steps / training:9,.0f}"
        if settings["physics"] != "native":
            return line
        engine: Any = trainer._trainer.engine
        params = engine.state.actor.params
        noise = engine.algorithm.distribution.noise(np.random.default_rng(0), params, engine.collector.shape)
        rollout = partial(engine.collector.collect, params, noise)
        physics, rollouts, alone = recorded_steps(rollout), list[float](), list[float]()
        while sum(rollouts) < budget:
            rollouts.append(median_seconds(rollout, 1e-9))
            alone.append(median_seconds(physics, 1e-9))
        return f"{line} {steps / np.median(rollouts):9,.0f} {steps / np.median(alone):12,.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+")
    parser.add_argument("--physics", nargs="+", default=["native", "jax"])
    parser.add_argument("--seconds", type=float, default=10, help="For each rate.")
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE")
    args = parser.parse_args()
    print(f"{'steps/s':34} {'first update, s':>15} {'training':>9} {'rollouts':>9} {'Batch alone':>12}")
    for task in args.tasks:
        for physics in args.physics:
            settings = {"env": f"playground:{task}", "physics": physics, **read_assignments(args.set)}
            print(f"{task:26} {physics:7} {measure(settings, args.seconds)}", flush=True)


if __name__ == "__main__":
    main()
