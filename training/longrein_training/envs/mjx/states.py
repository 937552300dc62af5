"""Tests an MJX task's state for stability, and converts it to and from named arrays."""

from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import mujoco
from mujoco import mjx

from longrein_base.arrays import Array
from longrein_training.envs.mjx.slim_data import OVERFLOW, STATE_FIELDS, SlimData


def is_unstable(state: Any) -> jax.Array:
    """Apply MuJoCo's test of stability, which MJX does not make, to one simulation or many. NaN fails it too."""
    values = [getattr(state.data, name) for name in ("qpos", "qvel", "qacc") if hasattr(state.data, name)]
    values.append(jnp.zeros((*state.reward.shape, 0)))  # A task may have no physics.
    return ~(jnp.abs(jnp.concatenate(values, -1)) <= mujoco.mjMAXVAL).all(-1)


def is_key(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def without_weak_types(state: Any) -> Any:
    """Remove weak types. Checkpoints lose them and `reset` and `step` may differ in them, so a step would recompile."""
    return jax.tree.map(lambda leaf: leaf if is_key(leaf) else leaf.astype(leaf.dtype), state)


def named(state: Any) -> dict[str, Any]:
    return {
        f"state/{jax.tree_util.keystr(path, simple=True, separator='.')}": (
            jax.random.key_data(leaf) if is_key(leaf) else leaf
        )
        for path, leaf in jax.tree.leaves_with_path(state)
    }


def without_unread(state: Any, read: Collection[str]) -> Any:
    """Leave out of each `mjx.Data` what neither a step nor the task reads, which is nearly all of it."""
    unread = dict.fromkeys(field.name for field in mjx.Data.fields() if field.name not in (*STATE_FIELDS, *read))

    def slim(node: Any) -> Any:
        return node.replace(**unread) if isinstance(node, mjx.Data) else node

    return jax.tree.map(slim, state, is_leaf=lambda node: isinstance(node, mjx.Data))


def fits(like: Any, saved: Mapping[str, Array]) -> bool:
    """Tell whether a state shaped like `like` can go on from `saved`, which may come from another simulator."""
    spare = _not_needed(like)
    return all(
        saved[name].shape == leaf.shape if name in saved else name in spare for name, leaf in named(like).items()
    )


def from_named(like: Any, saved: Mapping[str, Array]) -> Any:
    """Build a state from saved arrays, in the form of `like`."""

    def put(old: Any, array: Any) -> Any:
        return jax.random.wrap_key_data(array) if is_key(old) else jnp.asarray(array, old.dtype)

    pairs = zip(named(like), jax.tree.leaves(like), strict=True)
    leaves = [put(old, saved[name]) if name in saved else old for name, old in pairs]
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def _not_needed(like: Any) -> set[str]:
    """Name the arrays that a saved state may lack.

    A checkpoint holds only the state and what the task reads. MJX computes its other fields in each step.
    """

    def spare_part(node: Any) -> Any:
        if isinstance(node, SlimData):
            return {OVERFLOW: node.overflow}
        if isinstance(node, mjx.Data):
            return node.replace(**dict.fromkeys(STATE_FIELDS))
        return None

    return set(named(jax.tree.map(spare_part, like, is_leaf=lambda node: isinstance(node, SlimData | mjx.Data))))
