"""A task's simulations: a `mujoco.batch.Batch` that knows everything which must be saved."""

import copy
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from numbers import Real
from operator import attrgetter
from typing import Any

import mujoco
import numpy as np
from gymnasium import spaces
from mujoco.batch import Batch, SimulationError

from longrein_base.arrays import Array
from longrein_base.errors import InputError, did_you_mean
from longrein_training.envs.mujoco.check import check_task
from longrein_training.envs.mujoco.model_watch import ModelWatch
from longrein_training.envs.tasks.delay_lines import DelayLines
from longrein_training.envs.tasks.task import MujocoTask
from longrein_training.health.rule import UNSTABLE, instability
from longrein_training.metrics import REWARD_PREFIX

# A step computes these only for sensors. In a Batch they would hold zeros or another simulation's values.
_NOT_COMPUTED = {"cacc", "cfrc_int", "qfrc_inverse", "subtree_angmom", "subtree_linvel"}
INSTABILITIES = {
    mujoco.mjtWarning.mjWARN_BADQPOS.value: "QPOS",
    mujoco.mjtWarning.mjWARN_BADQVEL.value: "QVEL",
    mujoco.mjtWarning.mjWARN_BADQACC.value: "QACC",
    mujoco.mjtWarning.mjWARN_BADCTRL.value: "CTRL",
}
_SLEEP, _IPC = mujoco.mjtEnableBit.mjENBL_SLEEP.value, mujoco.mjtEnableBit.mjENBL_IPC.value


def _zeros(shapes: Mapping[str, tuple[int, ...]], count: int) -> dict[str, Array]:
    return {name: np.zeros((count, *shape)) for name, shape in shapes.items()}


class Simulations(Batch):
    persistent: Any = None  # Hides the Batch's property of that name, which the task's `contact_forces` tells.

    def __init__(self, task: MujocoTask, count: int, threads: int, training: bool = False) -> None:
        check_task(task)
        model, warnings = task.model, []
        if model.opt.enableflags & _IPC:
            raise InputError("The model enables MuJoCo's IPC, whose state no checkpoint can hold. Turn that flag off.")
        if model.opt.enableflags & _SLEEP:
            model = copy.copy(model)
            model.opt.enableflags &= ~_SLEEP
            warnings.append("the model's sleep flag is turned off, as no checkpoint can hold which bodies are asleep.")
        instability.watch_mujoco()
        super().__init__(model, count, threads, persistent=task.contact_forces)
        self.unstable: dict[int, str] = {}  # The cause, for each simulation that the last `advance` lost.
        self.memory, self.persistent = _zeros(task.memory, count), _zeros(task.persistent, count)
        self.training, self.steps = training, 0
        self.make_rng: Callable[[], np.random.Generator] = partial(np.random.default_rng, 0)
        self._task = task
        self.physics_steps = 0  # In the last `advance`.
        self._is_users = not type(task).__module__.startswith(__package__)
        self.model_watch = ModelWatch(task)
        self._delay_lines = DelayLines(self) if model.nhistory else None
        self._metric_names: set[str] = set()  # Those that have been checked.
        self.warnings: list[str] = warnings
        # The derived fields that the task reads. They lag the state by a substep, so a restore cannot compute them,
        # and the Batch's own arrays cannot be written. The task therefore reads copies.
        self._derived: dict[str, Array] = {}
        self._outputs: dict[str, Array] = {}
        self._randomized: dict[str, Array] = {}
        if task.contact_forces:
            self._derived["cfrc_ext"] = np.zeros((count, task.model.nbody, 6))
            self._scratch = mujoco.MjData(task.model)
            self._contacts, self._pushes = super().bind("ncon"), super().bind("xfrc_applied")

    @cached_property
    def rng(self) -> np.random.Generator:
        """Made on its first use in each step, as most tasks have none."""
        return self.make_rng()

    @cached_property
    def steps(self) -> int:
        """Reached only where the value has been deleted."""
        raise InputError("The task reads sim.steps, which the runners of engine=rllib do not know. Use engine=jax.")

    def bind(self, name: str) -> Array:
        if name in self._derived:
            array = self._derived[name]
        elif name == "cfrc_ext":
            raise InputError("Set `contact_forces = True` on the task to read sim.cfrc_ext.")
        elif name in _NOT_COMPUTED:
            raise InputError(f"A step does not compute sim.{name}. Add a sensor for it and read sim.sensordata.")
        elif not (array := super().bind(name)).flags.writeable:
            self.forward()  # A field is zero until the first call after it is bound.
            self._outputs[name] = array
            self._derived[name] = array = array.copy()
        self.__dict__[name] = array  # Later reads of `sim.name` skip the lookup.
        return array

    def expand(self, name: str) -> Array:
        self._randomized[name] = super().expand(name)
        return self._randomized[name]

    def reset(self, ids: Any = None, *args: Any, **kwargs: Any) -> None:
        super().reset(ids, *args, **kwargs)
        if self._delay_lines:
            self._delay_lines.mark_unset(slice(None) if ids is None else ids)

    def step(self, ids: Any = None, nstep: int = 1, *args: Any, **kwargs: Any) -> None:
        """A task's `control` may call this too."""
        if self._delay_lines:
            self._delay_lines.take_first_action()
        self.physics_steps += nstep
        super().step(ids, nstep, *args, **kwargs)

    def start_episodes(self, ids: Array, rng: np.random.Generator) -> None:
        self.reset(ids, stage=mujoco.mjtStage.mjSTAGE_NONE.value)
        for array in self.memory.values():
            array[ids] = 0
        self._task.reset(self, ids, rng)
        if self._randomized:
            self.set_const(ids)
        if self._delay_lines:
            self._delay_lines.start(ids)
        if self._outputs:
            self.forward(ids)
            self._copy_outputs(ids)
        if self._task.contact_forces:
            self._derived["cfrc_ext"][ids] = 0

    def advance(self, action: Array) -> tuple[Array, Array, Mapping[str, Array]]:
        """Rewards, true ends and the task's metrics, with its weighted reward terms."""
        self.__dict__.pop("rng", None)
        self.physics_steps = 0
        if self._task.control(self, action) is not None:  # type: ignore[func-returns-value]
            raise InputError("control() gave a value, which nothing reads. It must write to sim.ctrl, and give None.")
        if self._is_users:
            self.model_watch.check(self.nsim)
        self.unstable = self._step_physics()
        self._copy_outputs(slice(None))
        if self._task.contact_forces:
            self._compute_contact_forces()
        self._task.after_step(self)
        reward, terms = self._task.reward(self, action), {}
        if isinstance(reward, Mapping):
            terms = self._weighted(reward)
            reward = sum(terms.values(), np.zeros(self.nsim))
        reward = np.array(reward, np.float64)
        terminated = np.array(self._task.terminated(self), bool)
        for call, result in (("reward()", reward), ("terminated()", terminated)):
            if result.shape != (self.nsim,):
                raise InputError(f"{call} gave shape {result.shape}, not one value a simulation: ({self.nsim},).")
        metrics = self._task.metrics(self)
        self._check_metrics(metrics)
        return reward, terminated, {**metrics, **terms} if terms else metrics

    def dry_run(self) -> spaces.Space[Any]:
        """Run the task once, which binds the fields that it reads, and give its observation space."""
        task = self._task
        self.start_episodes(np.arange(self.nsim), np.random.default_rng(0))
        actions = task.action_space
        self.advance(np.stack([np.clip(0, actions.low, actions.high)] * self.nsim))
        space = self._space_of(task.observe(self))
        self.model_watch.check()
        if self.models is not None:
            self.warnings.append("no checkpoint holds what sim.set_models chose, so a resume loses it. Use sim.expand.")
        self.clear_persistent()
        return space

    def clear_persistent(self) -> None:
        for array in self.persistent.values():
            array[...] = 0

    def arrays(self) -> dict[str, Array]:
        """Everything that differs between simulations, as live arrays."""
        groups = {
            "memory": self.memory,
            "persistent": self.persistent,
            "derived": self._derived,
            "model": self._randomized,
        }
        named = {f"{group}/{name}": array for group, arrays in groups.items() for name, array in arrays.items()}
        return {"state": self.state, **named}

    def model_defaults(self) -> dict[str, Array]:
        """The task's own values of the model fields that it randomises."""
        return {f"default/{name}": np.asarray(attrgetter(name)(self.model)) for name in self._randomized}

    def restore_persistent(self, saved: Mapping[str, Array]) -> None:
        for name, array in self.persistent.items():
            kept = saved.get(f"persistent/{name}", np.zeros_like(array))
            if kept.shape != array.shape:
                raise InputError(f"The task has changed since the checkpoint: its persistent {name!r} no longer fits.")
            array[...] = kept

    def restore(self, saved: Mapping[str, Array]) -> bool:
        """Gives False if the task has changed so that the episodes cannot go on. `persistent` is then still kept."""
        self.restore_persistent(saved)
        saved = {**saved, **{f"persistent/{name}": array.copy() for name, array in self.persistent.items()}}
        for key in saved:
            group, _, name = key.partition("/")
            if group == "model":
                self.expand(name)
            elif group == "derived":
                self.bind(name)
        # The task may have come to read more derived fields, as a new metric does. They follow from the state.
        unsaved = {
            f"derived/{name}": output for name, output in self._outputs.items() if f"derived/{name}" not in saved
        }
        saved |= unsaved
        if any(key not in saved or saved[key].shape != array.shape for key, array in self.arrays().items()):
            return False
        defaults = self.model_defaults()
        for name in self._randomized:  # Where the task has not written, a changed model must show through.
            values, default = saved[f"model/{name}"], defaults[f"default/{name}"]
            saved[f"model/{name}"] = np.where(values == saved.get(f"default/{name}", default), default, values)
            self._randomized[name][...] = saved[f"model/{name}"]
        if self._randomized:
            self.set_const()
        if unsaved:
            self.state[...] = saved["state"]
            self.forward()
        for key, array in self.arrays().items():
            array[...] = saved[key]
        return True

    def _weighted(self, terms: Mapping[str, Array]) -> dict[str, Array]:
        weights = self._task.reward_weights
        for name, weight in weights.items():
            if name not in terms:
                raise InputError(
                    f"reward_weights has {name!r}, and reward() has no such term.{did_you_mean(name, terms)}"
                )
            if not isinstance(weight, Real):
                raise InputError(f"reward_weights[{name!r}] is {weight!r}, not a number.")
        for name, term in terms.items():
            if np.shape(term) not in ((), (self.nsim,)):
                raise InputError(f"reward()[{name!r}] has shape {np.shape(term)}, not one value a simulation.")
        return {REWARD_PREFIX + name: np.full(self.nsim, weights.get(name, 1.0)) * terms[name] for name in terms}

    def _step_physics(self) -> dict[int, str]:
        unstable = {}
        try:
            self.step(nstep=self._task.frame_skip)
        except SimulationError as error:  # The other simulations have taken their step.
            unstable = {index: f"MuJoCo failed: {self.error(index)}" for index in error.ids.tolist()}
        if np.count_nonzero(self.warning):  # [simulation, kind, (where, count)]. MuJoCo has reset those itself.
            for kind, field in INSTABILITIES.items():
                for index in np.flatnonzero(self.warning[:, kind, 1]).tolist():
                    place = f"{field} at index {self.warning[index, kind, 0]}"
                    unstable.setdefault(index, f"{UNSTABLE}. MuJoCo: Nan, Inf or huge value in {place}.")
        return unstable

    def _check_metrics(self, metrics: object) -> None:
        if type(metrics) is dict and self._metric_names.issuperset(metrics):
            return
        expected = f"metrics(self, sim) must give a dict of arrays with one number a simulation: ({self.nsim},)"
        if not isinstance(metrics, Mapping):
            raise InputError(f"{expected}. It gave a {type(metrics).__name__}.")
        for name in metrics.keys() - self._metric_names:
            array = np.asarray(metrics[name])
            if not isinstance(name, str) or array.shape not in ((), (self.nsim,)) or array.dtype.kind not in "fiub":
                raise InputError(f"{expected}. Its {name!r} has shape {array.shape} and type {array.dtype}.")
            self._metric_names.add(name)

    def _compute_contact_forces(self) -> None:
        """A force sensor would make the Batch compute these, but at another substep than Gymnasium's."""
        forces, data, computed = self._derived["cfrc_ext"], self._scratch, self._scratch.cfrc_ext
        forces[:] = 0
        # This loop has one thread, so it passes over a robot in flight, which nothing touches, pushes or holds.
        for index in np.flatnonzero((self._contacts > 0) | self._pushes.any((1, 2)) | (self.model.neq > 0)).tolist():
            mujoco.mj_rnePostConstraint(self.model, self.get_data(index, data))
            forces[index] = computed

    def _copy_outputs(self, ids: Array | slice) -> None:
        for name, output in self._outputs.items():
            self._derived[name][ids] = output[ids]

    def _space_of(self, observation: Any) -> spaces.Space[Any]:
        if isinstance(observation, Mapping):
            return spaces.Dict({key: self._space_of(part) for key, part in observation.items()})
        shape = np.shape(observation)
        if shape[:1] != (self.nsim,):
            raise InputError(f"observe() gave shape {shape}, not one row a simulation: ({self.nsim}, ...).")
        if len(shape) > 2 and np.asarray(observation).dtype == np.uint8:
            return spaces.Box(0, 255, shape[1:], np.uint8)
        return spaces.Box(-np.inf, np.inf, shape[1:], np.float64)
