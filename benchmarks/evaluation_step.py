"""The CPU time of one step of an evaluation of the Go1, here and in the release 5f939a9.

git worktree add ../release 5f939a9 && python benchmarks/evaluation_step.py ../release

The two take turns in one process, on the same policy and seeds. A step is the policy, the task and the physics.
"""

import argparse
import sys
import time
from importlib import import_module
from pathlib import Path
from statistics import median

from checkouts import FOLDERS, THIS
from targets import at_least, exit_on_a_miss

POLICY = THIS / "tests/fixtures/go1-walk.safetensors"
NOW = "longrein_training.envs.kinds", "longrein_experiments.evaluation.episodes", "run_episode"
RELEASED = "longrein_training.envs.sources", "longrein_training.rollout.play", "play"


def evaluator_of(checkout, envs_module, episodes_module, function):
    """Import a checkout, and return a function that gives a seed's return and its microseconds for each step."""
    for name in [name for name in sys.modules if name.startswith("longrein")]:
        del sys.modules[name]
    sys.path[:0] = [str(checkout / folder) for folder in FOLDERS]
    policy = import_module("longrein").load_policy(POLICY)
    env = import_module(envs_module).make_env(policy.env, {"delay": 0})  # The release filled delay lines wrongly.
    run_episode = getattr(import_module(episodes_module), function)

    def evaluate(seed):
        start = time.thread_time()
        episode = run_episode(policy, env, seed, 10_000)
        return episode.total_reward, (time.thread_time() - start) / episode.length * 1e6

    evaluate(0)
    return evaluate


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("release", type=Path)
    parser.add_argument("--episodes", type=int, default=10)
    options = parser.parse_args()
    released, now = evaluator_of(options.release, *RELEASED), evaluator_of(THIS, *NOW)
    rows = [(*released(seed), *now(seed)) for seed in range(options.episodes)]
    returns_before, before, returns_now, after = zip(*rows, strict=True)
    ratios = [old / new for old, new in zip(before, after, strict=True)]
    print(f"The release: {median(before):.0f} µs a step. Here: {median(after):.0f} µs.")
    at_least(f"Times as fast ({min(ratios):.2f} to {max(ratios):.2f})", median(ratios), 2)
    largest = max(abs(old - new) for old, new in zip(returns_before, returns_now, strict=True))
    print(f"The largest difference between two returns of a seed: {largest:g}")


if __name__ == "__main__":
    main()
    exit_on_a_miss()
