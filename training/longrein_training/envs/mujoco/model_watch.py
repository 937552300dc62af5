"""Refuses writes to a task's `model`, which the simulations have copied and would never see."""

from operator import attrgetter

import mujoco
import numpy as np
from mujoco.batch import MODEL_FIELDS

from longrein_base.errors import InputError
from longrein_training.envs.tasks.task import MujocoTask

_FEWEST_STEPS_BETWEEN = 7
_BYTES_PER_STEP = 2**12  # Comparing so many costs next to nothing beside one simulation's step.


class ModelWatch:
    """Compares the model's binary form with the one that it had at first."""

    def __init__(self, task: MujocoTask, count: int) -> None:
        self._task, self._model = task, task.model
        self._first = self._binary()
        self._steps_between = max(_FEWEST_STEPS_BETWEEN, len(self._first) // (_BYTES_PER_STEP * count))
        self._steps = 0

    def check_if_due(self) -> None:
        """Check at the first step and then every few, the more rarely the larger the model is."""
        if self._steps % self._steps_between == 0:
            self.check()
        self._steps += 1

    def check(self) -> None:
        if self._task.model is not self._model:
            raise self._refusal("replaces self.model", None)
        now = self._binary()
        if now != self._first:
            if field := self._changed_field():
                raise self._refusal(f"writes to self.model.{field}", field)
            self._first = now  # Only `vis` or `stat` has changed, which the physics does not read.

    def _binary(self) -> bytearray:
        binary = bytearray(mujoco.mj_sizeModel(self._model))
        mujoco.mj_saveModel(self._model, None, np.frombuffer(binary, np.uint8))
        return binary

    def _changed_field(self) -> str | None:
        first = mujoco.MjModel.from_binary_path("first.mjb", {"first.mjb": bytes(self._first)})
        options = sorted(name for name in MODEL_FIELDS if name.startswith("opt."))
        arrays = [name for name in dir(first) if name[0] != "_" and isinstance(getattr(first, name), np.ndarray)]
        for name in options + arrays:
            before, now = (np.asarray(attrgetter(name)(model)) for model in (first, self._model))
            if before.tobytes() != now.tobytes():
                return name
        return None

    def _refusal(self, deed: str, field: str | None) -> InputError:
        if field in MODEL_FIELDS:
            way = f'Write sim.expand("{field}")[ids] instead, which has a value for each simulation.'
        else:
            way = (
                "All simulations share it, so build every variant into the model in __init__, and choose one with "
                'sim.qpos or sim.expand, as in sim.expand("geom_pos")[ids] or sim.expand("geom_dataid")[ids].'
            )
        task = type(self._task).__name__
        return InputError(f"{task} {deed} after __init__, which the simulations would never see. {way}")
