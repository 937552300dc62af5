"""Epochs of gradient steps on shuffled minibatches of a rollout, on any number of devices."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import jax
import jax.numpy as jnp

from longrein_base.arrays import Array
from longrein_training.devices import Devices
from longrein_training.nn.models import Memory
from longrein_training.nn.modules import Params
from longrein_training.nn.optimizer import Adam
from longrein_training.obs.view import Observations
from longrein_training.rollout.collector import Rollout
from longrein_training.rollout.draws import Generator, permutations
from longrein_training.trial_spec import TrialSpec

Samples = TypeVar("Samples")  # A tree of arrays [time, env, ...], `Observations` and `Memory`.
Metrics = dict[str, jax.Array]


class Learns(Protocol):
    """A TrainState, or several that learn together."""

    @property
    def params(self) -> Params: ...

    def apply_gradients(self, grads: Params, adam: Adam) -> Self: ...


Learner = TypeVar("Learner", bound=Learns)


class Batch(NamedTuple):
    """A rollout, and the order in which to learn from it."""

    rollout: Rollout
    order: Array  # [epoch, part, unit]


class Minibatches:
    """Splits a rollout into sets of units. A unit is one step of one environment, or an unroll of several.

    The environments form one part for each device that the settings ask for. A minibatch takes equally from each part,
    so no sample leaves its device.
    """

    def __init__(self, trial: TrialSpec, size: int, epochs: int, unroll: int | None = None) -> None:
        """A recurrent network's unroll is the whole rollout. Any other is the nearest that divides the rollout."""
        settings, steps = trial.settings, trial.settings.algorithm.rollout
        recurrent = settings.network.memory != "none" or bool(trial.init_policy and trial.init_policy.is_recurrent)
        self._devices, self._epochs, self._recurrent = Devices(settings), epochs, recurrent
        self._unroll = steps if recurrent else unroll and _nearest_divisor(steps, unroll)
        self._parts = settings.resources.devices
        self._units = settings.iteration_steps // (self._unroll or 1) // self._parts  # Of each part.
        self._per_epoch = min(max(settings.iteration_steps // size, 1), self._units)

    def shuffle(self, rollout: Rollout, rng: Generator) -> Batch:
        return Batch(rollout, permutations(rng, (self._epochs, self._parts, self._units)))

    def minimize(
        self,
        loss: Callable[[Params, Samples], tuple[jax.Array, Metrics]],
        state: Learner,
        samples: Samples,
        order: Array,
        optimizer: Adam,
    ) -> tuple[Learner, Metrics]:
        """Take a gradient step for each minibatch, and give the means of the loss's metrics."""
        size = self._units // self._per_epoch
        whole = jnp.asarray(order)[..., : self._per_epoch * size]  # A remainder sits out its epoch.
        by_step = whole.reshape(self._epochs, self._parts, -1, size).swapaxes(1, 2).reshape(-1, self._parts, size)

        def gradient_step(state: Learner, chosen: jax.Array) -> tuple[Learner, Metrics]:
            grads, metrics = jax.grad(loss, has_aux=True)(state.params, self._minibatch(samples, chosen))
            return self._devices.shard(state.apply_gradients(grads, optimizer), None), metrics

        state, metrics = jax.lax.scan(gradient_step, state, by_step)
        return state, jax.tree.map(jnp.mean, metrics)

    def _minibatch(self, samples: Samples, chosen: jax.Array) -> Samples:
        """Take the `chosen` [part, unit] units. Each array is [unit, ...], or with unrolls [step, unit, ...]."""

        def take(part: Any) -> Any:
            if isinstance(part, Observations):
                return part._replace(rows=take(part.rows))
            if isinstance(part, Memory):
                if not self._recurrent:
                    return None
                return Memory(self._gather(part.hidden_state[None], chosen, 1)[0], take(part.episode_start))
            return self._gather(part, chosen, self._unroll) if self._unroll else self._gather(part, chosen, 1)[0]

        return jax.tree.map(take, samples, is_leaf=lambda part: isinstance(part, Observations | Memory))

    def _gather(self, array: jax.Array, chosen: jax.Array, unroll: int) -> jax.Array:
        """Take unrolls [step, unit, ...] of an array [time, env, ...]."""
        envs, rest = array.shape[1] // self._parts, array.shape[2:]
        parts = self._devices.shard(array.reshape(len(array), self._parts, envs, *rest), 1)
        time, env = jnp.divmod(chosen, envs)
        times = time[:, None] * unroll + jnp.arange(unroll)[:, None]  # [part, step, unit]
        taken = jax.vmap(lambda part, times, env: part[times, env], (1, 0, 0), 1)(parts, times, env)
        return self._devices.shard(taken.reshape(unroll, chosen.size, *rest), 1)


def _nearest_divisor(number: int, wanted: int) -> int:
    divisors = (one for one in range(1, number + 1) if number % one == 0)
    return min(divisors, key=lambda one: max(one / wanted, wanted / one))
