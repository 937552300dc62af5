"""An iteration's time here, against another checkout's. A trainer of each takes turns with the other.

By default it is CPU time on one thread, which a busy machine hardly disturbs. --threads 2 gives wall time instead.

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
from checkouts import FOLDERS, THIS
from targets import at_most, exit_on_a_miss

ENVS = ["CartPole-v1", "Pendulum-v1", "Hopper-v5", "playground:CartpoleBalance"]


def trainer_of(checkout: Path, env: str, algo: str, threads: int) -> Any:
    """Open a trainer in this process, because two processes with the same code can differ by several percent."""
    for name in [name for name in sys.modules if name.startswith("longrein")]:
        del sys.modules[name]
    sys.path[:0] = [str(checkout / folder) for folder in FOLDERS]
    resources = {"cpus": threads, "learner_threads": threads}
    trainer = import_module("longrein").Trainer({"env": env, "algo": algo, "steps": 1e9, "resources": resources})
    while np.isnan(trainer.step()["actor_loss"]):  # SAC's warm-up, and compiling.
        pass
    return trainer


def seconds(trainer: Any, threads: int) -> float:
    clock = time.process_time if threads == 1 else time.perf_counter
    start = clock()
    trainer.step()
    return clock() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path)
    parser.add_argument("--rounds", type=int, default=200, help="The median of this many pairs is reported.")
    parser.add_argument("--envs", nargs="+", default=ENVS)
    parser.add_argument("--algo", default="ppo")
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    for env in arguments.envs:
        checkouts, threads = (THIS, arguments.other.absolute()), arguments.threads
        ours, theirs = (trainer_of(checkout, env, arguments.algo, threads) for checkout in checkouts)
        costs = []
        for index in range(arguments.rounds):
            taken = {
                trainer: seconds(trainer, threads) for trainer in ((ours, theirs) if index % 2 else (theirs, ours))
            }
            costs.append(taken[ours] / taken[theirs] - 1)
        resampled = np.median(np.random.default_rng(0).choice(costs, (1000, len(costs))), 1)
        low, high = np.quantile(resampled, [0.025, 0.975])
        at_most(f"{env}, the share of time added (95% interval {low:+.3f} to {high:+.3f})", median(costs), 0.03)


if __name__ == "__main__":
    main()
    exit_on_a_miss()
