"""Epochs of shuffled minibatches over a rollout, as one compiled loop on any number of devices."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

from longrein_base.arrays import Array
from longrein_training.devices import Devices
from longrein_training.nn.optimizer import FlatTrainState, TrainState
from longrein_training.settings.schema import Settings

Batch = TypeVar("Batch")
Metrics = TypeVar("Metrics")
HiddenState = jax.Array | None  # [env, size] before the first step.


class Minibatches:
    """A minibatch is a set of samples or, for recurrent networks, of environments with all their steps."""

    def __init__(self, settings: Settings, size: int, epochs: int, recurrent: bool) -> None:
        self._devices, self._epochs, self._recurrent = Devices(settings), epochs, recurrent
        self._units = settings.num_envs if recurrent else settings.iteration_steps
        self._per_epoch = min(max(settings.iteration_steps // size, 1), self._units)

    def shuffle(self, rng: np.random.Generator) -> Array:
        """Indices [gradient step, minibatch size]. A remainder sits out that epoch."""
        size = self._units // self._per_epoch
        epochs = [rng.permutation(self._units)[: size * self._per_epoch] for _ in range(self._epochs)]
        return np.array(epochs, np.int32).reshape(-1, size)

    def scan(
        self,
        gradient_step: Callable[[TrainState, Batch, HiddenState], tuple[TrainState, Metrics]],
        state: TrainState,
        batch: Batch,
        hidden_state: jax.Array,
        indices: jax.Array,
    ) -> tuple[TrainState, Metrics]:
        """Within compiled code: a gradient step for each row of `indices`. The metrics of all steps are stacked."""
        batch = self._devices.replicate(batch)  # Minibatches then are the same on any number of devices.

        def step(state: Any, chosen: jax.Array) -> tuple[Any, Metrics]:
            if self._recurrent:
                minibatch = self._devices.shard(jax.tree.map(lambda x: x[:, chosen], batch), axis=1)
            else:
                minibatch = self._devices.shard(jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[chosen], batch))
            state, metrics = gradient_step(state, minibatch, hidden_state[chosen] if self._recurrent else None)
            return self._devices.replicate(state), metrics

        flat_state, metrics = jax.lax.scan(step, FlatTrainState.of(state), indices)
        return flat_state.train_state(), metrics
