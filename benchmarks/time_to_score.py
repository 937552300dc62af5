"""The CPU time in which this checkout's preset reaches the final training return of another checkout's.

git worktree add ../release COMMIT && python benchmarks/time_to_score.py ../release HalfCheetah-v5 Hopper-v5

Each trial has one thread and a process of its own. Its clock starts after the first iteration, which compiles.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

FOLDERS = ("", "base", "cluster", "experiments", "policy", "training")


def environment_of(checkout: Path) -> dict[str, str]:
    """Give the variables with which `python -P` imports Longrein from a checkout."""
    if not (checkout / "longrein").is_dir():
        sys.exit(f"{checkout} is no checkout of Longrein.")
    return {**os.environ, "PYTHONPATH": os.pathsep.join(str(checkout.absolute() / folder) for folder in FOLDERS)}


def print_curve(settings: dict[str, Any]) -> None:
    """Train, and print the CPU seconds and the return after each iteration."""
    import longrein

    with longrein.Trainer(settings | {"resources.cpus": 1, "resources.learner_threads": 1}) as trainer:
        trainer.step()
        start, curve = time.process_time(), []
        while not trainer.done:
            score = trainer.step()["return_mean"]
            curve.append((time.process_time() - start, score))
    print(json.dumps(curve))


def curve_of(checkout: Path, settings: dict[str, Any]) -> np.ndarray:
    command = [sys.executable, "-P", __file__, "--trial", json.dumps(settings)]
    trial = subprocess.run(command, env=environment_of(checkout), check=True, stdout=subprocess.PIPE)
    return np.array(json.loads(trial.stdout))


def main() -> None:
    from longrein_training.configure.text import read_assignments

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path)
    parser.add_argument("envs", nargs="+")
    parser.add_argument("--algo", default="ppo")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3], help="The presets were tuned from 100 on.")
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE", help="For this checkout alone.")
    args = parser.parse_args()
    for env in args.envs:
        theirs, ours = [], []
        for seed in args.seeds:
            settings = {"env": env, "algo": args.algo, "seeds": seed}
            theirs.append(curve_of(args.other, settings))
            ours.append(curve_of(Path(__file__).parents[1], settings | read_assignments(args.set)))
        # The seeds' mean curve, in which no lucky stretch of one seed counts as reaching the score.
        (their_times, their_scores), (seconds, scores) = np.mean(theirs, 0).T, np.mean(ours, 0).T
        target = their_scores[-1]
        their_seconds = their_times[their_scores >= target][0]
        reached = seconds[scores >= target]
        when = f"after {reached[0]:.0f} s, {their_seconds / reached[0]:.2f} times as fast" if reached.size else "never"
        print(
            f"{env}: the other ends at {target:,.0f} after {their_times[-1]:.0f} s, and first reaches that after "
            f"{their_seconds:.0f} s. This reaches it {when}, and ends at {scores[-1]:,.0f} after {seconds[-1]:.0f} s.",
            flush=True,
        )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--trial"]:
        print_curve(json.loads(sys.argv[2]))
    else:
        main()
