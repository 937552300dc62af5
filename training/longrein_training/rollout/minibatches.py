"""Epochs of gradient steps on shuffled minibatches of a rollout, on any number of devices."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from longrein_base.arrays import Array
from longrein_training.devices import Devices
from longrein_training.nn.models import Memory
from longrein_training.nn.modules import Params
from longrein_training.nn.optimizer import Adam, TrainState
from longrein_training.obs.view import Observations
from longrein_training.rollout.collector import Rollout
from longrein_training.trial_spec import TrialSpec

Samples = TypeVar("Samples")  # A tree of arrays [time, env, ...], `Observations` and `Memory`.
Metrics = dict[str, jax.Array]


class Batch(NamedTuple):
    """A rollout, and the order in which to learn from it."""

    rollout: Rollout
    order: Array  # [gradient step, minibatch size]


class Minibatches:
    """Splits a rollout into sets of samples or, for recurrent networks, of environments with all their steps."""

    def __init__(self, trial: TrialSpec, size: int, epochs: int) -> None:
        settings = trial.settings
        recurrent = settings.network.memory != "none" or bool(trial.init_policy and trial.init_policy.is_recurrent)
        self._devices, self._epochs, self._recurrent = Devices(settings), epochs, recurrent
        self._units = settings.num_envs if recurrent else settings.iteration_steps
        self._per_epoch = min(max(settings.iteration_steps // size, 1), self._units)

    def shuffle(self, rollout: Rollout, rng: np.random.Generator) -> Batch:
        """Draw the minibatches of all epochs. A remainder sits out its epoch."""
        size = self._units // self._per_epoch
        epochs = [rng.permutation(self._units)[: size * self._per_epoch] for _ in range(self._epochs)]
        return Batch(rollout, np.array(epochs, np.int32).reshape(-1, size))

    def minimize(
        self,
        loss: Callable[[Params, Samples], tuple[jax.Array, Metrics]],
        state: TrainState,
        samples: Samples,
        order: Array,
        optimizer: Adam,
    ) -> tuple[TrainState, Metrics]:
        """Take a gradient step for each row of `order`, and give the means of the loss's metrics."""
        samples = self._devices.replicate(samples)  # Minibatches then are the same on any number of devices.

        def gradient_step(state: TrainState, chosen: jax.Array) -> tuple[TrainState, Metrics]:
            grads, metrics = jax.grad(loss, has_aux=True)(state.params, self._minibatch(samples, chosen))
            return self._devices.replicate(state.apply_gradients(grads, optimizer)), metrics

        state, metrics = jax.lax.scan(gradient_step, state, jnp.asarray(order))
        return state, jax.tree.map(jnp.mean, metrics)

    def _minibatch(self, samples: Samples, chosen: jax.Array) -> Samples:
        def take(part: Any) -> Any:
            if isinstance(part, Observations):
                return part._replace(rows=take(part.rows))
            if isinstance(part, Memory):
                return Memory(part.hidden_state[chosen], take(part.episode_start)) if self._recurrent else None
            if self._recurrent:
                return self._devices.shard(part[:, chosen], axis=1)
            return self._devices.shard(part.reshape(-1, *part.shape[2:])[chosen])

        return jax.tree.map(take, samples, is_leaf=lambda part: isinstance(part, Observations | Memory))
