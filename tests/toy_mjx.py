"""An MjxEnv without physics, which compiles in a moment."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import mujoco
from ml_collections import config_dict
from mujoco import mjx
from mujoco_playground import MjxEnv, State

CONFIG = config_dict.create(
    ctrl_dt=0.1, sim_dt=0.1, episode_length=1000, action_repeat=1, falls_at=9999, nan_at=9999, notes=1
)
CONFIG.nan_reward_at = CONFIG.unstable_at = 9999


class Data(NamedTuple):
    mocap_pos: jax.Array
    mocap_quat: jax.Array
    qpos: jax.Array
    qvel: jax.Array
    qacc: jax.Array


class Counter(MjxEnv):
    """Observes its age, a random start and the last action."""

    xml_path, action_size = "", 1
    mj_model = mujoco.MjModel.from_xml_string("<mujoco/>")
    mjx_model = mjx.put_model(mj_model, impl="jax")

    def __init__(self, config=CONFIG, config_overrides=None):
        super().__init__(config, config_overrides)

    def reset(self, rng):
        info = {"age": 0, "key": jax.random.wrap_key_data(rng), "notes": jnp.zeros(self._config.notes)}
        metrics = {"age": jnp.zeros(()), "success": jnp.zeros(()), "vector": jnp.zeros(2), "sometimes": jnp.zeros(())}
        data = Data(jnp.zeros((0, 3)), jnp.zeros((0, 4)), jnp.zeros(0), jnp.zeros(0), jnp.zeros(1))
        return State(data, jnp.array([0, jax.random.uniform(rng), 0]), jnp.zeros(()), jnp.zeros(()), metrics, info)

    def step(self, state, action):
        age = state.info["age"] = state.info["age"] + 1
        observation = jnp.array([jnp.where(age == self._config.nan_at, jnp.nan, age), state.obs[1], action[0]])
        sometimes = jnp.where(age == 2, 7, jnp.nan)
        state.metrics.update(age=jnp.float32(age), success=jnp.float32(age == 3), sometimes=sometimes)
        reward = jnp.where(age == self._config.nan_reward_at, jnp.nan, jnp.ones(()))
        data = state.data._replace(qacc=jnp.ones(1) * jnp.where(age == self._config.unstable_at, 1e11, 0))
        return state.replace(data=data, obs=observation, reward=reward, done=jnp.float32(age >= self._config.falls_at))


class Groups(Counter):
    def reset(self, rng):
        return _grouped(super().reset(rng))

    def step(self, state, action):
        return _grouped(super().step(state.replace(obs=state.obs["privileged_state"]), action))


def _grouped(state):
    return state.replace(obs={"state": state.obs[:2], "privileged_state": state.obs})
