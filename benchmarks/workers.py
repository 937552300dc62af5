"""What workers gain for one trial. Each command needs a quiet machine, and exits 1 if it misses its target.

python benchmarks/workers.py waiting    a simulator that waits 5 ms a step, on 1 to 16 workers and on RLlib's runners
python benchmarks/workers.py go1        the Go1 on two workers, against two threads
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import gymnasium
import pyarrow.parquet as pq

import longrein

WAITING = {"env": "workers:Waiting", "num_envs": 16, "ppo": {"rollout": 64, "minibatch": 256, "epochs": 4}}
GO1 = {
    "two threads": {},
    "two threads, overlap": {"overlap": True},
    "two workers": {"shards": 2},
    "two workers, overlap": {"shards": 2, "overlap": True},
}


class Waiting(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Waiting takes no core, so the workers of one machine stand for those of a cluster."""

    def __init__(self) -> None:
        super().__init__(gymnasium.make("Pendulum-v1"))

    def step(self, action: Any) -> Any:
        time.sleep(0.005)
        return self.env.step(action)


def rate(settings: dict[str, Any]) -> float:
    """Give the steps in a second of `longrein.train`, after the first two iterations and before the last."""
    with tempfile.TemporaryDirectory() as folder:
        _, first, *_, last, _ = pq.read_table(longrein.train(settings, folder).trials[0].metrics).to_pylist()
    return (last["steps"] - first["steps"]) / (last["seconds"] - first["seconds"])


def waiting(args: argparse.Namespace) -> bool:
    shares = {}
    for engine, counts in (("jax", (1, 2, 4, 8, 16)), ("rllib", args.runners)):
        rates = {}
        for count in counts:
            placed = {"shards": 16, "resources": {"workers": count}}
            if engine == "rllib":
                placed = {"rllib": {"num_env_runners": count, "num_cpus_per_env_runner": 0.1}}
            rates[count] = rate(WAITING | placed | {"engine": engine, "steps": 1024 * (3 + count)})
            shares[engine, count] = rates[count] / (count * rates[1])
            print(f"engine={engine:5} {count:2} {rates[count]:6,.0f} steps/s, {shares[engine, count]:.0%} of linear")
    return shares["jax", 8] >= 0.85


def go1(args: argparse.Namespace) -> bool:
    rates: dict[str, list[float]] = {name: [] for name in GO1}
    for _ in range(args.rounds):
        for name, settings in GO1.items():
            rates[name].append(rate({"env": "longrein.robots:Go1Walk", "steps": 200_000, "shards": 1} | settings))
    ratios = {name: median(found) / median(rates["two threads"]) for name, found in rates.items()}
    for name, found in rates.items():
        print(f"{name:22} {median(found):7,.0f} steps/s {ratios[name]:5.2f}")
    return ratios["two workers"] >= 1.15


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=["waiting", "go1"])
    parser.add_argument("--runners", type=int, nargs="*", default=[1, 8], help="RLlib's counts, starting with 1.")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    os.chdir(Path(__file__).parent)
    sys.exit(not {"waiting": waiting, "go1": go1}[args.case](args))


if __name__ == "__main__":
    main()
