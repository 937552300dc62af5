"""A tiny MjxEnv with a command, kept as Playground's joystick tasks keep theirs."""

import jax.numpy as jnp
import mujoco
from ml_collections import config_dict
from mujoco import mjx
from mujoco_playground import MjxEnv, State

CONFIG = config_dict.create(ctrl_dt=0.002, sim_dt=0.002)
XML = '<mujoco><worldbody><body><joint type="slide" axis="1 0 0"/><geom size=".1"/></body></worldbody></mujoco>'


class Glider(MjxEnv):
    xml_path, action_size = "", 1
    mj_model = mujoco.MjModel.from_xml_string(XML)
    mjx_model = mjx.put_model(mj_model, impl="jax")

    def __init__(self, config=CONFIG, config_overrides=None):
        super().__init__(config, config_overrides)
        self.traced_steps = 0

    def reset(self, rng):
        data = mjx.make_data(self.mj_model, impl="jax")
        return State(data, jnp.zeros(3), jnp.zeros(()), jnp.zeros(()), {}, {"command": jnp.zeros(3)})

    def step(self, state, action):
        self.traced_steps += 1
        observation, state.info["command"] = state.info["command"], jnp.ones(3)
        return state.replace(data=mjx.step(self.mjx_model, state.data), obs=observation, reward=1.0)  # A weak type.
