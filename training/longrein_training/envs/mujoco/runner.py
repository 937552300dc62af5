"""Runs a task's hooks around the physics, and checks what they return."""

import copy
from collections.abc import Mapping
from numbers import Real
from typing import Any

import mujoco
import numpy as np
from gymnasium import spaces
from mujoco.batch import SimulationError

from longrein_base.arrays import Array
from longrein_base.errors import InputError, did_you_mean
from longrein_training.envs.mujoco.check import check_task
from longrein_training.envs.mujoco.model_watch import ModelWatch
from longrein_training.envs.mujoco.simulations import TrackedSimulations
from longrein_training.envs.tasks.task import MujocoTask
from longrein_training.health.rule import UNSTABLE, instability
from longrein_training.metrics import REWARD_PREFIX

INSTABILITIES = {
    mujoco.mjtWarning.mjWARN_BADQPOS.value: "QPOS",
    mujoco.mjtWarning.mjWARN_BADQVEL.value: "QVEL",
    mujoco.mjtWarning.mjWARN_BADQACC.value: "QACC",
    mujoco.mjtWarning.mjWARN_BADCTRL.value: "CTRL",
}
_SLEEP, _IPC = mujoco.mjtEnableBit.mjENBL_SLEEP.value, mujoco.mjtEnableBit.mjENBL_IPC.value


class TaskRunner:
    def __init__(self, task: MujocoTask, count: int, threads: int, training: bool = False) -> None:
        check_task(task)
        self.warnings: list[str] = []
        model = task.model
        if model.opt.enableflags & _IPC:
            raise InputError("The model enables MuJoCo's IPC, whose state no checkpoint can hold. Turn that flag off.")
        if model.opt.enableflags & _SLEEP:
            model = copy.copy(model)
            model.opt.enableflags &= ~_SLEEP
            self.warnings.append(
                "the model's sleep flag is turned off, as no checkpoint can hold which bodies are asleep."
            )
        instability.watch_mujoco()
        self.sim = TrackedSimulations(task, model, count, threads, training)
        self.model_watch = ModelWatch(task, count)
        self.unstable: dict[int, str] = {}  # The cause, for each simulation that the last `advance` lost.
        self.truncated = np.zeros(count, bool)  # What the task's `truncated` gave in the last `advance`.
        self._task, self._count = task, count
        self._has_substep = getattr(task.substep, "__func__", None) is not MujocoTask.substep
        self._checked_metrics: set[str] = set()

    def start_episodes(self, ids: Array, rng: np.random.Generator) -> None:
        self.sim.begin_reset(ids)
        self._task.reset(self.sim, ids, rng)
        self.sim.finish_reset(ids)

    def end_episodes(self, ids: Array) -> None:
        if len(ids):
            self._task.end_episodes(self.sim, ids)

    def advance(self, action: Array) -> tuple[Array, Array, Mapping[str, Array]]:
        """Take one step, and return the rewards, `terminated`, and the metrics with the weighted reward terms."""
        task, sim, count = self._task, self.sim, self._count
        sim.begin_step()
        if task.control(sim, action) is not None:  # type: ignore[func-returns-value]
            raise InputError("control() gave a value, which nothing reads. It must write to sim.ctrl, and give None.")
        self.model_watch.check_if_due()
        self.unstable = {}
        if self._has_substep:
            for _ in range(task.frame_skip):
                task.substep(sim)
                self._step_physics(1)
        else:
            self._step_physics(task.frame_skip)
        task.after_step(sim)
        reward, terms = task.reward(sim, action), {}
        if isinstance(reward, Mapping):
            terms = self._weighted(reward)
            reward = sum(terms.values(), np.zeros(count))
        reward = np.array(reward, np.float64)
        terminated = np.array(task.terminated(sim), bool)
        self.truncated = np.array(task.truncated(sim), bool)
        for hook, values in (("reward", reward), ("terminated", terminated), ("truncated", self.truncated)):
            if values.shape != (count,):
                raise InputError(f"{hook}() gave shape {values.shape}, not one value a simulation: ({count},).")
        metrics = task.metrics(sim)
        if type(metrics) is not dict or not self._checked_metrics.issuperset(metrics):
            self._check_metrics(metrics)
        return reward, terminated, {**metrics, **terms} if terms else metrics

    def dry_run(self, rng: np.random.Generator | None = None) -> spaces.Space[Any]:
        """Run the task once, which binds the fields that it reads, and return its observation space."""
        self.start_episodes(np.arange(self._count), rng or np.random.default_rng(0))
        actions = self._task.action_space
        self.advance(np.stack([np.clip(0, actions.low, actions.high)] * self._count))
        space = self._space_of(self._task.observe(self.sim))
        self.end_episodes(np.arange(self._count))
        self.model_watch.check()
        if self.sim.models is not None:
            self.warnings.append("no checkpoint holds what sim.set_models chose, so a resume loses it. Use sim.expand.")
        self.sim.clear_persistent()
        return space

    def _step_physics(self, steps: int) -> None:
        """Step the physics, and note the first cause for each simulation that fails or becomes unstable."""
        sim, unstable = self.sim, self.unstable
        try:
            sim.step(nstep=steps)
        except SimulationError as error:  # The other simulations have taken their step.
            for index in error.ids.tolist():
                unstable.setdefault(index, f"MuJoCo failed: {sim.error(index)}")
        if np.count_nonzero(sim.warning):  # [simulation, kind, (where, count)]. MuJoCo has reset those itself.
            for kind, field in INSTABILITIES.items():
                for index in np.flatnonzero(sim.warning[:, kind, 1]).tolist():
                    place = f"{field} at index {sim.warning[index, kind, 0]}"
                    unstable.setdefault(index, f"{UNSTABLE}. MuJoCo: Nan, Inf or huge value in {place}.")
        sim.finish_step()

    def _weighted(self, terms: Mapping[str, Array]) -> dict[str, Array]:
        weights = self._task.reward_weights
        for name, weight in weights.items():
            if name not in terms:
                raise InputError(
                    f"reward_weights has {name!r}, and reward() has no such term.{did_you_mean(name, terms)}"
                )
            if not isinstance(weight, (float, Real)):  # The first is quicker to test for.
                raise InputError(f"reward_weights[{name!r}] is {weight!r}, not a number.")
        weighted = np.empty((len(terms), self._count))
        for row, (name, term) in enumerate(terms.items()):
            if (shape := np.asarray(term).shape) not in ((), (self._count,)):
                raise InputError(f"reward()[{name!r}] has shape {shape}, not one value a simulation.")
            weighted[row] = term
        weighted *= np.array([weights.get(name, 1.0) for name in terms], float)[:, None]
        return dict(zip([REWARD_PREFIX + name for name in terms], weighted, strict=True))

    def _check_metrics(self, metrics: object) -> None:
        expected = f"metrics(self, sim) must give a dict of arrays with one number a simulation: ({self._count},)"
        if not isinstance(metrics, Mapping):
            raise InputError(f"{expected}. It gave a {type(metrics).__name__}.")
        for name in metrics.keys() - self._checked_metrics:
            array = np.asarray(metrics[name])
            if not isinstance(name, str) or array.shape not in ((), (self._count,)) or array.dtype.kind not in "fiub":
                raise InputError(f"{expected}. Its {name!r} has shape {array.shape} and type {array.dtype}.")
            self._checked_metrics.add(name)

    def _space_of(self, observation: Any) -> spaces.Space[Any]:
        if isinstance(observation, Mapping):
            return spaces.Dict({key: self._space_of(part) for key, part in observation.items()})
        shape = np.shape(observation)
        if shape[:1] != (self._count,):
            raise InputError(f"observe() gave shape {shape}, not one row a simulation: ({self._count}, ...).")
        if len(shape) > 2 and np.asarray(observation).dtype == np.uint8:
            return spaces.Box(0, 255, shape[1:], np.uint8)
        return spaces.Box(-np.inf, np.inf, shape[1:], np.float64)
