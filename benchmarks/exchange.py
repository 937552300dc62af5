"""What an iteration of the Go1 costs in each of its parts, and an estimate from those of its rate on more cores.

python benchmarks/exchange.py

The exchange is timed with real workers whose shards give a stored rollout back at once. It needs a quiet machine.
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import replace
from statistics import median
from typing import Any

import cloudpickle
import jax
import numpy as np

from longrein_cluster.runtime.connect import connect
from longrein_training.configure.resolve import resolve
from longrein_training.envs.interface import EnvRequest
from longrein_training.rollout.collector import Plan
from longrein_training.rollout.workers import OwnProcess
from longrein_training.trainer import Training

ENV = "longrein.robots:Go1Walk"
ENVS_PER_CORE = 64
LINK_BYTES_PER_SECOND = 25e9 / 8
GPU_SPEEDUP = 50  # Of the update, over one core. It is assumed, not measured.
CPU_SPEEDUP = 8  # Of the update on 16 cores, also assumed.


class Repeated:
    """Acts once, and then gives that rollout again. The episodes still end as often as real ones do."""

    def __init__(self, acting: Any) -> None:
        self._acting, self._collected = acting, None

    def __call__(self, *arguments: Any) -> Any:
        self._collected = self._collected or self._acting(*arguments)
        return self._collected


def repeating(workers: Any) -> Any:
    open_shards = workers.open
    workers.open = lambda specs: open_shards([replace(s, acting=Repeated(s.acting), save_start=None) for s in specs])
    return workers


def opened(workers: Any, **given: Any) -> Any:
    settings = resolve({"env": ENV, "steps": 1e9, "overlap": False, "resources.learner_threads": 1} | given)
    return Training(EnvRequest(settings), {}, lambda note: None, workers).engine


def seconds(call: Callable[[], object], rounds: int) -> float:
    taken = []
    for _ in range(rounds + 1):
        start = time.perf_counter()
        call()
        taken.append(time.perf_counter() - start)
    return median(taken[1:])


def exchange(envs: int, shards: int, rounds: int) -> tuple[float, int, int]:
    """Give the seconds to send the weights and take in the joined rollout, the bytes out, and those back."""
    from longrein_cluster.workers import RayWorkers

    workers = repeating(RayWorkers(shards, 0, 1, hang_seconds=600))
    engine = opened(workers, num_envs=envs, shards=shards)
    collector, params = engine.collector, engine.state.actor.params
    noise = np.zeros((*collector.shape, engine.algorithm.distribution.size), np.float32)
    taken = seconds(
        lambda: (collector.start(Plan(params, collector.normalizer.stats, noise)), engine.sampler.finish()), rounds
    )

    sizes, submit, results = [], workers.submit, workers.results
    workers.submit = lambda calls: (sizes.append(sum(len(cloudpickle.dumps(c)) for c in calls.values())), submit(calls))
    workers.results = lambda: (answers := results(), sizes.append(len(cloudpickle.dumps(answers))))[0]
    collector.collect(params, noise)
    engine.close()
    workers.close()
    return taken, sizes[0], sizes[1]


def parts(rounds: int) -> tuple[float, float, float]:
    """Give the seconds on one core for each step: to collect it, for the learner's Python, and for the update."""
    engine = opened(OwnProcess(1), num_envs=ENVS_PER_CORE, shards=1)
    for _ in range(20):  # The first episodes all start together.
        engine.iterate(1e-4)
    params, shape = engine.state.actor.params, engine.collector.shape
    noise = engine.algorithm.distribution.noise(np.random.default_rng(0), params, shape)
    collecting = seconds(lambda: engine.collector.collect(params, noise), rounds) / np.prod(shape)

    engine, rng = opened(repeating(OwnProcess(1)), num_envs=1024, shards=1), np.random.default_rng(0)
    steps = np.prod(engine.collector.shape)
    python = seconds(lambda: engine.algorithm.collect(engine.state, engine.collector, rng), rounds) / steps
    whole = seconds(lambda: jax.block_until_ready(engine.iterate(1e-4)), rounds) / steps
    return collecting, python, whole - python


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    collecting, python, update = parts(args.rounds)
    rollout = resolve({"env": ENV}).algorithm.rollout

    print("environments  workers      ms   MB out  MB back  bytes a step")
    found = {}
    with connect():
        for envs, shards in ((256, 2), (1024, 2), (4096, 2), (16384, 2), (256, 8)):
            taken, out, back = found[envs, shards] = exchange(envs, shards, args.rounds)
            sizes = f"{out / 1e6:8.2f} {back / 1e6:8.2f} {(out + back) / (envs * rollout):13,.0f}"
            print(f"{envs:12,} {shards:8} {1e3 * taken:7.1f} {sizes}", flush=True)
    per_step = (found[16384, 2][0] - found[256, 2][0]) / ((16384 - 256) * rollout)
    per_worker = (found[256, 8][0] - found[256, 2][0]) / 6
    link = found[16384, 2][2] / (16384 * rollout) / LINK_BYTES_PER_SECOND
    print(
        f"\nMicroseconds a step on one core: collecting {1e6 * collecting:.1f}, the update {1e6 * update:.1f}, the "
        f"learner's Python {1e6 * python:.2f}, the exchange {1e6 * per_step:.2f}. "
        f"Each worker adds {1e3 * per_worker:.2f} ms to an exchange."
    )

    print(f"\nESTIMATES, with {ENVS_PER_CORE} environments and one worker for each core, and a link of 25 Gbit/s")
    print("cores  learner  steps/s  with overlap  limited by")
    for cores in (16, 64, 256):
        steps = cores * ENVS_PER_CORE * rollout
        for learner, speedup in (("CPU", CPU_SPEEDUP), ("GPU", GPU_SPEEDUP)):
            times = {
                "collecting": collecting * steps / cores,
                "the exchange": (per_step + link) * steps + per_worker * cores,
                "the learner's Python": python * steps,
                "the update": update * steps / speedup,
            }
            overlapped = times["the exchange"] + max(
                times["collecting"], times["the learner's Python"] + times["the update"]
            )
            rates = f"{steps / sum(times.values()):8,.0f} {steps / overlapped:13,.0f}"
            print(f"{cores:5}  {learner:7} {rates}  {max(times, key=times.__getitem__)}")


if __name__ == "__main__":
    main()
