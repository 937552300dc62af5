"""Serves physics=warp through MJX. Warp's scratch space, which pools all simulations' contacts, lives for one call."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import warp
from mujoco.mjx import forward, make_data, put_model, step
from mujoco.mjx.third_party.mujoco_warp import OverflowType

from longrein_base.errors import LongreinError
from longrein_training import process
from longrein_training.envs.mjx.slim_data import OVERFLOW, STATE_FIELDS, Fields, Room

_DEFAULT_CONTACTS = 48  # Warp's default for each simulation, where the task asks for no number.
_MOST_CONTACTS = 128  # For each simulation. No task of Playground's asks for more.
_CONTACTS_ALONE = 1024  # For a simulation that has no others to borrow from.
USUAL_NUM_ENVS = 8192  # Users' tasks copy their contact limits from Playground's, which are for this many.
_MOST_DOUBLINGS = 12
_OVERFLOWS = {
    Room.FIXED: OverflowType.HFIELD | OverflowType.EPA_HORIZON | OverflowType.TACTILE,
    Room.CONTACTS: OverflowType.BROADPHASE | OverflowType.NARROWPHASE | OverflowType.CCD,
    Room.CONSTRAINTS: OverflowType.NEFC | OverflowType.NJMAX_NNZ,
    Room.SENSOR_MATCHES: OverflowType.CONTACT_MATCH,
}


def contact_limits(asked: Mapping[str, int], asked_for: int, count: int, most: int = _MOST_CONTACTS) -> dict[str, int]:
    """Scale the contact limits to `count` simulations, where the task's were chosen for `asked_for`.

    A pool for many can count on few being busy at once, so it does not shrink in proportion.
    """
    limits = {"naconmax": _DEFAULT_CONTACTS * asked_for, **asked}
    for name in {"naconmax", "naccdmax"} & limits.keys():
        limits[name] = max(-(-limits[name] * count // asked_for), min(limits[name], most * count))
    return limits


def limits_for_one(asked: Mapping[str, int]) -> dict[str, int]:
    """Give the limits for a single simulation, as in evaluation, where the task's are for a pool of thousands."""
    return contact_limits(asked, USUAL_NUM_ENVS, 1, most=_CONTACTS_ALONE)


class WarpSimulator:
    def __init__(self, model: mujoco.MjModel, limits: Mapping[str, int]) -> None:
        process.quiet_warp()
        self._model = with_wide_masks(put_model(model, impl="warp")).tree_replace({"opt._impl.warn_overflow": 0})
        self._mj_model, self._doublings = model, 0
        self._scratch = jax.device_get(make_data(model, impl="warp", **limits))

    def make_room(self, lacking: Room) -> None:
        """Double the limits that were too low. JAX forgets all its programs, since theirs are the old limits."""
        if self._doublings == _MOST_DOUBLINGS:
            raise LongreinError(f"Warp lacks room for {lacking.name} however much it gets. Use physics=jax or native.")
        self._doublings += 1
        old = self._scratch._impl
        contacts, constraints = (2 if kind in lacking else 1 for kind in (Room.CONTACTS, Room.CONSTRAINTS))
        limits = {"naconmax": old.naconmax * contacts, "naccdmax": old.naccdmax * contacts}
        limits["njmax"] = old.njmax * constraints
        limits = {name: max(limit, 1) for name, limit in limits.items()}
        self._scratch = jax.device_get(make_data(self._mj_model, impl="warp", **limits))
        if Room.SENSOR_MATCHES in lacking:
            matches = 2 * self._model.opt._impl.contact_sensor_maxmatch
            self._model = self._model.tree_replace({"opt._impl.contact_sensor_maxmatch": matches})
        jax.clear_caches()

    def advance(self, data: Fields, model_changes: Fields, substeps: int) -> Fields:
        model = self._model.tree_replace(model_changes)
        whole = jax.tree.map(_filled, self._scratch).replace(**{name: data[name] for name in STATE_FIELDS})
        if substeps:
            whole, _ = jax.lax.scan(lambda whole, _: (step(model, whole), None), whole, length=substeps)
        else:
            whole = forward(model, whole)
        lacking = sum(int(room) * (whole._impl.overflow & int(flags) != 0) for room, flags in _OVERFLOWS.items())
        results = {name: getattr(whole, name).astype(data[name].dtype) for name in data if name != OVERFLOW}
        return results | {OVERFLOW: data[OVERFLOW] | lacking}


def has_cuda() -> bool:
    """Tell whether Warp can use a GPU. It may need a newer driver than JAX does."""
    process.quiet_warp()
    return warp.is_cuda_available()


def with_wide_masks(model: Any) -> Any:
    """Make large masks int64. A contact sensor sets bit 42 of one, and JAX refuses so large a Python int."""
    masks = {name: mask for name, mask in vars(model._impl).items() if isinstance(mask, int) and mask >= 2**31}
    return model.tree_replace({f"_impl.{name}": np.int64(mask) for name, mask in masks.items()})


def _filled(array: Any) -> jax.Array:
    """Rebuild a uniform array by a fill. As constants, the pools would add hundreds of megabytes to the program."""
    is_uniform = array.size and np.all(array == array.flat[0])
    return jnp.full(array.shape, array.flat[0]) if is_uniform else jnp.asarray(array)
