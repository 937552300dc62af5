"""Trains Playground's tasks with Longrein's preset=gpu and with Brax's PPO at equal settings: curves and rates.

python benchmarks/brax_curves.py CartpoleBalance CartpoleBalanceSparse --small
python benchmarks/brax_curves.py Go1JoystickFlatTerrain --seeds 0

A score is the mean return of the deterministic policy over whole episodes, from the same starts for both libraries.
The rate is the median over the later half of the stretches between scores, so it leaves out compiling. Without a GPU,
it is for each second of CPU time.
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import numpy as np
from targets import at_least, exit_on_a_miss

import longrein
from longrein_training import process
from longrein_training.algorithms.ppo.gpu_preset import from_brax
from longrein_training.envs.menagerie import robots_on_demand
from longrein_training.envs.playground import tuned_ppo_config

EPISODES = 32
# For a CPU: a small batch and critic, and short episodes with small returns. As with Playground's own settings, a
# rollout holds whole episodes. If it held only their starts or their ends, neither library would learn steadily.
SMALL = {
    "num_timesteps": 1_228_800,
    "num_evals": 9,
    "episode_length": 240,
    "discounting": 0.99,
    "reward_scaling": 0.1,
    "num_envs": 64,
    "batch_size": 32,
    "num_minibatches": 16,
    "num_updates_per_batch": 8,
    "network_factory": {"value_hidden_layer_sizes": (64, 64)},
}
Config = dict[str, Any]  # The arguments of Brax's `train`, as Playground keeps them.
Act = Callable[[Any], Any]  # From a batch of observations to their actions.
Report = Callable[[int, Act], None]  # Takes the steps so far and the policy, after each stretch.


def with_longrein(task: str, config: Config, seed: int, report: Report, changes: dict[str, Any] | None = None) -> None:
    settings, stretches = from_brax(config) | (changes or {}), config["num_evals"] - 1
    settings |= {"env": f"playground:{task}", "preset": "none", "resources.learner_threads": 1}
    with longrein.Trainer(settings, seed) as trainer:
        for stretch in range(1, stretches + 1):
            while trainer.steps < settings["steps"] * stretch / stretches:
                trainer.step()
            report(trainer.steps * config["action_repeat"], trainer.policy().act)


def with_brax(task: str, config: Config, seed: int, report: Report) -> None:
    from brax.training.agents.ppo import networks, train
    from mujoco_playground import wrapper

    def replicated(tree: Any, devices: list[Any]) -> Any:
        return jax.tree.map(lambda array: jax.numpy.stack([array] * len(devices)), tree)

    def after_stretch(steps: int, make_policy: Any, params: Any) -> None:
        if steps:
            report(steps, partial(compiled(make_policy), params))

    @cache
    def compiled(make_policy: Any) -> Any:
        return jax.jit(lambda params, obs: make_policy(params, deterministic=True)(obs, None)[0])

    jax.device_put_replicated = replicated  # Brax 0.14.2 calls it, and JAX 0.10 has dropped it.
    train.train(
        load(task, "jax" if jax.default_backend() == "cpu" else "warp"),
        **config | {"network_factory": partial(networks.make_ppo_networks, **config.get("network_factory", {}))},
        seed=seed,
        max_devices_per_host=1,
        wrap_env_fn=wrapper.wrap_for_brax_training,
        run_evals=False,
        policy_params_fn=after_stretch,
    )


LIBRARIES = {"Longrein": with_longrein, "Brax": with_brax}


@cache
def load(task: str, impl: str) -> Any:
    from mujoco_playground import registry

    from longrein_training.envs.mjx.warp import with_wide_masks

    with robots_on_demand():
        env = registry.load(task, config_overrides={"impl": impl})
    if impl == "warp":  # On the Go1, MJX would otherwise fail, and Warp would print a warning for each step.
        env._mjx_model = with_wide_masks(env.mjx_model).tree_replace({"opt._impl.warn_overflow": 0})
    return env


def scorer(task: str, steps: int) -> Callable[[Act], float]:
    env = load(task, "jax")
    reset, step = jax.jit(jax.vmap(env.reset)), jax.jit(jax.vmap(env.step))

    def score(act: Act) -> float:
        state = reset(jax.random.split(jax.random.PRNGKey(1000), EPISODES))
        returns, goes_on = np.zeros(EPISODES), np.ones(EPISODES, bool)
        for _ in range(steps):
            state = step(state, np.asarray(act(jax.device_get(state.obs)), np.float32))
            returns += np.where(goes_on, np.asarray(state.reward), 0)
            goes_on &= np.asarray(state.done) == 0
        return returns.mean()

    return score


def configured(task: str, changes: Config) -> Config:
    process.prepare_jax(threads=1)  # The same pool of threads and cache of programs for both libraries.
    return tuned_ppo_config(f"playground:{task}").to_dict() | changes  # type: ignore[union-attr]


def measure(train: Callable[[Report], None], score: Callable[[Act], float] | None = None) -> tuple[list[float], float]:
    """Train in this process, and give the curve and the rate."""
    clock = time.process_time if jax.default_backend() == "cpu" else time.perf_counter
    curve, rates, start, steps_before = [], [], clock(), 0

    def report(steps: int, act: Act) -> None:
        nonlocal start, steps_before
        rates.append((steps - steps_before) / (clock() - start))
        if score:
            curve.append(score(act))
        start, steps_before = clock(), steps

    train(report)
    return curve, float(np.median(rates[len(rates) // 2 :]))


def run(library: str, task: str, seeds: list[int], changes: Config) -> list[tuple[list[float], float]]:
    config, results = configured(task, changes), []
    score = scorer(task, config["episode_length"])
    for seed in seeds:
        curve, rate = measure(partial(LIBRARIES[library], task, config, seed), score)
        print(library, task, seed, np.round(curve), f"{rate:,.0f} steps/s", file=sys.stderr)
        results.append((curve, rate))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+")
    parser.add_argument("--seeds", nargs="+", type=int, default=[11, 12, 13])
    parser.add_argument("--small", action="store_true", help="settings that suit a CPU, for the control suite")
    parser.add_argument("--only", choices=LIBRARIES, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.only:
        print(json.dumps(run(args.only, args.tasks[0], args.seeds, SMALL if args.small else {})))
        return
    print("| Task | Library | Mean score after each stretch | Last score of each seed | Steps/s |\n" + "|---" * 5 + "|")
    finals = {}
    for task in args.tasks:
        for library in LIBRARIES:
            options = ["--only", library, "--seeds", *map(str, args.seeds), *["--small"] * args.small]
            output = subprocess.check_output([sys.executable, __file__, task, *options])
            curves, rates = map(np.array, zip(*json.loads(output.splitlines()[-1]), strict=True))
            mean, last = (", ".join(f"{score:.0f}" for score in scores) for scores in (curves.mean(0), curves[:, -1]))
            print(f"| {task} | {library} | {mean} | {last} | {np.median(rates):,.0f} |", flush=True)
            finals[task, library] = round(curves[:, -1].mean())
    for task in args.tasks:
        at_least(f"{task}, the mean last score against Brax's", finals[task, "Longrein"], finals[task, "Brax"])


if __name__ == "__main__":
    main()
    exit_on_a_miss()
