"""Stands in for functions of MJX, Playground and JAX while a task is traced. No other module replaces them."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import mujoco
import mujoco_playground
import numpy as np
from mujoco import mjx
from mujoco.batch import MODEL_FIELDS

from longrein_training.envs.mjx.slim_data import OVERFLOW, STATE_FIELDS, Fields, SlimData, Usage

_WARP_LIMITS = ("naconmax", "naccdmax", "njmax")


class Simulator(Protocol):
    def advance(self, data: Fields, model_changes: Fields, substeps: int) -> Fields:
        """Compute one simulation's fields after some substeps, from its state alone. With none, run `forward`."""


@dataclass(frozen=True, eq=False)
class Physics:
    """Serves a task's calls of `make_data`, `forward` and `step` with another simulator than MJX."""

    simulator: Simulator
    model: mujoco.MjModel
    derived: tuple[str, ...]  # The fields that the task gets beside the state.
    usage: Usage

    def make_data(self, model: Any, *_: object, **options: Any) -> SlimData:
        self.usage.limits |= {name: options[name] for name in _WARP_LIMITS if options.get(name) is not None}
        return SlimData(self._initial_fields() | {"qpos": jnp.asarray(model.qpos0)}, self.usage)

    def forward(self, m: mjx.Model, d: Any) -> SlimData:
        return self._advance(m, d, 0)

    def step(self, m: mjx.Model, d: Any) -> SlimData:
        return self._advance(m, d, 1)

    def playground_step(self, model: mjx.Model, data: Any, action: jax.Array, n_substeps: int = 1) -> SlimData:
        return self._advance(model, data.replace(ctrl=action), n_substeps) if n_substeps else data

    def _advance(self, model: mjx.Model, data: Any, substeps: int) -> SlimData:
        """Run the simulator. `data` may also be a real `mjx.Data`, which the task made before it was traced."""
        self.usage.has_stepped = True
        fields = self._initial_fields()
        for name in (*STATE_FIELDS, OVERFLOW) if isinstance(data, SlimData) else STATE_FIELDS:
            fields[name] = jnp.asarray(getattr(data, name), fields[name].dtype).reshape(fields[name].shape)
        changes = _changes(model, self.model) | _changes(model.opt, self.model.opt, "opt.")
        return SlimData(fields | self.simulator.advance(fields, changes, substeps), self.usage)

    def _initial_fields(self) -> Fields:
        data = mujoco.MjData(self.model)
        fields = {name: np.array(getattr(data, name)) for name in STATE_FIELDS}
        fields["eq_active"] = fields["eq_active"].astype(bool)
        for name in self.derived:
            shape = getattr(data, name).shape
            fields[name] = np.zeros((shape[0], 3, 3) if name.endswith("mat") else shape)
        return jax.tree.map(jnp.asarray, fields | {OVERFLOW: np.zeros((), np.int32)})


def _changes(ours: Any, mujocos: Any, prefix: str = "") -> Fields:
    """Find the fields in which an MJX model differs from MuJoCo's, by randomisation or by the task's edits."""
    changes = {}
    for field in ours.fields():
        name, value = prefix + field.name, getattr(ours, field.name)
        if isinstance(value, jax.core.Tracer):
            changes[name] = value
        elif name in MODEL_FIELDS:
            array = np.asarray(value)
            original = np.asarray(getattr(mujocos, field.name)).astype(array.dtype)
            if array.size == original.size and not np.array_equal(array.ravel(), original.ravel()):
                changes[name] = value
    return changes


_active = jax.make_user_context()  # One for each thread, and a part of the key of JAX's caches.
_patching = threading.RLock()
_jax_clip = jnp.clip


def _redirected(method: str, original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    return (getattr(_active.value, method) if _active.value else original)(*arguments, **keywords)


def _clip(*arguments: Any, **keywords: Any) -> jax.Array:
    """Call `jnp.clip`, also with the keyword `a_max`, which JAX has dropped and two Playground tasks still use."""
    return _jax_clip(*arguments, **{name.removeprefix("a_"): value for name, value in keywords.items()})


_ORIGINALS = {"make_data": mjx.make_data, "forward": mjx.forward, "step": mjx.step}
_ORIGINALS["playground_step"] = mujoco_playground.step
_STAND_INS = {
    id(_jax_clip): _clip,
    **{id(original): partial(_redirected, method, original) for method, original in _ORIGINALS.items()},
}


@contextmanager
def intercepted(env: Any, physics: Physics | None) -> Iterator[None]:
    """Send the task's calls to `physics` within the block, or to MJX if that is None.

    The task's own modules are patched too, since they may have imported the functions by name.
    """
    own = (sys.modules.get(kind.__module__) for part in (env, env.unwrapped) for kind in type(part).__mro__)
    with _patching, _active(physics), ExitStack() as stack:
        for module in {jnp, mjx, mujoco_playground, *filter(None, own)}:
            for name, value in list(vars(module).items()):
                if id(value) in _STAND_INS:
                    stack.callback(setattr, module, name, value)
                    setattr(module, name, _STAND_INS[id(value)])
        yield
