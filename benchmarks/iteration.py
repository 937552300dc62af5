"""Where an iteration of PPO goes at train.py's settings.

python benchmarks/iteration.py HalfCheetah-v5 Hopper-v5 Ant-v5
"""

import argparse
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import jax
from train import SETTINGS

import longrein
from longrein_training.configure.text import read_assignments


def timed(function: Callable[..., Any], seconds: dict[str, float], part: str) -> Callable[..., Any]:
    def call(*arguments: Any, **keywords: Any) -> Any:
        start = time.perf_counter()
        result = jax.block_until_ready(function(*arguments, **keywords))
        seconds[part] += time.perf_counter() - start
        return result

    return call


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("envs", nargs="+")
    parser.add_argument("--iterations", type=int, default=25)
    args = parser.parse_args()
    print(f"{'':16} {'steps/s':>8} {'physics':>8} {'update':>7} {'serial':>7}")
    for env in args.envs:
        with longrein.Trainer(read_assignments(f"env={env} preset=none {SETTINGS['ppo']}".split())) as trainer:
            trainer.step()
            seconds, engine = defaultdict[str, float](float), trainer._trainer.engine
            sim = engine.sampler.workers.shards[0].envs.sim  # type: ignore[attr-defined]
            sim.step = timed(sim.step, seconds, "physics")
            engine.update = timed(engine.update, seconds, "update")  # type: ignore[attr-defined]
            first, step = trainer.steps, timed(trainer.step, seconds, "all")
            for _ in range(args.iterations):
                step()
            rate = (trainer.steps - first) / seconds["all"]
        physics, update = seconds["physics"] / seconds["all"], seconds["update"] / seconds["all"]
        shares = f"{physics:8.0%} {update:7.0%} {1 - physics - update:7.0%}"
        print(f"{env:16} {rate:8,.0f} {shares}", flush=True)


if __name__ == "__main__":
    main()
