"""SOAP (Vyas et al., 2024): Adam in the eigenbases of the two covariances of each kernel's gradient."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.traverse_util import flatten_dict, unflatten_dict

from longrein_training.nn.modules import Params

_FIRST_DECAY, _SECOND_DECAY = 0.9, 0.99
_RENEW_EVERY = 32  # Gradient steps.
_WIDEST = 512  # A longer side keeps Adam's own basis, as its eigenvectors would cost more than they save.


class Basis(NamedTuple):
    """What SOAP keeps for one side of a kernel."""

    covariance: Any
    vectors: Any  # In its columns.


Bases = dict[str, dict[str, Basis]]  # By a kernel's path, and by its side: "rows" or "columns".


def initial_bases(params: Params) -> Bases:
    """Give the bases with which SOAP starts as Adam. Biases and convolutions have none, and stay with Adam."""
    bases = {}
    for path, array in flatten_dict(params, sep=".").items():
        if array.ndim == 2:
            widths = {side: n for side, n in zip(("rows", "columns"), array.shape, strict=True) if 1 < n <= _WIDEST}
            bases[path] = {side: Basis(np.zeros((n, n), "f4"), np.eye(n, dtype="f4")) for side, n in widths.items()}
    return bases


def scale_by_soap(
    grads: Params, adam: optax.ScaleByAdamState, bases: Bases, epsilon: float
) -> tuple[Params, optax.ScaleByAdamState, Bases]:
    """Give the direction of a step, and the next state. Adam's moments are kept in the bases."""
    rotated = _transform(grads, _vectors(bases))
    updates, adam = optax.scale_by_adam(_FIRST_DECAY, _SECOND_DECAY, epsilon).update(rotated, adam)
    updates = _transform(updates, jax.tree.map(jnp.transpose, _vectors(bases)))

    by_path = flatten_dict(grads, sep=".")
    bases = {
        path: {
            side: _observe(basis, by_path[path] if side == "rows" else by_path[path].T) for side, basis in sides.items()
        }
        for path, sides in bases.items()
    }
    adam, bases = jax.lax.cond(adam.count % _RENEW_EVERY == 0, _renew, lambda *same: same, adam, bases)
    return updates, adam, bases


def _observe(basis: Basis, grad: jax.Array) -> Basis:
    return basis._replace(covariance=_SECOND_DECAY * basis.covariance + grad @ grad.T)


def _renew(adam: optax.ScaleByAdamState, old: Bases) -> tuple[optax.ScaleByAdamState, Bases]:
    """Take the covariances' eigenvectors as the bases, and carry the moments over to them."""
    new = {
        path: {side: basis._replace(vectors=jnp.linalg.eigh(basis.covariance)[1]) for side, basis in sides.items()}
        for path, sides in old.items()
    }
    change = jax.tree.map(lambda before, after: before.T @ after, _vectors(old), _vectors(new))
    # The variances of uncorrelated entries add up by the squares of their weights.
    return adam._replace(mu=_transform(adam.mu, change), nu=_transform(adam.nu, jax.tree.map(jnp.square, change))), new


def _vectors(bases: Bases) -> dict[str, dict[str, jax.Array]]:
    return {path: {side: basis.vectors for side, basis in sides.items()} for path, sides in bases.items()}


def _transform(tree: Any, matrices: dict[str, dict[str, jax.Array]]) -> Any:
    """Give `rows.T @ kernel @ columns` for each kernel that has these matrices."""
    arrays = flatten_dict(tree, sep=".")
    for path, sides in matrices.items():
        if "rows" in sides:
            arrays[path] = sides["rows"].T @ arrays[path]
        if "columns" in sides:
            arrays[path] = arrays[path] @ sides["columns"]
    return unflatten_dict(arrays, sep=".")
