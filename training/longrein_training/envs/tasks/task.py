"""Defines the public interface for a robot on batched MuJoCo."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import mujoco
import numpy as np
from gymnasium.spaces import Box

from longrein_base.arrays import Array
from longrein_training.envs.tasks.simulations import Simulations


class MujocoTask(ABC):
    """Describes a robot's task: a MuJoCo model, and hooks that each handle many simulations at once.

    In `sim`, every MjData field has a leading axis of simulations, as in `sim.qpos[:, 2]`. Checkpoints hold `sim`, and
    the plain data in `self`.
    """

    model: mujoco.MjModel  # Set in __init__ and never written afterwards.
    frame_skip: int = 1  # Physics steps for each action.
    max_steps: int = 1000  # An episode's time limit, in actions.
    memory: Mapping[str, tuple[int, ...]] = {}  # Names and shapes of the arrays in `sim.memory`; a reset zeroes them.
    persistent: Mapping[str, tuple[int, ...]] = {}  # Likewise for `sim.persistent`, which a reset leaves alone.
    reward_weights: Mapping[str, float] = {}  # For the terms that `reward` names; 1 where absent.
    noise: Mapping[str, float | Array] = {}  # By group, the half-width of uniform noise that only the actor gets.
    contact_forces: bool = False  # Whether to compute `sim.cfrc_ext`, which slows the simulation.

    @property
    def action_space(self) -> Box:
        """Give the bounds of an action: by default the actuators' control ranges, and -1..1 where they have none."""
        if "action_space" in vars(self):
            return vars(self)["action_space"]
        limited = self.model.actuator_ctrllimited.astype(bool)[:, None]
        low, high = np.where(limited, self.model.actuator_ctrlrange, [-1, 1]).astype(np.float32).T
        return Box(low, high)

    @action_space.setter
    def action_space(self, space: Box) -> None:
        vars(self)["action_space"] = space

    @abstractmethod
    def reset(self, sim: Simulations, ids: Array, rng: np.random.Generator) -> None:
        """Start new episodes in the simulations `ids`, which stand at the model's default state.

        Write `sim.qpos[ids]` and the like. To randomise the model, write `sim.expand("body_mass")[ids]`.
        """

    def control(self, sim: Simulations, action: Array) -> None:
        """Apply the actions [simulations, ...] before the physics runs."""
        sim.ctrl[:] = action

    def substep(self, sim: Simulations) -> None:  # noqa: B027
        """Apply a torque law or a motor's model before each physics step. Defining this slows the simulation."""

    def after_step(self, sim: Simulations) -> None:  # noqa: B027
        """Update commands, pushes and timers. This runs once after the physics, before the reward and observation."""

    @abstractmethod
    def observe(self, sim: Simulations) -> Array | Mapping[str, Any]:
        """Return the observations: an array [simulations, ...], or a dict of them. This must not change `sim`."""

    @abstractmethod
    def reward(self, sim: Simulations, action: Array) -> Array | Mapping[str, Array]:
        """Return the rewards [simulations], or a dict of terms, to be weighted, summed and logged as `reward/NAME`."""

    def terminated(self, sim: Simulations) -> Array:
        """Tell which simulations have come to a true end, such as a fall. The time limit is not one."""
        return np.zeros(sim.nsim, bool)

    def truncated(self, sim: Simulations) -> Array:
        """Tell which episodes end although the task could go on, as at a map's edge. They bootstrap as a time limit."""
        return np.zeros(sim.nsim, bool)

    def end_episodes(self, sim: Simulations, ids: Array) -> None:  # noqa: B027
        """Look at the last state of episodes that have ended, as a curriculum does. Diverged ones are left out."""

    def metrics(self, sim: Simulations) -> Mapping[str, Array]:
        """Return arrays [simulations] by name, after each step's reward. Their means are logged as `env/NAME`.

        One named `is_success` or `success` also gives `success_rate`, by its value at an episode's last step.
        """
        return {}

    def mirror(self, obs: Any, action: Array) -> tuple[Any, Array]:
        """Return observations, as `observe` gives them, and actions with left and right exchanged.

        It may only reorder values and change their signs. `network.symmetric` needs it.
        """
        raise NotImplementedError
