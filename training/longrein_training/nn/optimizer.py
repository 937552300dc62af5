"""Parameters together with their optimiser's state."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax

from longrein_training.nn.modules import Params
from longrein_training.nn.soap import Bases, initial_bases, scale_by_soap
from longrein_training.nn.symmetry import Ties

State = TypeVar("State")  # An algorithm's: a named tuple, some of whose fields are a TrainState.
jax.tree_util.register_static(Ties)


class Adam(NamedTuple):
    """The settings of a gradient step. SOAP takes the same, as it is Adam in other bases."""

    lr: jax.Array
    max_grad_norm: float | None = None
    epsilon: float = 1e-8

    def at_least(self, lr: float) -> "Adam":
        return self._replace(lr=jnp.maximum(self.lr, lr))


class TrainState(NamedTuple):
    """Parameters and their moments. The fields are our own, not optax's, since their names are checkpoint keys."""

    params: Params
    first_moment: Params
    second_moment: Params
    step: jax.Array
    bases: Bases | None = None  # With SOAP.
    ties: Ties | None = None  # With `network.symmetric`.

    @staticmethod
    def create(params: Params, ties: Ties | None = None) -> "TrainState":
        zeros = jax.tree.map(np.zeros_like, params)
        return TrainState(params, zeros, zeros, jax.device_put(np.int32(0)), ties=ties)

    def apply_gradients(self, grads: Params, adam: Adam) -> "TrainState":
        if self.ties:
            grads = self.ties.average(grads)
        if adam.max_grad_norm is not None:
            grads, _ = optax.clip_by_global_norm(adam.max_grad_norm).update(grads, optax.EmptyState())
        adam_state = optax.ScaleByAdamState(self.step, self.first_moment, self.second_moment)
        if self.bases is None:
            (updates, adam_state), bases = optax.scale_by_adam(eps=adam.epsilon).update(grads, adam_state), None
        else:
            updates, adam_state, bases = scale_by_soap(grads, adam_state, self.bases, adam.epsilon)
        params = jax.tree.map(lambda param, update: param - adam.lr * update, self.params, updates)
        if self.ties:  # Rounding would part them.
            params = self.ties.average(params)
        return TrainState(params, adam_state.mu, adam_state.nu, adam_state.count, bases, self.ties)


def with_soap(state: State) -> State:
    """Let every network of an algorithm's initial state learn by SOAP."""
    return _each_train_state(state, lambda part: part._replace(bases=initial_bases(part.params)))


def untied(state: State) -> State:
    """Let the mirrored weights of an algorithm's state part from now on."""
    return _each_train_state(state, lambda part: part._replace(ties=None))


def _each_train_state(state: State, change: Callable[[TrainState], TrainState]) -> State:
    def is_train_state(part: object) -> bool:
        return isinstance(part, TrainState)

    return jax.tree.map(lambda part: change(part) if is_train_state(part) else part, state, is_leaf=is_train_state)
