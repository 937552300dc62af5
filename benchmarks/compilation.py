"""What each trick in the compilation of PPO's update earns: the time that an iteration takes without it.

python benchmarks/compilation.py CartPole-v1 HalfCheetah-v5 longrein.robots:Go1Walk

Trainers with and without a trick take turns. It needs a quiet machine with two cores.
"""

import argparse
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from statistics import median
from typing import Any, NamedTuple
from unittest.mock import patch

import longrein
from longrein_training.algorithms import ALGORITHMS
from longrein_training.rollout import minibatches


class TreeState(NamedTuple):
    """Stands in for FlatTrainState, and leaves the parameters as a tree."""

    state: Any

    @staticmethod
    def of(state: Any) -> "TreeState":
        return TreeState(state)

    @property
    def params(self) -> Any:
        return self.state.params

    def apply_gradients(self, *arguments: Any) -> "TreeState":
        return TreeState(self.state.apply_gradients(*arguments))

    def train_state(self) -> Any:
        return self.state


@contextmanager
def unchanged() -> Iterator[None]:
    yield


VARIANTS = {
    "as it is": unchanged,
    "parameters as a tree": lambda: patch.object(minibatches, "FlatTrainState", TreeState),
    "one program": lambda: patch.dict(ALGORITHMS, ppo=replace(ALGORITHMS["ppo"], actor_metrics=())),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("envs", nargs="+")
    parser.add_argument("--rounds", type=int, default=40)
    args = parser.parse_args()
    for env in args.envs:
        trainers, seconds = {}, {name: list[float]() for name in VARIANTS}
        for name, variant in VARIANTS.items():
            with variant():
                trainers[name] = longrein.Trainer({"env": env, "steps": 1e9})
                trainers[name].step()
        for _ in range(args.rounds):
            for name, trainer in trainers.items():
                start = time.perf_counter()
                trainer.step()
                seconds[name].append(time.perf_counter() - start)
        usual = median(seconds.pop("as it is"))
        print(f"{env:24}", ", ".join(f"{name} {median(taken) / usual - 1:+.0%}" for name, taken in seconds.items()))


if __name__ == "__main__":
    main()
