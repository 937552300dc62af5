"""Presents one simulation of a MujocoTask as a Gymnasium environment, for checks and evaluation."""

from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import mujoco
import numpy as np

from longrein_base.arrays import Array
from longrein_base.errors import InputError
from longrein_training.envs.mujoco.noise import check_noise, half_widths
from longrein_training.envs.mujoco.runner import TaskRunner
from longrein_training.envs.own_state import OwnState
from longrein_training.envs.spaces import arrays_of
from longrein_training.envs.tasks.task import MujocoTask
from longrein_training.health.rule import instability
from longrein_training.user_code import user_code


class TaskEnv(gymnasium.Env[Any, Any]):
    """Runs one simulation of a task. Its `model` and `data` follow that simulation, for a renderer."""

    held_command: Any = None  # If it is set, it replaces the task's command.

    def __init__(self, task: MujocoTask) -> None:
        self.task, self._steps = task, 0
        self._own = OwnState(task)
        with user_code(f"Running {type(task).__name__}"), self._own.reverted_afterwards():
            self._runner = TaskRunner(task, 1, 1)
            self._sim = self._runner.sim
            self.observation_space, self.action_space = self._runner.dry_run(), task.action_space
            self._own.note_setup(self._sim.arrays())
        check_noise(task, arrays_of(self.observation_space))
        noise = half_widths(task, arrays_of(self.observation_space))
        self._noise = {member.path: half_width for member, half_width in noise.items()}
        self._sim.make_rng = lambda: self.np_random
        self.model = self._sim.get_model(0)
        self.data = mujoco.MjData(self.model)
        self.nominal_model = task.model  # Without the episode's randomisation.
        # The dry run took one step, and `control` may have stepped too.
        self.dt = float(self.model.opt.timestep * self._sim.physics_steps)

    def mark_as_training(self) -> None:
        """Set `sim.training` for the RLlib engine, and remove `sim.steps`, which its runners do not know."""
        self._sim.training = True
        del self._sim.steps

    def save(self) -> dict[str, Array]:
        """Give what lasts from one episode to the next."""
        lasting = {f"persistent/{name}": array.copy() for name, array in self._sim.persistent.items()}
        return lasting | {"own": self._own.save(self._sim.arrays())}

    def restore(self, saved: Mapping[str, Array], twin: Callable[[], OwnState]) -> None:
        self._sim.restore_persistent(saved)
        self._own.restore(saved["own"], twin, self._sim.arrays())
        self._own.renew_setup(self._sim.arrays())

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Start an episode. `options` may give the `state` from which an episode diverged."""
        super().reset(seed=seed)
        self._steps = 0
        if seed is not None and not self._sim.training:  # The episode then depends on its seed alone.
            self._sim.clear_persistent()
            self._own.revert(classes=False)
            self._runner.model_watch.check()
        self._runner.start_episodes(np.zeros(1, int), self.np_random)
        if options and not self._sim.restore({name: array[None] for name, array in options["state"].items()}):
            raise InputError("The task has changed, and the episode's state no longer fits.")
        self._sim.get_model(0, self.model)
        return self._observe(), {}

    def command(self) -> Any:
        return self._sim.memory.get("command", [None])[0]

    def add_velocity(self, change: Any) -> None:
        self._sim.qvel[0] += change

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        reward, terminated, metrics = self._runner.advance(np.asarray(action)[None])
        instability.cause = self._runner.unstable.get(0)
        self._steps += 1
        info = {name: float(np.ravel(values)[0]) for name, values in metrics.items()}
        return self._observe(), float(reward[0]), bool(terminated[0]), self._steps >= self.task.max_steps, info

    def _observe(self) -> Any:
        if self.held_command is not None:
            self._sim.memory["command"][0] = self.held_command
        mujoco.mj_forward(self.model, self._sim.get_data(0, self.data))
        return self._first(self.task.observe(self._sim))

    def _first(self, batch: Any, path: tuple[str, ...] = ()) -> Any:
        """Take the one simulation's observation from a batch, and add the noise that the actor gets."""
        if isinstance(batch, Mapping):
            return {key: self._first(part, (*path, key)) for key, part in batch.items()}
        array = np.array(batch[0])
        array = array if array.dtype == np.uint8 and array.ndim > 1 else array.astype(np.float64)
        if path in self._noise:
            array = array + self._noise[path] * self.np_random.uniform(-1, 1, array.shape)
        return array
