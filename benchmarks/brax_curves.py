"""Trains Playground's tasks with Longrein's preset=gpu and with Brax's PPO at equal settings: curves and rates.

python benchmarks/brax_curves.py CartpoleBalance CartpoleBalanceSparse --small
python benchmarks/brax_curves.py Go1JoystickFlatTerrain --seeds 0

A score is the mean return of the deterministic policy over whole episodes, from the same starts for both libraries.
The rate is that of the last stretch between two scores, so it leaves out compiling.
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

EPISODES = 32
# For a CPU: a small batch and critic, and short episodes with small returns, so that few steps suffice.
SMALL = {
    "num_timesteps": 1_105_920,
    "num_evals": 5,
    "num_resets_per_eval": 9,
    "episode_length": 240,
    "discounting": 0.99,
    "reward_scaling": 0.1,
    "num_envs": 128,
    "batch_size": 32,
    "num_minibatches": 8,
    "num_updates_per_batch": 8,
    "network_factory": {"value_hidden_layer_sizes": (64, 64)},
}
Act = Callable[[Any], Any]  # From a batch of observations to their actions.
Score = Callable[[Act], None]


def with_longrein(task: str, config: dict[str, Any], seed: int, score: Score) -> float:
    import longrein
    from longrein_training.algorithms.ppo.gpu_preset import from_brax

    settings, stretches = from_brax(config), config["num_evals"] - 1
    settings |= {"env": f"playground:{task}", "preset": "none", "resources.learner_threads": 1}
    with longrein.Trainer(settings, seed) as trainer:
        for stretch in range(1, stretches + 1):
            start, steps = time.perf_counter(), trainer.steps
            while trainer.steps < settings["steps"] * stretch / stretches:
                trainer.step()
            rate = (trainer.steps - steps) * config["action_repeat"] / (time.perf_counter() - start)
            score(trainer.policy().act)
    return rate


def with_brax(task: str, config: dict[str, Any], seed: int, score: Score) -> float:
    import jax
    from brax.training.agents.ppo import networks, train
    from mujoco_playground import registry, wrapper

    def replicated(tree: Any, devices: list[Any]) -> Any:
        return jax.tree.map(lambda array: jax.numpy.stack([array] * len(devices)), tree)

    def after_stretch(steps: int, make_policy: Any, params: Any) -> None:
        if steps:
            policy = jax.jit(make_policy(params, deterministic=True))
            score(lambda obs: policy(obs, None)[0])

    jax.device_put_replicated = replicated  # Brax 0.14.2 calls it, and JAX 0.10 has dropped it.
    rates, sizes = [], config.pop("network_factory", {})
    train.train(
        registry.load(task, config_overrides={"impl": "jax" if jax.default_backend() == "cpu" else "warp"}),
        **config,
        seed=seed,
        max_devices_per_host=1,
        wrap_env_fn=wrapper.wrap_for_brax_training,
        network_factory=partial(networks.make_ppo_networks, **sizes),
        run_evals=False,
        progress_fn=lambda _, metrics: rates.append(metrics["training/sps"]),
        policy_params_fn=after_stretch,
    )
    # Brax's figure counts every start of a stretch, in the time of one.
    return float(rates[-1]) / max(config.get("num_resets_per_eval", 0), 1)


LIBRARIES = {"Longrein": with_longrein, "Brax": with_brax}


def scorer(task: str, steps: int) -> Callable[[list[float], Act], None]:
    """Give a function that appends a policy's score to a curve."""
    import jax
    from mujoco_playground import registry

    env = registry.load(task, config_overrides={"impl": "jax"})
    reset, step = jax.jit(jax.vmap(env.reset)), jax.jit(jax.vmap(env.step))

    def score(curve: list[float], act: Act) -> None:
        state = reset(jax.random.split(jax.random.PRNGKey(1000), EPISODES))
        returns, goes_on = np.zeros(EPISODES), np.ones(EPISODES, bool)
        for _ in range(steps):
            state = step(state, np.asarray(act(jax.device_get(state.obs)), np.float32))
            returns += np.where(goes_on, np.asarray(state.reward), 0)
            goes_on &= np.asarray(state.done) == 0
        curve.append(returns.mean())

    return score


def run(library: str, task: str, seeds: list[int], changes: dict[str, Any], scored: bool = True) -> dict[str, Any]:
    """Train in this process, and give each seed's curve and rate."""
    from longrein_training import process
    from longrein_training.envs.playground import tuned_ppo_config

    process.prepare_jax(threads=1)  # The same pool of threads and cache of programs for both.
    curves: list[list[float]] = []
    config = tuned_ppo_config(f"playground:{task}").to_dict() | changes  # type: ignore[union-attr]
    rates, score = [], scorer(task, config["episode_length"]) if scored else lambda curve, act: None
    for seed in seeds:
        curves.append([])
        rates.append(LIBRARIES[library](task, dict(config), seed, partial(score, curves[-1])))
        print(library, task, seed, np.round(curves[-1]), f"{rates[-1]:,.0f} steps/s", file=sys.stderr)
    return {"curves": curves, "rates": rates}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+")
    parser.add_argument("--seeds", nargs="+", type=int, default=[6, 7, 8])
    parser.add_argument("--small", action="store_true", help="settings that suit a CPU, for the control suite")
    parser.add_argument("--only", choices=LIBRARIES, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.only:
        print(json.dumps(run(args.only, args.tasks[0], args.seeds, SMALL if args.small else {})))
        return
    print("| Task | Library | Mean score after each stretch | Last score of each seed | Steps/s |\n" + "|---" * 5 + "|")
    for task in args.tasks:
        for library in LIBRARIES:
            options = ["--only", library, "--seeds", *map(str, args.seeds), *["--small"] * args.small]
            result = json.loads(subprocess.check_output([sys.executable, __file__, task, *options]).splitlines()[-1])
            curves = np.array(result["curves"])
            mean, last = (", ".join(f"{score:.0f}" for score in scores) for scores in (curves.mean(0), curves[:, -1]))
            print(f"| {task} | {library} | {mean} | {last} | {np.median(result['rates']):,.0f} |", flush=True)


if __name__ == "__main__":
    main()
