"""One simulation of a MujocoTask as a Gymnasium environment, for checks and evaluation."""

from collections.abc import Mapping
from typing import Any

import gymnasium
import mujoco
import numpy as np

from longrein_training.envs.health import instability
from longrein_training.envs.mujoco.simulations import Simulations
from longrein_training.envs.mujoco.task import MujocoTask
from longrein_training.envs.user_code import user_code


class TaskEnv(gymnasium.Env[Any, Any]):
    """`model` and `data` follow the simulation, for a renderer."""

    held_command: Any = None  # It replaces the task's own.

    def __init__(self, task: MujocoTask) -> None:
        self._task, self._steps = task, 0
        with user_code(f"Running {type(task).__name__}"):
            self._sim = Simulations(task, 1, 1)
            self.observation_space, self.action_space = self._sim.dry_run(), task.action_space
        self.model = self._sim.get_model(0)
        self.data = mujoco.MjData(self.model)
        self.nominal_model = task.model  # Without the episode's randomisation.
        self.dt = float(task.model.opt.timestep * task.frame_skip)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """`options` may give the `state` of an episode that diverged."""
        super().reset(seed=seed)
        self._steps = 0
        self._sim.start_episodes(np.zeros(1, int), self.np_random)
        if options:
            self._sim.restore({name: array[None] for name, array in options["state"].items()})
        self._sim.get_model(0, self.model)
        return self._observe(), {}

    def command(self) -> Any:
        return self._sim.memory.get("command", [None])[0]

    def add_velocity(self, change: Any) -> None:
        self._sim.qvel[0] += change

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        reward, terminated, metrics = self._sim.advance(np.asarray(action)[None])
        instability.cause = self._sim.unstable.get(0)
        self._steps += 1
        info = {name: float(np.ravel(values)[0]) for name, values in metrics.items()}
        return self._observe(), float(reward[0]), bool(terminated[0]), self._steps >= self._task.max_steps, info

    def _observe(self) -> Any:
        if self.held_command is not None:
            self._sim.memory["command"][0] = self.held_command
        mujoco.mj_forward(self.model, self._sim.get_data(0, self.data))
        return _first(self._task.observe(self._sim))


def _first(batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return {key: _first(part) for key, part in batch.items()}
    return np.array(batch[0], np.float64)
