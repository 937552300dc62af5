"""Parameters together with Adam's state."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

from longrein_training.nn.modules import Params


class Adam(NamedTuple):
    lr: jax.Array
    max_grad_norm: float | None = None
    epsilon: float = 1e-8


class TrainState(NamedTuple):
    """Parameters and their moments. The fields are our own, not optax's, since their names are checkpoint keys."""

    params: Params
    first_moment: Params
    second_moment: Params
    step: jax.Array

    @staticmethod
    def create(params: Params) -> "TrainState":
        zeros = jax.tree.map(np.zeros_like, params)
        return TrainState(params, zeros, zeros, jax.device_put(np.int32(0)))

    def apply_gradients(self, grads: Params, adam: Adam) -> "TrainState":
        if adam.max_grad_norm is not None:
            grads, _ = optax.clip_by_global_norm(adam.max_grad_norm).update(grads, optax.EmptyState())
        adam_state = optax.ScaleByAdamState(self.step, self.first_moment, self.second_moment)
        updates, adam_state = optax.scale_by_adam(eps=adam.epsilon).update(grads, adam_state)
        params = jax.tree.map(lambda param, update: param - adam.lr * update, self.params, updates)
        return TrainState(params, adam_state.mu, adam_state.nu, adam_state.count)

    def map(self, convert: Callable[[Any], Any]) -> "TrainState":
        return TrainState(convert(self.params), convert(self.first_moment), convert(self.second_moment), self.step)


@jax.tree_util.register_pytree_node_class
class FlatTrainState:
    """Stands in for a TrainState in a loop of gradient steps, and holds each of its trees as one vector.

    For a small network, one kernel for all of Adam's arithmetic is faster than one for each array.
    """

    def __init__(self, vectors: TrainState, unravel: Callable[[Any], Params]) -> None:
        self._vectors, self._unravel = vectors, unravel

    @staticmethod
    def of(state: TrainState) -> "FlatTrainState":
        return FlatTrainState(state.map(_ravel), ravel_pytree(state.params)[1])

    @property
    def params(self) -> Params:
        return self._unravel(self._vectors.params)

    def apply_gradients(self, grads: Params, adam: Adam) -> "FlatTrainState":
        return FlatTrainState(self._vectors.apply_gradients(_ravel(grads), adam), self._unravel)

    def train_state(self) -> TrainState:
        return self._vectors.map(self._unravel)

    def tree_flatten(self) -> tuple[tuple[TrainState], Callable[[Any], Params]]:
        return (self._vectors,), self._unravel

    @classmethod
    def tree_unflatten(cls, unravel: Callable[[Any], Params], children: tuple[TrainState]) -> "FlatTrainState":
        return cls(*children, unravel)


def _ravel(tree: Params) -> Any:
    return ravel_pytree(tree)[0]
