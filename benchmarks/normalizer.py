"""When PPO should update its observation statistics: before the gradient steps, as it does, or after them.

python benchmarks/normalizer.py HalfCheetah-v5 Hopper-v5 Walker2d-v5 --steps 300000 --seeds 8

With "after", the update sees the observations as the actor did, so its first probability ratio is exactly 1.
"""

import argparse
from statistics import fmean, stdev
from typing import Any

import gymnasium
from scores import EPISODE_SEEDS

import longrein
from longrein_experiments.evaluation.episodes import run_episode

FIRST_SEED = 200


def learn_with_acting_statistics(collector: Any) -> None:
    collect = collector.collect

    def with_old_statistics(*arguments: Any) -> Any:
        stats, rollout = collector.normalizer.stats, collect(*arguments)
        return rollout._replace(obs=rollout.obs._replace(stats=stats))

    collector.collect = with_old_statistics


def score(env_id: str, steps: int, seed: int, when: str) -> float:
    settings = {"env": env_id, "steps": steps, "resources": {"cpus": 1, "learner_threads": 1}}
    with longrein.Trainer(settings, seed) as trainer:
        if when == "after":
            learn_with_acting_statistics(trainer._trainer.engine.collector)  # type: ignore[attr-defined]
        while not trainer.done:
            trainer.step()
        policy, env = trainer.policy(), gymnasium.make(env_id)
    return fmean(run_episode(policy, env, seed, 10**6).total_reward for seed in EPISODE_SEEDS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("envs", nargs="+")
    parser.add_argument("--steps", type=int, default=300_000)
    parser.add_argument("--seeds", type=int, default=8)
    args = parser.parse_args()
    for env_id in args.envs:
        for when in ("before", "after"):
            scores = [score(env_id, args.steps, FIRST_SEED + index, when) for index in range(args.seeds)]
            error, each = stdev(scores) / len(scores) ** 0.5, " ".join(f"{one:.0f}" for one in scores)
            print(f"{env_id} {when}: {fmean(scores):,.0f} ± {error:,.0f}  ({each})", flush=True)


if __name__ == "__main__":
    main()
