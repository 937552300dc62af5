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
from targets import at_least, exit_on_a_miss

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


def measure(settings: dict[str, Any], budget: float) -> dict[str, float]:
    """Give the seconds to the first update, and rates in steps a second."""
    start = time.perf_counter()
    with longrein.Trainer(settings) as trainer:
        steps = trainer.step()["steps"]
        first = time.perf_counter() - start
        figures = {"first update, s": first, "training": steps / median_seconds(trainer.step, budget)}
        if settings["physics"] != "native":
            return figures
        engine: Any = trainer._trainer.engine
        params = engine.state.actor.params
        noise = engine.algorithm.distribution.noise(np.random.default_rng(0), params, engine.collector.shape)
        rollout = partial(engine.collector.collect, params, noise)
        physics, rollouts, alone = recorded_steps(rollout), list[float](), list[float]()
        while sum(rollouts) < budget:
            rollouts.append(median_seconds(rollout, 1e-9))
            alone.append(median_seconds(physics, 1e-9))
        return figures | {"rollouts": steps / np.median(rollouts), "Batch alone": steps / np.median(alone)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+")
    parser.add_argument("--physics", nargs="+", default=["native", "jax"])
    parser.add_argument("--seconds", type=float, default=10, help="For each rate.")
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE")
    args = parser.parse_args()
    for task in args.tasks:
        found = {}
        for physics in args.physics:
            settings = {"env": f"playground:{task}", "physics": physics, **read_assignments(args.set)}
            found[physics] = measure(settings, args.seconds)
            print(task, physics, *(f"{name}: {value:,.0f}" for name, value in found[physics].items()), sep="   ")
        if native := found.get("native"):
            at_least(f"{task}, rollouts as a share of Batch alone", native["rollouts"] / native["Batch alone"], 0.85)
        if native and "jax" in found:
            at_least(f"{task}, times as fast as physics=jax", native["training"] / found["jax"]["training"], 4)


if __name__ == "__main__":
    main()
    exit_on_a_miss()
