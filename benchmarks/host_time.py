"""Measures the CPU time of the host's thread in an iteration of PPO, at the sizes of Playground's Go1 on a GPU.

python benchmarks/host_time.py

It needs no GPU. So that a CPU can take the device's part, the task has no physics and the networks are narrow. The host
handles as many arrays as it would for the Go1, with the same 8,192 environments and the same observations. It exits
with 1 if a case takes 5 ms or more.
"""

import sys
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import mujoco
from gpu import host_time
from ml_collections import config_dict
from mujoco import mjx
from mujoco_playground import MjxEnv, State

import longrein

TARGET_MS = 5
SETTINGS = {
    "num_envs": 8192,
    "steps": 1e9,
    "resources.learner_threads": 1,
    "health.max_diverged": 1,
    "ppo.rollout": 20,
    "ppo.minibatch": 5120,
    "ppo.epochs": 4,
    "network.hidden": [4, 4, 4],
}
CONFIG = config_dict.create(ctrl_dt=0.02, sim_dt=0.02, episode_length=1000, diverges=0.0, outliers=0.0)
CASES = {
    "Healthy steps": {},
    "Some steps diverge": {"diverges": 1e-4},
    "And outliers": {"diverges": 1e-4, "outliers": 1e-4},
}


class Data(NamedTuple):
    qpos: jax.Array
    qvel: jax.Array
    mocap_pos: jax.Array
    mocap_quat: jax.Array


class Go1Sized(MjxEnv):  # type: ignore[misc]
    xml_path, action_size = "", 12
    mj_model = mujoco.MjModel.from_xml_string("<mujoco/>")
    mjx_model = mjx.put_model(mj_model, impl="jax")

    def __init__(self, config: Any = CONFIG, config_overrides: Any = None) -> None:
        super().__init__(config, config_overrides)

    def reset(self, rng: jax.Array) -> Any:
        data = Data(jnp.zeros(0), jnp.zeros(0), jnp.zeros((0, 3)), jnp.zeros((0, 4)))
        metrics = {f"reward/{index}": jnp.zeros(()) for index in range(17)}
        info = {"rng": rng} | {str(index): jnp.zeros(3) for index in range(45)}  # Also for the Go1's `data`.
        return State(data, self.observe(jax.random.uniform(rng)), jnp.zeros(()), jnp.zeros(()), metrics, info)

    def step(self, state: Any, action: jax.Array) -> Any:
        state.info["rng"], key = jax.random.split(state.info["rng"])
        value, chance = jax.random.uniform(key, (2,))
        reward = jnp.where(chance < self._config.diverges, jnp.nan, value)
        obs = self.observe(jnp.where(value < self._config.outliers, 1e9, value))
        return state.replace(obs=obs, reward=reward, done=jnp.float32(chance > 0.995))

    def observe(self, value: jax.Array) -> dict[str, jax.Array]:
        return {"state": jnp.full(48, value), "privileged_state": jnp.full(123, value)}


def main() -> None:
    times = []
    for name, env_kwargs in CASES.items():
        with longrein.Trainer(SETTINGS | {"env": Go1Sized, "env_kwargs": env_kwargs}) as trainer:
            host_time(trainer, 2)  # These compile.
            times.append(host_time(trainer, 7))
            print(f"{name:20} {times[-1]:8.1f} ms", flush=True)
    if max(times) >= TARGET_MS:
        sys.exit(f"Missed: the target is under {TARGET_MS} ms.")


if __name__ == "__main__":
    main()
