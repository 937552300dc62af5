"""Serves physics=native: the task's compiled code calls back to MuJoCo's C library, on the trial's cores."""

import math
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from mujoco.batch import MODEL_FIELDS, Batch, SimulationError

from longrein_base.arrays import Array
from longrein_training import process
from longrein_training.envs.mjx.slim_data import OVERFLOW, STATE_FIELDS, Fields, UnsupportedError
from longrein_training.envs.mujoco.runner import INSTABILITIES
from longrein_training.health.rule import instability

Sizes = Mapping[str, int]  # The size of each field. The fields lie side by side in a row.
# MuJoCo derives these from masses and poses. When those change, MJX and Warp leave them as they were.
_KEPT_BY_MJX = ("body_invweight0", "dof_invweight0", "tendon_invweight0", "tendon_length0", "eq_data", "actuator_acc0")


class NativeSimulator:
    """Steps MuJoCo's batches. Each call brings the whole state, so a checkpoint needs only the task's."""

    def __init__(self, model: mujoco.MjModel, threads: int) -> None:
        self._model, self._threads = model, threads
        self._batches: dict[object, tuple[Batch, Array | None]] = {}  # Each with the model changes that it holds.
        self._lock = threading.Lock()  # XLA may run two callbacks at once.
        process.stop_mujoco_timers()
        instability.watch_mujoco()

    def advance(self, data: Fields, model_changes: Fields, substeps: int) -> Fields:
        if unknown := [name for name in model_changes if name not in MODEL_FIELDS]:
            raise UnsupportedError(f"varies model.{unknown[0]}")
        # Each array that crosses costs tens of microseconds, so the fields cross as one.
        results = {name: array for name, array in data.items() if array.size and name != OVERFLOW}
        state = {name: array for name, array in results.items() if name in STATE_FIELDS}
        state_row, model_row = _row(state), _row(model_changes)
        run = partial(self._run, _sizes(state), _sizes(model_changes), _sizes(results), substeps)
        like = jax.ShapeDtypeStruct((sum(_sizes(results).values()),), state_row.dtype)
        row = _call_on_host(run, like, state_row, model_row)
        return {
            name: row[columns].reshape(data[name].shape).astype(data[name].dtype)
            for name, columns in _columns(_sizes(results))
        }

    def close(self) -> None:
        """Free the batches, which ends their threads."""
        with self._lock:
            self._batches.clear()

    def _run(
        self, state: Sizes, changes: Sizes, results: Sizes, substeps: int, state_rows: Array, model_rows: Array
    ) -> Array:
        """Step the simulations on the host. Each `vmap` around the call has added a leading axis."""
        axes = np.broadcast_shapes(state_rows.shape[:-1], model_rows.shape[:-1])
        count = math.prod(axes)
        state_rows, model_rows = (
            np.broadcast_to(np.asarray(rows), (*axes, rows.shape[-1])).reshape(count, -1)
            for rows in (state_rows, model_rows)
        )
        with self._lock:
            batch = self._batch(changes, model_rows)
            outputs = [batch.bind(name).reshape(count, -1) for name in results]
            for name, columns in _columns(state):
                _write(batch.bind(name), state_rows[:, columns])
            batch.warning[:] = 0
            with suppress(SimulationError):  # `status` says which simulations failed.
                if substeps:
                    batch.step(nstep=substeps)
                else:
                    batch.forward()
            rows = np.concatenate(outputs, 1, dtype=state_rows.dtype)
            # MuJoCo resets an unstable simulation, which would hide it from the health rule.
            rows[batch.warning[:, list(INSTABILITIES), 1].any(1) | (batch.status != 0)] = np.nan
        return rows.reshape(*axes, -1)

    def _batch(self, changes: Sizes, model_rows: Array) -> Batch:
        key = len(model_rows), tuple(changes)
        batch, held = self._batches.get(key) or (Batch(self._model, key[0], min(self._threads, key[0])), None)
        if changes and not (held is not None and np.array_equal(held, model_rows)):
            held = model_rows.copy()
            for name, columns in _columns(changes):
                _write(batch.expand(name), held[:, columns])
            kept = {name: np.copy(batch.expand(name)) for name in (*_KEPT_BY_MJX, *changes)}
            batch.set_const()  # Without it, MuJoCo ignores some changes, such as the mass of a free body.
            for name, values in kept.items():
                batch.expand(name)[...] = values
        self._batches[key] = batch, held
        return batch


def _call_on_host(function: Callable[..., Array], like: jax.ShapeDtypeStruct, *arrays: jax.Array) -> jax.Array:
    """Call a NumPy function from compiled code.

    On a CPU, `pure_callback` can wait for ever: it has XLA's pool copy large arguments, while it holds a thread.
    """
    device = jax.config.values["jax_default_device"] or jax.default_backend()  # A device, or a platform's name.
    if getattr(device, "platform", device) != "cpu":
        return jax.pure_callback(function, like, *arrays, vmap_method="expand_dims")

    def in_place(_: object, result: object, *buffers: object) -> None:
        np.asarray(result)[...] = function(*map(np.asarray, buffers))

    return buffer_callback(in_place, like, vmap_method="expand_dims")(*arrays)


def _row(fields: Fields) -> jax.Array:
    return jnp.concatenate([jnp.zeros(0), *(jnp.ravel(jnp.asarray(value, float)) for value in fields.values())])


def _sizes(fields: Fields) -> Sizes:
    return {name: np.size(value) for name, value in fields.items()}


def _columns(sizes: Sizes) -> Iterator[tuple[str, slice]]:
    start = 0
    for name, size in sizes.items():
        yield name, slice(start, start + size)
        start += size


def _write(target: Array, rows: Array) -> None:
    target[...] = rows.reshape(target.shape)
