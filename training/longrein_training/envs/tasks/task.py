"""The public interface for a robot on batched MuJoCo."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from longrein_base.arrays import Array


class MujocoTask(ABC):
    """A MuJoCo model, with reset, observation, reward and end written for many simulations at once.

    `sim` is a `mujoco.batch.Batch`: every MjData field has a leading axis of simulations, as in `sim.qpos[:, 2]`.
    Checkpoints hold `sim`, and the plain data in `self`. `sim.steps` is the trial's environment steps so far, and
    `sim.training` is false in evaluation. `control` and `after_step` may draw from `sim.rng`.
    """

    model: Any  # A mujoco.MjModel, set in __init__ and never written afterwards.
    frame_skip: int = 1  # Physics steps for each action.
    max_steps: int = 1000  # An episode's time limit, in actions.
    memory: Mapping[str, tuple[int, ...]] = {}  # Names and shapes of the arrays in `sim.memory`; a reset zeroes them.
    persistent: Mapping[str, tuple[int, ...]] = {}  # Likewise for `sim.persistent`, which a reset leaves alone.
    reward_weights: Mapping[str, float] = {}  # For the terms that `reward` names; 1 where absent.
    noise: Mapping[str, float | Array] = {}  # By group, the half-width of uniform noise that only the actor gets.
    contact_forces: bool = False  # Whether to compute `sim.cfrc_ext`, which slows the simulation.

    @property
    def action_space(self) -> Box:
        """By default the actuators' control ranges, and -1..1 where they have none."""
        limited = self.model.actuator_ctrllimited.astype(bool)[:, None]
        low, high = np.where(limited, self.model.actuator_ctrlrange, [-1, 1]).astype(np.float32).T
        return Box(low, high)

    @abstractmethod
    def reset(self, sim: Any, ids: Array, rng: np.random.Generator) -> None:
        """Start new episodes in the simulations `ids`, which stand at the model's default state.

        Write `sim.qpos[ids]` and the like. To randomise the model, write `sim.expand("body_mass")[ids]`.
        """

    def control(self, sim: Any, action: Array) -> None:
        """Apply the actions [simulations, ...] before the physics runs."""
        sim.ctrl[:] = action

    def after_step(self, sim: Any) -> None:  # noqa: B027
        """Runs once after the physics, before the reward and the observation: for commands, pushes and timers."""

    @abstractmethod
    def observe(self, sim: Any) -> Array | Mapping[str, Any]:
        """An array [simulations, ...], or a dict of them. It must not change `sim`."""

    @abstractmethod
    def reward(self, sim: Any, action: Array) -> Array | Mapping[str, Array]:
        """[simulations], or a dict of such terms, which are weighted, summed and logged as `reward/NAME`."""

    def terminated(self, sim: Any) -> Array:
        """[simulations] of bool: a true end, such as a fall. The time limit is not one."""
        return np.zeros(sim.nsim, bool)

    def metrics(self, sim: Any) -> Mapping[str, Array]:
        """Arrays [simulations] by name, after each step's reward. Their means are logged as `env/NAME`.

        One named `is_success` or `success` also gives `success_rate`, by its value at an episode's last step.
        """
        return {}
