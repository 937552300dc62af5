"""What checkpoints cost, early and late in a long run; and whether the trial's memory grows.

The cost is the time for which training stands still: that of writing the checkpoint to the node's disk. Storing,
verifying and pruning go on beside training. It is shown as a share of the default interval.
"""

import argparse
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import psutil
from targets import at_most, exit_on_a_miss

import longrein
from longrein_training.settings.fields import seconds
from longrein_training.settings.schema import CheckpointSettings

# Both take as few gradient steps as they can, since a checkpoint's size does not depend on them.
RUNS: dict[str, dict[str, Any]] = {
    "ppo": {
        "env": "InvertedPendulum-v5",
        "steps": 10**7,
        "num_envs": 256,
        "ppo": {"rollout": 16, "minibatch": 4096, "epochs": 1},
    },
    "sac": {"env": "HalfCheetah-v5", "algo": "sac", "steps": 1_100_000, "num_envs": 64, "sac.updates_per_step": 0.001},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("algo", choices=RUNS)
    settings = RUNS[parser.parse_args().algo]
    costs: list[tuple[int, float, float]] = []
    with longrein.Trainer(settings) as public:
        trainer = public._trainer
        for part in range(1, 31):
            while trainer.steps < settings["steps"] * part // 30:
                trainer.step()
            with tempfile.TemporaryDirectory() as folder:
                start = time.perf_counter()
                trainer.snapshot().write(Path(folder))
                costs.append((trainer.steps, time.perf_counter() - start, psutil.Process().memory_info().rss / 1e6))
    interval = seconds(str(CheckpointSettings().every))
    print(f"{'around step':>12} {'ms':>7} {'of ' + str(interval) + ' s':>10} {'trial MB':>9}")
    for three in (costs[1:4], costs[14:17], costs[-3:]):  # The first also compiles the probes.
        steps, cost, memory = map(median, zip(*three, strict=True))
        print(f"{steps:12,} {1e3 * cost:7.0f} {cost / interval:10.2%} {memory:9.0f}")
    at_most("The last cost, as a share of the interval", cost / interval, 0.02)


if __name__ == "__main__":
    main()
    exit_on_a_miss()
