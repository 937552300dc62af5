"""Refusing writes to a task's `model`, which the simulations have copied and would never see."""

import ctypes
from operator import attrgetter

import numpy as np
from mujoco.batch import MODEL_FIELDS

from longrein_base.arrays import Array
from longrein_base.errors import InputError
from longrein_training.envs.tasks.task import MujocoTask

_OPTIONS = sorted(name for name in MODEL_FIELDS if name.startswith("opt."))
_ALIGNMENT = 64  # Of the arrays in a model's buffer.
_LARGE_BYTES = 2**16
_BYTES_PER_STEP = 2**12  # Of the large arrays, for each step of one simulation.


class ModelWatch:
    """Compares the options and the small arrays at every step, and large assets as often as costs next to nothing."""

    def __init__(self, task: MujocoTask) -> None:
        self._task, self._model = task, task.model
        names = [name for name in dir(task.model) if not name.startswith("_")]
        values = {name: attrgetter(name)(task.model) for name in (*_OPTIONS, *names)}
        self._numbers = {name: values[name] for name in _OPTIONS if not isinstance(values[name], np.ndarray)}
        self._read_numbers = attrgetter(*(name.removeprefix("opt.") for name in self._numbers))
        self._arrays = {name: one for name, one in values.items() if isinstance(one, np.ndarray) and one.size}
        self._first = {name: array.tobytes() for name, array in self._arrays.items()}
        self._large = [name for name, array in self._arrays.items() if array.nbytes > _LARGE_BYTES]
        small = [array for array in self._arrays.values() if array.nbytes <= _LARGE_BYTES]
        self._spans = [(start, ctypes.string_at(start, end - start)) for start, end in _spans(small)]
        self._steps_between = sum(len(self._first[name]) for name in self._large) // _BYTES_PER_STEP
        self._steps = 0

    def check(self, steps: int | None = None) -> None:
        """Check after so many steps of single simulations. Without `steps`, compare everything."""
        is_same = self._task.model is self._model and self._read_numbers(self._model.opt) == (*self._numbers.values(),)
        is_same = is_same and all(ctypes.string_at(start, len(data)) == data for start, data in self._spans)
        self._steps += steps or 0
        if is_same and (steps is None or self._steps >= self._steps_between):
            is_same, self._steps = not any(map(self._has_changed, self._large)), 0
        if not is_same:
            self._refuse()

    def _has_changed(self, name: str) -> bool:
        return self._arrays[name].tobytes() != self._first[name]

    def _refuse(self) -> None:
        task = type(self._task).__name__
        changed = [name for name, first in self._numbers.items() if attrgetter(name)(self._model) != first]
        changed += filter(self._has_changed, self._arrays)
        what = f"writes to self.model.{changed[0]}" if changed else "replaces self.model"
        if changed and changed[0] in MODEL_FIELDS:
            way = f'Write sim.expand("{changed[0]}")[ids] instead, which has a value for each simulation.'
        else:
            way = (
                "All simulations share it, so build every variant into the model in __init__, and choose one with "
                'sim.qpos or sim.expand, as in sim.expand("geom_pos")[ids] or sim.expand("geom_dataid")[ids].'
            )
        raise InputError(f"{task} {what} after __init__, which the simulations would never see. {way}")


def _spans(arrays: list[Array]) -> list[list[int]]:
    """Join arrays that are neighbours in memory, since comparing hundreds one by one would slow a small task."""
    spans: list[list[int]] = []
    for start, size in sorted((array.ctypes.data, array.nbytes) for array in arrays):
        if spans and 0 <= start - spans[-1][1] < _ALIGNMENT:
            spans[-1][1] = start + size
        else:
            spans.append([start, start + size])
    return spans
