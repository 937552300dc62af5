"""Fills MuJoCo's delay lines at an episode's start. MuJoCo leaves zeros there, toward which a servo would jerk."""

from typing import Any

import numpy as np
from mujoco.batch import Batch

from longrein_base.arrays import Array


class DelayLines:
    """Fills the delay lines of actuators and sensors.

    In `history`, a line is a free slot, a cursor, a time for each sample, and then the samples. An actuator's
    free slot is 1 while its line waits for the first action, so a checkpoint holds that too.
    """

    def __init__(self, sim: Batch) -> None:
        model, self._sim = sim.model, sim
        self._history, self._ctrl = Batch.bind(sim, "history"), Batch.bind(sim, "ctrl")
        self._slots, self._samples, self._controls = _columns(
            model.actuator_historyadr, model.actuator_history, model.actuator_ctrladr, model.actuator_ctrlnum
        )
        _, self._readings, self._sensors = _columns(
            model.sensor_historyadr, model.sensor_history, model.sensor_adr, model.sensor_dim
        )
        self._each_slot = np.unique(self._slots)

    def mark_unset(self, ids: Any) -> None:
        """Make each zero of `ctrl` a negative one, so that a zero which the task then writes can be told from it."""
        self._ctrl[ids] = np.where(self._ctrl[ids] == 0, -0.0, self._ctrl[ids])

    def start(self, ids: Array) -> None:
        """Fill the lines from the reset's `ctrl` and sensors. Samples that the task has written itself stay."""
        history, ctrl = self._history[ids], self._ctrl[ids]
        is_unset, is_empty = (ctrl == 0) & np.signbit(ctrl), history[:, self._samples] == 0
        ctrl[is_unset] = 0
        history[:, self._samples] = np.where(is_empty, ctrl[:, self._controls], history[:, self._samples])
        history[:, self._slots] = is_empty & is_unset[:, self._controls]
        self._history[ids], self._ctrl[ids] = history, ctrl
        if self._readings.size:
            delays, readings = Batch.expand(self._sim, "sensor_delay"), Batch.bind(self._sim, "sensordata")
            kept, delays[ids] = delays[ids], 0
            self._sim.forward(ids)
            history[:, self._readings] = readings[ids][:, self._sensors]
            self._history[ids], delays[ids] = history, kept

    def take_first_action(self) -> None:
        """Fill the lines that wait for their first action with the current `ctrl`."""
        slots = self._history.take(self._each_slot, 1)
        if np.count_nonzero(slots):
            ids = np.flatnonzero(slots.any(1))
            history = self._history[ids]
            first = self._ctrl[ids][:, self._controls]
            history[:, self._samples] = np.where(history[:, self._slots], first, history[:, self._samples])
            history[:, self._each_slot] = 0
            self._history[ids] = history


def _columns(starts: Array, forms: Array, sources: Array, widths: Array) -> Array:
    """Give, for each value of each sample: its line's free slot, its own column, and the column that it comes from."""
    rows = [
        (start, start + 2 + count + index, source + index % width)
        for start, count, source, width in zip(starts, forms[:, 0], sources, widths, strict=True)
        if start >= 0
        for index in range(count * width)
    ]
    return np.array(rows, int).reshape(-1, 3).T
