"""Go1Walk with its preset: the time of `longrein train`, then tracking errors and falls under random commands.

python benchmarks/go1.py --seeds 1 2 3 --model MENAGERIE/unitree_go1/scene.xml

The runs stay in --out, so the same command only scores those that are done. For a comparison, run it again with
another --out and --checkout, which trains with that checkout's code and preset.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

from time_to_score import environment_of

import longrein


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", default=["1", "2", "3"], help="The preset was tuned on seeds from 100.")
    parser.add_argument("--model", help="Another MJCF file of the Go1, to score on as well.")
    parser.add_argument("--episodes", type=int, default=100)
    parser.add_argument("--out", default="runs/go1-scores")
    parser.add_argument("--checkout", type=Path, default=Path(__file__).parents[1])
    args = parser.parse_args()
    models = {"Longrein's model": None} | ({"the other model": args.model} if args.model else {})
    for seed in args.seeds:
        run, start = f"{args.out}/seed-{seed}", time.perf_counter()
        train = ["train", "env=longrein.robots:Go1Walk", f"seeds={seed}", "--out", run]
        command = [sys.executable, "-P", "-m", "longrein", *train]
        subprocess.run(command, env=environment_of(args.checkout), check=True, capture_output=True)
        print(f"Seed {seed}: trained in {time.perf_counter() - start:.0f} s", flush=True)
        result = longrein.evaluate(
            run, f"{run}/eval", vary={"model": list(models.values())}, episodes=args.episodes, videos=0, seed=10_000
        )
        for name, score in zip(models, result.conditions, strict=True):
            errors = f"{score.metrics['tracking_error']:.3f} m/s, {score.metrics['yaw_error']:.3f} rad/s"
            print(f"  on {name}: {errors}, {score.termination_rate:.0%} of episodes fell", flush=True)


if __name__ == "__main__":
    main()
