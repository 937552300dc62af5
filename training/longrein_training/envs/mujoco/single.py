"""Presents one simulation of a MujocoTask as a Gymnasium environment, for checks and evaluation."""

from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import mujoco
import numpy as np

from longrein_base.arrays import Array
from longrein_base.errors import InputError
from longrein_training.envs.held_command import HeldCommand
from longrein_training.envs.mujoco.noise import check_noise, half_widths
from longrein_training.envs.mujoco.runner import TaskRunner
from longrein_training.envs.own_state import OwnState
from longrein_training.envs.spaces import arrays_of
from longrein_training.envs.tasks.task import MujocoTask
from longrein_training.health.rule import instability
from longrein_training.user_code import user_code


class TaskEnv(gymnasium.Env[Any, Any]):
    """Runs one simulation of a task. Its `model` and `data` follow that simulation, from their first use on."""

    def __init__(self, task: MujocoTask) -> None:
        self.task, self._steps, self.held_command = task, 0, HeldCommand()
        self._has_ended = False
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
        self._copies: tuple[mujoco.MjModel, mujoco.MjData] | None = None
        self.nominal_model = task.model  # Without the episode's randomisation.
        # The dry run took one step, and `control` may have stepped too.
        self.dt = float(self._sim.get_model(0).opt.timestep * self._sim.physics_steps)

    @property
    def model(self) -> mujoco.MjModel:
        return self._followers()[0]

    @property
    def data(self) -> mujoco.MjData:
        return self._followers()[1]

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
        if self._has_ended:
            self._runner.end_episodes(np.zeros(1, int))
        self._steps, self._has_ended = 0, False
        if seed is not None and not self._sim.training:  # The episode then depends on its seed alone.
            self._sim.clear_persistent()
            self._own.revert(classes=False)
            self._runner.model_watch.check()
        self._runner.start_episodes(np.zeros(1, int), self.np_random)
        if options and not self._sim.restore({name: array[None] for name, array in options["state"].items()}):
            raise InputError("The task has changed, and the episode's state no longer fits.")
        return self._observe(), {}

    def command(self) -> Any:
        return self._sim.memory.get("command", [None])[0]

    def add_velocity(self, change: Any) -> None:
        self._sim.qvel[0] += change

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        reward, terminated, metrics = self._runner.advance(np.asarray(action)[None])
        self._steps += 1
        info = {name: float(np.asarray(values).item()) for name, values in metrics.items()}
        observation = self._observe()
        instability.cause = self._runner.unstable.get(0)  # Last, so that a warning from the copies does not count.
        truncated = bool(self._runner.truncated[0]) or self._steps >= self.task.max_steps
        self._has_ended = (terminated[0] or truncated) and not self._runner.unstable
        return observation, float(reward[0]), bool(terminated[0]), truncated, info

    def _followers(self) -> tuple[mujoco.MjModel, mujoco.MjData]:
        """Make the copies only when they are asked for, since keeping them up to date slows each step."""
        if not self._copies:
            model = self._sim.get_model(0)
            self._copies = model, mujoco.MjData(model)
            self._update(*self._copies)
        return self._copies

    def _update(self, model: mujoco.MjModel, data: mujoco.MjData) -> None:
        mujoco.mj_forward(self._sim.get_model(0, model), self._sim.get_data(0, data))

    def _observe(self) -> Any:
        if self._copies:
            self._update(*self._copies)
        if self.held_command.is_active:
            command = self._sim.memory["command"][0]
            command[:] = self.held_command.replace(command)
        return self._first(self.task.observe(self._sim))

    def _first(self, batch: Any, path: tuple[str, ...] = ()) -> Any:
        """Take the one simulation's observation from a batch, and add the noise that the actor gets."""
        if not isinstance(batch, np.ndarray) and isinstance(batch, Mapping):  # The first is quicker to test for.
            return {key: self._first(part, (*path, key)) for key, part in batch.items()}
        array = np.asarray(batch[0])
        array = array.astype(np.uint8 if array.ndim > 1 and array.dtype == np.uint8 else np.float64)
        if path in self._noise:
            array = array + self._noise[path] * self.np_random.uniform(-1.0, 1.0, array.shape)
        return array
