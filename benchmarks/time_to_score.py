"""The CPU time in which this checkout's preset reaches the final training return of another checkout's.

git worktree add ../release COMMIT && python benchmarks/time_to_score.py ../release HalfCheetah-v5 Hopper-v5

Each trial has one thread and a process of its own. Its clock starts after the first iteration, which compiles. Its
final policy then plays ten episodes without noise. The results stay in --out, so the same command goes on after a stop.
It exits 1 unless three in four tasks are 1.5 times as fast, and none is slower.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
from checkouts import THIS, environment_of
from targets import at_least, exit_on_a_miss

EPISODE_SEEDS = range(10_000, 10_010)


def print_trial(settings: dict[str, Any]) -> None:
    """Train, and print the CPU seconds and the return after each iteration, and the final policy's score."""
    import gymnasium

    import longrein

    one_thread = {"resources.cpus": 1, "resources.learner_threads": 1}
    with longrein.Trainer(settings | one_thread) as trainer:
        trainer.step()
        start, curve = time.process_time(), []
        while not trainer.done:
            training_return = trainer.step()["return_mean"]
            curve.append((time.process_time() - start, training_return))
        policy = trainer.policy()
    env, total = gymnasium.make(settings["env"]), 0.0
    for seed in EPISODE_SEEDS:
        (obs, _), terminated, truncated = env.reset(seed=seed), False, False
        while not (terminated or truncated):
            obs, reward, terminated, truncated, _ = env.step(policy.act(obs))
            total += reward
    print(json.dumps({"curve": curve, "score": total / len(EPISODE_SEEDS)}))


def trials_of(checkout: Path, settings: dict[str, Any], seeds: list[int], out: Path) -> tuple[np.ndarray, list[float]]:
    """Give the seeds' mean curve, in which one seed's lucky stretch counts for little, and their scores."""
    out.mkdir(parents=True, exist_ok=True)
    trials = []
    for seed in seeds:
        given = settings | {"seeds": seed}
        file = out / (",".join(f"{key}={value}" for key, value in given.items()) + ".json")
        if not file.exists():
            command = [sys.executable, __file__, "--trial", json.dumps(given)]
            file.write_bytes(subprocess.check_output(command, env=environment_of(checkout)))
        trials.append(json.loads(file.read_text()))
    return np.mean([trial["curve"] for trial in trials], 0).T, [round(trial["score"]) for trial in trials]


def main() -> None:
    from longrein_training.configure.text import read_assignments

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path)
    parser.add_argument("envs", nargs="+")
    parser.add_argument("--algo", default="ppo")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3], help="The presets were tuned from 100 on.")
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE", help="For this checkout alone.")
    parser.add_argument("--out", type=Path, default=Path("runs/time-to-score"))
    args = parser.parse_args()
    ratios = []
    for env in args.envs:
        theirs = {"env": env, "algo": args.algo}
        ours = theirs | read_assignments(args.set)
        (their_seconds, their_returns), their_scores = trials_of(args.other, theirs, args.seeds, args.out / "other")
        (seconds, returns), scores = trials_of(THIS, ours, args.seeds, args.out / "this")
        target = their_returns[-1]
        their_time = their_seconds[their_returns >= target][0]
        our_time = min(seconds[returns >= target], default=np.inf)
        ratios.append(their_time / our_time)
        print(f"{env}: {ratios[-1]:.2f} times as fast to a training return of {target:,.0f}")
        print(f"  other: after {their_time:.0f} s of {their_seconds[-1]:.0f}. Scores: {their_scores}")
        print(f"  this: after {our_time:.0f} s of {seconds[-1]:.0f}, ending at {returns[-1]:,.0f}. Scores: {scores}")
    at_least("The least ratio", min(ratios), 1)
    at_least("The share of tasks that are 1.5 times as fast", np.mean(np.array(ratios) >= 1.5), 0.75)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--trial"]:
        print_trial(json.loads(sys.argv[2]))
    else:
        main()
        exit_on_a_miss()
