"""What the presets score: train with nothing but the environment's name, then play without noise in Gymnasium.

python benchmarks/scores.py ppo HalfCheetah-v5 Hopper-v5 --seeds 1,2,3 --out runs/scores --plot scores.png

The runs stay in --out, so the same command goes on after a stop, and only plays once they are done.
"""

import argparse
from statistics import fmean

import gymnasium
import pyarrow.parquet as pq
from matplotlib.figure import Figure
from targets import at_least, exit_on_a_miss

import longrein
from longrein_experiments.evaluation.episodes import run_episode
from longrein_training.configure.text import read_assignments

EPISODE_SEEDS = range(10_000, 10_010)
TARGETS = {
    "ppo": {"HalfCheetah-v5": 4500, "Hopper-v5": 2400, "Walker2d-v5": 3000, "Ant-v5": 2500, "Humanoid-v5": 6500},
    "sac": {"HalfCheetah-v5": 11000, "Hopper-v5": 3500, "Walker2d-v5": 5000, "Ant-v5": 6000, "Humanoid-v5": 7000},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("algo", choices=["ppo", "sac"])
    parser.add_argument("envs", nargs="+")
    parser.add_argument("--seeds", default="1,2,3", help="The presets were tuned on seeds from 100.")
    parser.add_argument("--out", default="runs/scores")
    parser.add_argument("--plot", help="A file for the learning curves.")
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE")
    args = parser.parse_args()
    given = read_assignments([f"algo={args.algo}", f"seeds={args.seeds}", *args.set])
    figure = Figure((2.2 * len(args.envs), 2.6), dpi=110, layout="constrained")
    for env_id, axes in zip(args.envs, figure.subplots(1, len(args.envs), squeeze=False)[0], strict=True):
        run = longrein.train({"env": env_id, **given}, f"{args.out}/{args.algo}-{env_id}")
        scores, seconds = [], []
        for trial in run.trials:
            policy, env = longrein.load_policy(trial.policy), gymnasium.make(env_id)
            scores.append(fmean(run_episode(policy, env, seed, 10**6).total_reward for seed in EPISODE_SEEDS))
            metrics = pq.read_table(trial.metrics)
            seconds.append(metrics["seconds"][-1].as_py())
            axes.plot(metrics["steps"].to_numpy() / 1e6, metrics["return_mean"].to_numpy())
        axes.set(title=env_id, xlabel="Million steps")
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        each = ", ".join(f"{score:,.0f}" for score in scores)
        print(
            f"{env_id}: {fmean(scores):,.0f} ({each}) after {trial.steps:,} steps and {fmean(seconds):.0f} s",
            flush=True,
        )
        if env_id in TARGETS[args.algo] and given.keys().isdisjoint({"steps", "preset", "engine"}):
            at_least(f"{env_id}, the mean score", fmean(scores), TARGETS[args.algo][env_id])
    if args.plot:
        figure.supylabel("Training return", fontsize="medium")
        figure.savefig(args.plot)


if __name__ == "__main__":
    main()
    exit_on_a_miss()
