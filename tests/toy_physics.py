"""An MjxEnv with contacts, a mocap body, an applied force and a contact sensor, and variants that ask for more."""

import jax
import jax.numpy as jnp
import mujoco
import warp
from ml_collections import config_dict
from mujoco import mjx
from mujoco.mjx import step as step_by_name
from mujoco_playground import MjxEnv, State
from mujoco_playground._src import mjx_env

warp.config.optimization_level = 0  # Optimising Warp's kernels takes minutes, and the tests take a few steps.

XML = """
<mujoco>
  <option timestep=".005" iterations="20"/>
  <worldbody>
    <geom name="floor" type="plane" size="5 5 .1" friction=".1"/>
    <body name="goal" mocap="true" pos="0 1 0"><site name="goal"/></body>
    <body name="ball" pos="0 0 .1">
      <joint name="x" type="slide" axis="1 0 0"/><joint type="slide" axis="0 0 1"/>
      <geom name="ball" size=".1" mass="1" friction=".1"/><site name="ball"/>
    </body>
  </worldbody>
  <actuator><motor joint="x" gear="10"/></actuator>
  <sensor><contact geom1="ball" geom2="floor" data="found" num="1" reduce="mindist"/></sensor>
</mujoco>
"""


def default_config():
    steps = {"ctrl_dt": 0.02, "sim_dt": 0.005, "episode_length": 30, "action_repeat": 1}
    return config_dict.create(**steps, wind=0.0, impl="warp", naconmax=2 * 8192, njmax=8)


class Slide(MjxEnv):
    """A ball is dropped, and then pushed toward a goal."""

    xml_path, action_size = "", 1
    mj_model = property(lambda self: self._mj_model)
    mjx_model = property(lambda self: self._mjx_model)

    def __init__(self, config=None, config_overrides=None):
        super().__init__(config or default_config(), config_overrides)
        self._mj_model = mujoco.MjModel.from_xml_string(XML)
        self._mjx_model = mjx.put_model(self._mj_model, impl=self._config.impl)

    def reset(self, rng):
        goal, limits = jax.random.uniform(rng, minval=-1), {name: self._config[name] for name in ("naconmax", "njmax")}
        data = mjx_env.make_data(self.mj_model, qpos=jnp.array([0, 0.02]), impl=self.mjx_model.impl.value, **limits)
        data = data.replace(mocap_pos=data.mocap_pos.at[0, 0].set(goal))
        return self.state(mjx.forward(self.mjx_model, data), {"goal": goal})

    def step(self, state, action):
        data = state.data.replace(xfrc_applied=state.data.xfrc_applied.at[2, 0].set(self._config.wind))
        return self.state(self.advance(data, action), state.info)

    def advance(self, data, action):
        return mjx_env.step(self.mjx_model, data, action, self.n_substeps)

    def state(self, data, info):
        gap = data.site_xpos[0] - data.site_xpos[1]
        obs = jnp.concatenate([gap, data.qvel, data.sensordata, self.mjx_model.body_mass[2:]])
        return State(data, obs, -jnp.abs(gap[0]), jnp.zeros(()), {}, info)


class Heavy(Slide):
    """Only its MJX model has the mass, and it steps by a function that it imported by name, in a `jit` of its own."""

    def __init__(self, config=None, config_overrides=None):
        super().__init__(config, config_overrides)
        self._mjx_model = self._mjx_model.replace(body_mass=self._mjx_model.body_mass.at[2].set(4))
        self.advance = jax.jit(lambda data, action: step_by_name(self.mjx_model, data.replace(ctrl=action)))


class ReadsContacts(Slide):
    def state(self, data, info):
        return super().state(data, info).replace(reward=data._impl.contact.dist.sum())


class CallsInverse(Slide):
    def advance(self, data, action):
        return mjx.inverse(self.mjx_model, super().advance(data, action))


class ResetsToATemplate(Slide):
    def __init__(self, config=None, config_overrides=None):
        super().__init__(config, config_overrides)
        self.template = mjx.make_data(self._mj_model, impl="jax")

    def reset(self, rng):
        return self.state(self.template, {})


class OldClip(Slide):
    def advance(self, data, action):
        return super().advance(data, jnp.clip(action, a_max=0.0))


def vary(model, keys):
    def draw(key):
        mass, friction = jax.random.uniform(key, (2,), minval=0.5, maxval=3)
        return model.body_mass.at[2].set(mass), model.geom_friction.at[0, 0].set(friction / 10)

    mass, friction = jax.vmap(draw)(keys)
    axes = jax.tree.map(lambda _: None, model).replace(body_mass=0, geom_friction=0)
    return model.replace(body_mass=mass, geom_friction=friction), axes
