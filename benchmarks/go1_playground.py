"""What a policy for Playground's Go1 achieves, which its return hides: standing still earns most of that.

python benchmarks/go1_playground.py SOURCE --task Go1JoystickFlatTerrain
python benchmarks/go1_playground.py SOURCE --task Go1Getup
"""

import argparse
from typing import Any

import numpy as np
from targets import at_least, at_most, exit_on_a_miss

import longrein
from longrein.robots import gravity_direction, to_local
from longrein_experiments.evaluation.episodes import run_episode
from longrein_training.envs.kinds import make_env

FIRST_SEED = 10_000


def record(policy: longrein.Policy, env: Any, seed: int) -> tuple[float, np.ndarray]:
    """The return, and for each step: the trunk's height, how upright it is, and its error in speed."""
    rows = []

    def watch(_: bool) -> None:
        orientation, command = env.data.qpos[None, 3:7], env.command()
        velocity = to_local(orientation, env.data.qvel[None, :3])[0, :2]
        error = np.nan if command is None else np.linalg.norm(velocity - command[:2])
        rows.append((env.data.qpos[2], -gravity_direction(orientation)[0, 2], error))

    return run_episode(policy, env, seed, 1000, watch).total_reward, np.array(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("--task", choices=["Go1JoystickFlatTerrain", "Go1Getup"], required=True)
    parser.add_argument("--episodes", type=int, default=30)
    args = parser.parse_args()
    policy = longrein.load_policy(args.source, env=f"playground:{args.task}")
    env = make_env(f"playground:{args.task}", {})  # The task as Playground sets it, whatever training changed.
    returns, episodes = zip(*(record(policy, env, FIRST_SEED + index) for index in range(args.episodes)), strict=True)
    if args.task == "Go1Getup":
        stands = [rows[-1, 0] > 0.24 and rows[-1, 1] > 0.9 for rows in episodes if rows[0, 1] < 0.5]
        at_least(f"The share of {len(stands)} falls onto its side or back from which it stood up", np.mean(stands), 0.9)
    else:
        at_least("Return", np.mean(returns), 26)
        at_most("Error, m/s", np.concatenate(episodes)[:, 2].mean(), 0.2)


if __name__ == "__main__":
    main()
    exit_on_a_miss()
