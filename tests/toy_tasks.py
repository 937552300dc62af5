"""A MujocoTask that uses every part of the interface."""

import mujoco
import numpy as np

import longrein

XML = """<mujoco><worldbody>
  <body name="cart"><joint name="j" type="slide" axis="1 0 0"/><geom size="0.1" mass="1"/></body>
  <body name="spare" pos="0 1 0"><joint type="slide" axis="1 0 0"/><geom size="0.1" mass="{spare_mass}"/></body>
</worldbody><actuator><motor joint="j"/></actuator></mujoco>"""


class Cart(longrein.MujocoTask):
    max_steps = 7

    def __init__(self, weights=None, noise=None, spare_mass=1, notes=1, sensors=1):
        self.model, self.sensors = mujoco.MjModel.from_xml_string(XML.format(spare_mass=spare_mass)), sensors
        self.memory, self.persistent = {"goal": (), "notes": (notes,)}, {"lifetime": ()}
        self.reward_weights = {"effort": -0.5} if weights is None else weights
        self.noise = {"place": 0.25} if noise is None else noise

    def reset(self, sim, ids, rng):
        sim.expand("body_mass")[ids, 1] = rng.uniform(1, 2, len(ids))

    def control(self, sim, action):
        sim.ctrl[:] = action + sim.rng.normal(0, 0.1, action.shape)

    def after_step(self, sim):
        sim.memory["goal"][:] = sim.rng.random(sim.nsim)
        sim.persistent["lifetime"] += 1

    def observe(self, sim):
        return {"goal": sim.memory["goal"][:, None], "place": sim.qpos[:, : self.sensors]}

    def reward(self, sim, action):
        return {"goal": sim.memory["goal"], "effort": np.full(sim.nsim, 4), "alive": 1}

    def metrics(self, sim):
        return {"lifetime": sim.persistent["lifetime"], "steps": sim.steps, "training": sim.training}


class Merging(Cart):
    """This task merges `reward_weights` with its defaults. It ignores `labels`, but has an attribute of that name."""

    def __init__(self, reward_weights=None, labels=None):
        super().__init__({"effort": -1.0, "goal": 2.0} | (reward_weights or {}))
        self.labels = {}
