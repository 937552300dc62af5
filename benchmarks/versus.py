"""PPO's CPU time for an iteration here, against another checkout's. A trainer of each takes turns with the other.

git worktree add ../before COMMIT && python benchmarks/versus.py ../before
"""

import argparse
import sys
import time
from importlib import import_module
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

ENVS = ["CartPole-v1", "Pendulum-v1", "Hopper-v5", "playground:CartpoleBalance"]


def trainer_of(checkout: Path, env: str) -> Any:
    """Both live in this process, because two processes with the same code can differ by several percent."""
    for name in [name for name in sys.modules if name.startswith("longrein")]:
        del sys.modules[name]
    sys.path[:0] = [str(checkout / folder) for folder in ("", "base", "cluster", "experiments", "policy", "training")]
    trainer = import_module("longrein").Trainer(
        {"env": env, "steps": 1e9, "resources": {"cpus": 1, "learner_threads": 1}}
    )
    trainer.step()
    return trainer


def seconds(trainer: Any) -> float:
    start = time.process_time()
    trainer.step()
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path)
    parser.add_argument("--rounds", type=int, default=200, help="The median of this many pairs is reported.")
    parser.add_argument("--envs", nargs="+", default=ENVS)
    arguments = parser.parse_args()
    for env in arguments.envs:
        ours, theirs = trainer_of(Path(__file__).parents[1], env), trainer_of(arguments.other.absolute(), env)
        costs = []
        for index in range(arguments.rounds):
            taken = {trainer: seconds(trainer) for trainer in ((ours, theirs) if index % 2 else (theirs, ours))}
            costs.append(taken[ours] / taken[theirs] - 1)
        resampled = np.median(np.random.default_rng(0).choice(costs, (1000, len(costs))), 1)
        low, high = np.quantile(resampled, [0.025, 0.975])
        print(f"{env:28} {median(costs):+.1%} (95% interval {low:+.1%} to {high:+.1%})", flush=True)


if __name__ == "__main__":
    main()
