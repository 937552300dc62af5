"""The simulations that a task is given, which keep track of everything that a checkpoint must hold."""

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from operator import attrgetter
from typing import Any

import mujoco
import numpy as np

from longrein_base.arrays import Array
from longrein_base.errors import InputError
from longrein_training.envs.mujoco.delay_lines import DelayLines
from longrein_training.envs.tasks.simulations import Simulations
from longrein_training.envs.tasks.task import MujocoTask

# A step computes these only for sensors. In a Batch they would hold zeros or another simulation's values.
NOT_COMPUTED = {"cacc", "cfrc_int", "qfrc_inverse", "subtree_angmom", "subtree_linvel"}


class TrackedSimulations(Simulations):
    """Notes which derived fields the task reads, and which model fields it randomises.

    Derived fields lag the state by a substep, so a restore cannot compute them, and the Batch's own arrays cannot be
    written. The task therefore reads copies.
    """

    persistent: Any = None  # This hides the Batch's read-only property of the same name.

    def __init__(self, task: MujocoTask, model: mujoco.MjModel, count: int, threads: int, training: bool) -> None:
        super().__init__(model, count, threads, persistent=task.contact_forces)
        self.memory = {name: np.zeros((count, *shape)) for name, shape in task.memory.items()}
        self.persistent = {name: np.zeros((count, *shape)) for name, shape in task.persistent.items()}
        self.training, self.steps = training, 0
        self.physics_steps = 0  # Since `begin_step`.
        self.make_rng: Callable[[], np.random.Generator] = partial(np.random.default_rng, 0)
        self._delay_lines = DelayLines(self) if model.nhistory else None
        self._outputs: dict[str, Array] = {}  # The Batch's own arrays of the derived fields.
        self._derived: dict[str, Array] = {}  # The task's copies of them.
        self._randomized: dict[str, Array] = {}
        self._has_contact_forces = task.contact_forces
        if task.contact_forces:
            self._derived["cfrc_ext"] = np.zeros((count, model.nbody, 6))
            self._scratch = mujoco.MjData(model)
            self._contacts, self._pushes = super().bind("ncon"), super().bind("xfrc_applied")

    @cached_property
    def rng(self) -> np.random.Generator:
        """Make the generator on its first use in each step, since most tasks never use it."""
        return self.make_rng()

    @cached_property
    def steps(self) -> int:  # type: ignore[override]
        """Refuse to give the steps. The instance's own value hides this, unless the RLlib engine has deleted it."""
        raise InputError("The task reads sim.steps, which the runners of engine=rllib do not know. Use engine=jax.")

    def bind(self, name: str) -> Array:
        if name in self._derived:
            array = self._derived[name]
        elif name == "cfrc_ext":
            raise InputError("Set `contact_forces = True` on the task to read sim.cfrc_ext.")
        elif name in NOT_COMPUTED:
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
        """Step the physics. A task's `control` may call this too."""
        if self._delay_lines:
            self._delay_lines.take_first_action()
        self.__dict__["physics_steps"] += nstep  # The Batch's `__setattr__` is slow.
        super().step(ids, nstep, *args, **kwargs)

    def begin_step(self) -> None:
        """Drop the last step's generator, and count the physics steps from zero."""
        self.__dict__.pop("rng", None)
        self.__dict__["physics_steps"] = 0

    def finish_step(self) -> None:
        """Bring the task's copies of the derived fields up to date."""
        for name, output in self._outputs.items():
            self._derived[name][...] = output
        if self._has_contact_forces:
            self._compute_contact_forces()

    def begin_reset(self, ids: Array) -> None:
        """Put these simulations in the model's default state, and zero their memory."""
        self.reset(ids, stage=mujoco.mjtStage.mjSTAGE_NONE.value)
        for array in self.memory.values():
            array[ids] = 0

    def finish_reset(self, ids: Array) -> None:
        """Compute all that follows from what the task's `reset` has written."""
        if self._randomized:
            self.set_const(ids)
        if self._delay_lines:
            self._delay_lines.start(ids)
        if self._outputs:
            self.forward(ids)
        for name, output in self._outputs.items():
            self._derived[name][ids] = output[ids]
        if self._has_contact_forces:
            self._derived["cfrc_ext"][ids] = 0

    def clear_persistent(self) -> None:
        for array in self.persistent.values():
            array[...] = 0

    def arrays(self) -> dict[str, Array]:
        """Give everything that differs between simulations, as live arrays."""
        groups = {
            "memory": self.memory,
            "persistent": self.persistent,
            "derived": self._derived,
            "model": self._randomized,
        }
        named = {f"{group}/{name}": array for group, arrays in groups.items() for name, array in arrays.items()}
        return {"state": self.state, **named}

    def model_defaults(self) -> dict[str, Array]:
        """Give the model's own values of the fields that the task randomises."""
        return {f"default/{name}": np.asarray(attrgetter(name)(self.model)) for name in self._randomized}

    def restore_persistent(self, saved: Mapping[str, Array]) -> None:
        for name, array in self.persistent.items():
            kept = saved.get(f"persistent/{name}", np.zeros_like(array))
            if kept.shape != array.shape:
                raise InputError(f"The task has changed since the checkpoint: its persistent {name!r} no longer fits.")
            array[...] = kept

    def restore(self, saved: Mapping[str, Array]) -> bool:
        """Put a saved state in place, and tell whether its episodes can go on. `persistent` is restored either way."""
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

    def _compute_contact_forces(self) -> None:
        """Compute `cfrc_ext`. A force sensor would make the Batch do that, but at another substep than Gymnasium."""
        forces, data, computed = self._derived["cfrc_ext"], self._scratch, self._scratch.cfrc_ext
        forces[:] = 0
        # This loop has one thread, so it skips a robot in flight, which nothing touches, pushes or holds.
        has_forces = (self._contacts > 0) | self._pushes.any((1, 2)) | (self.model.neq > 0)
        for index in np.flatnonzero(has_forces).tolist():
            mujoco.mj_rnePostConstraint(self.model, self.get_data(index, data))
            forces[index] = computed
