"""Go1Walk with its preset: the time of `longrein train`, then tracking errors and falls under random commands.

python benchmarks/go1.py --seeds 1 2 3 --model MENAGERIE/unitree_go1/scene.xml --other ../release

--other also trains with another checkout's code and preset. The command then exits 1 unless this checkout is twice as
fast, with errors within a tenth of the other's. The runs stay in --out, so the same command goes on after a stop.
"""

import argparse
from pathlib import Path

import numpy as np
from checkouts import THIS, timed_train
from targets import at_least, at_most, exit_on_a_miss

import longrein


def measure(checkout: Path, seed: int, run: Path, args: argparse.Namespace) -> tuple[float, float, float]:
    """Give the seconds of training, and the errors in m/s and rad/s on Longrein's model."""
    seconds = timed_train(checkout, ["env=longrein.robots:Go1Walk", f"seeds={seed}"], run)
    print(f"{checkout}, seed {seed}: trained in {seconds:.0f} s")
    models = {"Longrein's model": None} | ({"the other model": args.model} if args.model else {})
    vary = {"model": list(models.values())}
    scores = longrein.evaluate(run, run / "eval", vary=vary, episodes=args.episodes, videos=0, seed=10_000).conditions
    for name, score in zip(models, scores, strict=True):
        errors = f"{score.metrics['tracking_error']:.3f} m/s, {score.metrics['yaw_error']:.3f} rad/s"
        print(f"  on {name}: {errors}, {score.termination_rate:.0%} of episodes fell", flush=True)
    return seconds, scores[0].metrics["tracking_error"], scores[0].metrics["yaw_error"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3], help="The preset was tuned from 100 on.")
    parser.add_argument("--model", help="Another MJCF file of the Go1, to score on as well.")
    parser.add_argument("--episodes", type=int, default=100)
    parser.add_argument("--out", type=Path, default=Path("runs/go1-scores"))
    parser.add_argument("--other", type=Path)
    args = parser.parse_args()
    checkouts = {"this": THIS} | ({"other": args.other} if args.other else {})
    results = [
        [measure(checkout, seed, args.out / f"{name}-{seed}", args) for name, checkout in checkouts.items()]
        for seed in args.seeds
    ]
    if args.other:
        ours, theirs = np.mean(results, 0)
        time, speed_error, yaw_error = ours / theirs
        at_least("Times as fast", 1 / time, 2)
        at_most("Times the error in m/s", speed_error, 1.1)
        at_most("Times the error in rad/s", yaw_error, 1.1)


if __name__ == "__main__":
    main()
    exit_on_a_miss()
