"""How the rate of one trial grows with a machine's cores, and with its GPU. It starts no Ray.

python benchmarks/cores.py --models FOLDER

It trains examples/g1.yaml, whose model is in FOLDER. As the workers, plain processes stand in for Ray's actors.
It exits 1 if the number of cores changes the weights.
"""

import argparse
import hashlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import yaml
from checkouts import THIS
from threadpoolctl import threadpool_limits

from longrein_experiments.runs.opening import TRAINER, open_settings, read_given
from longrein_training import process
from longrein_training.envs.interface import EnvRequest
from longrein_training.rollout.shard import Shard, ShardSpec
from longrein_training.rollout.workers import Calls, OwnProcess
from longrein_training.trainer import Training

EXAMPLE = THIS / "examples" / "g1.yaml"
LARGE = {"num_envs": 1024, "ppo.minibatch": 4096}
EXPERIMENTS = {
    "As it is": {},
    "4 shards": {"shards": 4},
    "1,024 environments, 16 shards": LARGE | {"shards": 16},
    "1,024 environments, 16 shards, overlap": LARGE | {"shards": 16, "overlap": True},
}
WARM_UP, TIMED_STEPS = 3, 100_000
held_shards: dict[int, Shard] = {}  # In a worker.


class Processes(OwnProcess):
    """Holds the shards in so many processes, which share the cores."""

    def __init__(self, count: int, cores: int) -> None:
        super().__init__(cores // count)
        self._pools = [ProcessPoolExecutor(1, get_context("spawn"), process.hide_gpus) for _ in range(count)]
        self._unopened: dict[int, ShardSpec] = {}
        self._running: list[Future] = []

    def open(self, specs: Sequence[ShardSpec]) -> None:
        self._unopened = dict(enumerate(specs))

    def submit(self, calls: Calls) -> None:
        self._running = []
        for first, pool in enumerate(self._pools):
            own = {index: call for index, call in calls.items() if index % len(self._pools) == first}
            new = {index: self._unopened.pop(index) for index in own if index in self._unopened}
            self._running.append(pool.submit(call_shards, own, new, self._threads))

    def results(self) -> dict[int, Any]:
        running, self._running = self._running, []
        return dict(sorted(result for future in running for result in future.result().items()))


def call_shards(calls: Calls, new: dict[int, ShardSpec], threads: int) -> dict[int, Any]:
    if new:
        threadpool_limits(1)
        held_shards.update({index: Shard(spec, threads) for index, spec in new.items()})
    return {index: call(held_shards[index]) for index, call in calls.items()}


def measure(name: str, cores: int, models: Path) -> tuple[float, str]:
    """Give the steps in a second, and a digest of the weights after them."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    model = models.absolute() / yaml.safe_load(EXAMPLE.read_text())["env_kwargs"]["model"]
    given = read_given(EXAMPLE, EXPERIMENTS[name] | {"env_kwargs.model": str(model)})
    settings, sources = open_settings(given, TRAINER, lambda settings: False)
    workers = Processes(min(cores, settings.shards), cores) if settings.shards > 1 else None
    training = Training(EnvRequest(settings, cores), sources, lambda note: None, workers)
    for _ in range(WARM_UP):
        training.step()
    start, steps = time.perf_counter(), training.steps
    while training.steps < steps + TIMED_STEPS:
        training.step()
    rate = (training.steps - steps) / (time.perf_counter() - start)
    weights = [array.tobytes() for key, array in sorted(training.engine.save().items()) if "/params/" in key]
    return rate, hashlib.sha256(b"".join(weights)).hexdigest()


def layouts(counts: list[int]) -> Iterator[tuple[int, bool]]:
    """Yield the cores of each run, and whether its learner has the GPU."""
    yield from ((cores, False) for cores in counts)
    if process.jax_would_have_gpu():
        yield counts[-1], True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", type=Path, required=True)
    parser.add_argument(
        "--cores", nargs="+", type=int, default=[n for n in (1, 2, 4, 8, 16) if n <= process.usable_cpus()]
    )
    parser.add_argument("--one", choices=EXPERIMENTS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.one:
        print(json.dumps(measure(args.one, args.cores[0], args.models)))
        return
    digests: dict[str, set[str]] = {name: set() for name in EXPERIMENTS}
    for cores, on_gpu in layouts(args.cores):
        for name in EXPERIMENTS:
            command = [sys.executable, __file__, "--models", str(args.models), "--cores", str(cores), "--one", name]
            output = subprocess.check_output(command, env=os.environ | ({} if on_gpu else process.NO_GPU))
            rate, digest = json.loads(output.splitlines()[-1])
            print(f"{name:40} cores: {cores:2}{' and a GPU' * on_gpu:10} {rate:8,.0f} steps/s", flush=True)
            if not on_gpu:
                digests[name].add(digest)
    if differing := [name for name, found in digests.items() if len(found) > 1]:
        sys.exit(f"The weights depend on the cores: {'; '.join(differing)}.")
    if len(set(args.cores)) > 1:
        print(f"Each experiment has the same weights on {', '.join(map(str, args.cores))} cores.")


if __name__ == "__main__":
    main()
