"""Runs one peer for train.py, in a process of its own, and prints its steady steps/s as JSON."""

import json
import sys
import time
from importlib import import_module

import numpy as np


def physics(env_id: str, steps: int) -> float:
    """On the model that Longrein steps, which is leaner than Gymnasium's."""
    from mujoco.batch import Batch

    from longrein_training.envs.kinds import make_env
    from longrein_training.envs.mujoco.builtin import builtin_task
    from longrein_training.process import stop_mujoco_timers

    stop_mujoco_timers()
    env = builtin_task(env_id, make_env(env_id, {}), {})
    batch = Batch(env.model, 64)
    # The noise of PPO's first policy. Robots that would fall are put back, as an episode's end would.
    controls = np.random.default_rng(0).normal(0, 0.6, (steps // 64, 64, env.model.nu)).clip(-1, 1)
    start = time.perf_counter()
    for index, control in enumerate(controls):
        if index % (1000 if env_id.startswith("HalfCheetah") else 50) == 0:
            batch.reset()
        batch.ctrl[:] = control
        batch.step(nstep=env.frame_skip)
    return controls.shape[0] * 64 / (time.perf_counter() - start)


def peer(library: str, algo: str, env_id: str, steps: int, skip: int, group: int) -> float:
    """The rate after the first `skip` steps, which hold the warm-up and any compilation."""
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    module = import_module(library)
    if algo == "ppo":
        envs = VecNormalize(make_vec_env(env_id, 64, seed=0))
        shape = {"net_arch": [64, 64]}
        model = module.PPO("MlpPolicy", envs, n_steps=64, batch_size=512, n_epochs=5, policy_kwargs=shape, seed=0)
    else:
        envs, shape = make_vec_env(env_id, seed=0), {"net_arch": [256, 256]}
        pace = {"learning_starts": 1000, "train_freq": group, "gradient_steps": group}
        model = module.SAC("MlpPolicy", envs, **pace, batch_size=256, policy_kwargs=shape, seed=0)
    model.learn(skip)
    print("warm", flush=True)  # For start.py.
    first, start = model.num_timesteps, time.perf_counter()
    model.learn(steps - skip, reset_num_timesteps=False)
    return (model.num_timesteps - first) / (time.perf_counter() - start)


if __name__ == "__main__":
    library, algo, env_id, *counts = sys.argv[1:]
    rate = physics(env_id, int(counts[0])) if library == "physics" else peer(library, algo, env_id, *map(int, counts))
    print(json.dumps(rate))
