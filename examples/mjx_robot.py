"""A two-link arm that reaches for a target, as a MuJoCo Playground environment. Train it with mjx_robot.yaml."""

import jax
import jax.numpy as jnp
import mujoco
import mujoco_playground as playground
from ml_collections import config_dict
from mujoco import mjx

XML = """
<mujoco>
  <option gravity="0 0 0" integrator="implicitfast"><flag contact="disable"/></option>
  <default><geom type="capsule" size=".025" rgba=".9 .55 .15 1"/><joint axis="0 0 1" armature=".02"/></default>
  <worldbody>
    <light pos="0 0 2"/>
    <camera name="track" pos="0 0 1.5"/>
    <geom type="plane" size="1 1 .1" pos="0 0 -.05" rgba=".8 .85 .9 1"/>
    <body name="target" mocap="true"><geom type="sphere" size=".035" rgba=".1 .6 .3 1"/></body>
    <body>
      <joint name="shoulder"/><geom fromto="0 0 0 .25 0 0"/>
      <body pos=".25 0 0"><joint name="elbow"/><geom fromto="0 0 0 .25 0 0"/><site name="hand" pos=".25 0 0"/></body>
    </body>
  </worldbody>
  <actuator><position joint="shoulder"/><position joint="elbow"/></actuator>
</mujoco>
"""


def default_config():
    return config_dict.create(ctrl_dt=0.02, sim_dt=0.01, episode_length=100, action_repeat=1, Kp=10.0, Kd=0.5)


class Reach(playground.MjxEnv):
    xml_path, action_size = "", 2
    mj_model = property(lambda self: self._mj_model)
    mjx_model = property(lambda self: self._mjx_model)  # Playground's randomisation swaps `_mjx_model`.

    def __init__(self, config=None, config_overrides=None):
        super().__init__(config or default_config(), config_overrides)
        model = self._mj_model = mujoco.MjModel.from_xml_string(XML)
        model.opt.timestep = self.sim_dt
        model.actuator_gainprm[:, 0], model.actuator_biasprm[:, 1] = self._config.Kp, -self._config.Kp
        model.dof_damping[:] = self._config.Kd
        self._mjx_model = mjx.put_model(model, impl="jax")

    def reset(self, rng):
        target = jax.random.uniform(rng, (1, 3), minval=jnp.array([0.1, -0.3, 0]), maxval=jnp.array([0.35, 0.3, 0]))
        data = mjx.make_data(self.mj_model, impl="jax").replace(qpos=jnp.array([-0.8, 1.6]), mocap_pos=target)
        return self._state(mjx.forward(self.mjx_model, data))

    def step(self, state, action):
        return self._state(playground.step(self.mjx_model, state.data, state.data.qpos + 0.3 * action, self.n_substeps))

    def _state(self, data):
        gap = (data.mocap_pos[0] - data.site_xpos[0])[:2]
        sensed = jnp.concatenate([data.qpos, data.qvel, gap])
        observation = {"state": sensed, "privileged_state": jnp.concatenate([sensed, self.mjx_model.dof_damping])}
        return playground.State(data, observation, jnp.exp(-10 * jnp.linalg.norm(gap)), jnp.zeros(()), {}, {})


def vary_damping(model, keys):
    """Return a model for each random key, and which of their fields differ, as Playground expects."""
    damping = jax.vmap(lambda key: model.dof_damping * jax.random.uniform(key, (2,), minval=0.5, maxval=2))(keys)
    return model.replace(dof_damping=damping), jax.tree.map(lambda _: None, model).replace(dof_damping=0)
