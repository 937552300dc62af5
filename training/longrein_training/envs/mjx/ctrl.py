"""Finds the `ctrl` that an MJX task hands to the physics, without tracing or compiling the rest of its step."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from longrein_base.arrays import Array
from longrein_training.envs.mjx.interception import Physics
from longrein_training.envs.mjx.slim_data import Fields, Usage
from longrein_training.envs.mjx.task import MjxTask


class _Reached(Exception):
    """Carries the `ctrl` out of a step that has reached the physics."""


class _Stop:
    """Stands in for a simulator, and ends the step."""

    def advance(self, data: Fields, model_changes: Fields, substeps: int) -> Fields:
        if any(name.startswith("actuator_") or name == "dof_damping" for name in model_changes):
            raise ValueError("The task's MJX model has other gains than its MuJoCo model.")
        if substeps:
            raise _Reached(data["ctrl"])
        return data


def ctrl_function(task: MjxTask, state_shapes: Any) -> Callable[[Array, int], Array]:
    """Make a function from an action and a seed to `ctrl`. A random state exposes a `ctrl` that depends on it."""
    derived = task.physics.derived if task.physics else ()
    step = replace(task, physics=Physics(_Stop(), task.env.mj_model, derived, Usage())).with_physics(task.env.step)

    @jax.jit
    def until_physics(state: Any, action: jax.Array) -> jax.Array:
        try:
            step(state, action)
        except _Reached as reached:
            return reached.args[0]
        raise ValueError("The task's step does not reach the physics.")

    def ctrl_for(action: Array, seed: int) -> Array:
        rng = np.random.default_rng(seed)

        def draw(leaf: Any) -> Any:
            if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
                return jnp.broadcast_to(jax.random.key(seed), leaf.shape)
            values = (
                rng.normal(size=leaf.shape) if leaf.dtype.kind == "f" else rng.integers(2 + seed**2, size=leaf.shape)
            )
            return np.asarray(values, leaf.dtype)

        return np.asarray(until_physics(jax.tree.map(draw, state_shapes), action.astype(np.float32)))

    return ctrl_for
