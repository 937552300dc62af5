"""What PPO's two programs for actor and critic earn: how much longer an iteration takes with one. The bar is a tenth.

python benchmarks/compilation.py CartPole-v1 HalfCheetah-v5 longrein.robots:Go1Walk

The two trainers take turns. It needs a quiet machine with two cores.
"""

import argparse
import time
from dataclasses import replace
from statistics import median
from unittest.mock import patch

from targets import at_least, exit_on_a_miss

import longrein
from longrein_training.algorithms import ALGORITHMS


def seconds_of_step(trainer: longrein.Trainer) -> float:
    start = time.perf_counter()
    trainer.step()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("envs", nargs="+")
    parser.add_argument("--rounds", type=int, default=40)
    args = parser.parse_args()
    for env in args.envs:
        two = longrein.Trainer({"env": env, "steps": 1e9})
        with patch.dict(ALGORITHMS, ppo=replace(ALGORITHMS["ppo"], actor_metrics=())):
            one = longrein.Trainer({"env": env, "steps": 1e9})
        rounds = [(seconds_of_step(two), seconds_of_step(one)) for _ in range(args.rounds)]
        with_two, with_one = map(median, zip(*rounds, strict=True))
        at_least(f"{env}, the share of time that one program adds", with_one / with_two - 1, 0.1)


if __name__ == "__main__":
    main()
    exit_on_a_miss()
