"""Actors and critics: a network together with its view of the observation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import numpy as np

from longrein_policy.layers import Dense, Layer
from longrein_training.nn.distributions import Distribution, SquashedGaussian, TanhGaussian
from longrein_training.nn.initial import Init, actor_layers, critic_layers, lecun_uniform, orthogonal, uniform
from longrein_training.nn.modules import Network, Params
from longrein_training.nn.policy_layers import from_policy_layers
from longrein_training.nn.sampling import MIN_SOFTPLUS_STD
from longrein_training.nn.symmetry import Ties, tie
from longrein_training.obs.mirror import Reflection
from longrein_training.obs.view import Observations, View
from longrein_training.trial_spec import TrialSpec

Kind = TypeVar("Kind", bound=Distribution | SquashedGaussian | TanhGaussian)
Outputs = TypeVar("Outputs")


class Memory(NamedTuple):
    """What a recurrent network needs to follow a rollout. The size is 0 for any other."""

    hidden_state: Any  # [env, size], before the first step.
    episode_start: Any  # [time, env]


@dataclass(frozen=True, eq=False)
class Model:
    network: Network
    view: View
    ties: Ties | None = field(default=None, kw_only=True)  # With `network.symmetric`. Its TrainState must keep them.

    def __call__(
        self, params: Params, obs: Observations, memory: Memory | None = None, action: jax.Array | None = None
    ) -> jax.Array:
        """Give the network's outputs. A Q-function also takes the `action`."""
        outputs, _ = self.network.apply({"params": params}, self.view.encode(obs), *memory or (), action=action)
        return outputs

    def initial_hidden_state(self, envs: int) -> Any:
        return np.zeros((envs, self.network.state_size), np.float32)

    def _along(
        self, run: Callable[[jax.Array, Any], tuple[jax.Array, Outputs]], obs: Observations, memory: Memory
    ) -> tuple[jax.Array, Outputs]:
        """Call `run(hidden_state, steps)` for a rollout, and give the last hidden state and the outputs [time, ...]."""
        if not self.view.has_images:
            return run(memory.hidden_state, slice(None))
        one_at_a_time = np.arange(len(obs.rows))[:, None]  # All steps' pixels at once would be large.
        hidden_state, outputs = jax.lax.scan(run, memory.hidden_state, one_at_a_time)
        return hidden_state, jax.tree.map(lambda array: array[:, 0], outputs)


@dataclass(frozen=True, eq=False)
class Actor(Model, Generic[Kind]):
    """A model whose outputs are the parameters of an action distribution."""

    distribution: Kind

    def follow(self, params: Params, obs: Observations, memory: Memory) -> jax.Array:
        """Give the outputs [time, env, size] for a whole rollout."""

        def run(hidden_state: jax.Array, steps: Any) -> tuple[jax.Array, jax.Array]:
            features, episode_start = self.view.encode(obs.at(steps)), memory.episode_start[steps]
            outputs, states = self.network.apply({"params": params}, features, hidden_state, episode_start)
            return states[-1], outputs

        return self._along(run, obs, memory)[1]


@dataclass(frozen=True, eq=False)
class Critic(Model):
    def values(
        self, params: Params, obs: Observations, next_obs: Observations, memory: Memory
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Give the values [time, env] of a rollout's observations and of the next ones, and the last hidden state."""

        def run(hidden_state: jax.Array, steps: Any) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
            features, next_features = self.view.encode(obs.at(steps)), self.view.encode(next_obs.at(steps))
            value, states = self.network.apply({"params": params}, features, hidden_state, memory.episode_start[steps])
            # One further step from each hidden state, since after a time limit the next row belongs to a new episode.
            next_value, _ = self.network.apply({"params": params}, next_features[None], states)
            return states[-1], (value[..., 0], next_value[0, ..., 0])

        hidden_state, (value, next_value) = self._along(run, obs, memory)
        return value, next_value, hidden_state


def new_actor(trial: TrialSpec, rng: np.random.Generator, distribution: Kind) -> tuple[Actor[Kind], Params]:
    """Make an actor with orthogonal weights, or with those of `init_from`."""
    layers: Sequence[Layer] = actor_layers(rng, trial, orthogonal)
    ties = None
    if mirror := trial.obs.mirror:
        layers, ties = tie(layers, mirror.actor, mirror.action)
    network, params = from_policy_layers(layers)
    return Actor(network, trial.obs.actor, distribution, ties=ties), params


def new_squashed_actor(
    trial: TrialSpec, rng: np.random.Generator, log_std: float
) -> tuple[Actor[SquashedGaussian], Params]:
    """Make an actor that gives a log standard deviation beside each mean. It starts at `log_std`."""
    return _with_spread(trial, actor_layers(rng, trial, uniform), SquashedGaussian(), log_std)


def new_tanh_actor(trial: TrialSpec, rng: np.random.Generator, std: float) -> tuple[Actor[TanhGaussian], Params]:
    """Make an actor that gives a standard deviation beside each mean, before a softplus. It starts at `std`."""
    softplus = max(std - MIN_SOFTPLUS_STD, MIN_SOFTPLUS_STD)
    spread = softplus + np.log(-np.expm1(-softplus))
    return _with_spread(trial, actor_layers(rng, trial, lecun_uniform), TanhGaussian(trial.head.width), spread)


def _with_spread(
    trial: TrialSpec, means: Sequence[Layer], distribution: Kind, spread: float
) -> tuple[Actor[Kind], Params]:
    """Make an actor from the layers that give its means. Beside each, a further output starts at `spread`."""
    *trunk, last = means
    assert isinstance(last, Dense)
    weight = np.hstack([last.weight, np.zeros_like(last.weight)])
    bias = np.concatenate([last.bias, np.full_like(last.bias, spread)])
    layers: list[Layer] = [*trunk, Dense(weight, bias)]
    ties = None
    if mirror := trial.obs.mirror:
        layers, ties = tie(layers, mirror.actor, Reflection.joined(mirror.action, mirror.action.unsigned))
    network, params = from_policy_layers(layers)
    return Actor(network, trial.obs.actor, distribution, ties=ties), params


def new_value_function(trial: TrialSpec, rng: np.random.Generator, init: Init = orthogonal) -> tuple[Critic, Params]:
    layers: Sequence[Layer] = critic_layers(rng, trial, init)
    ties = None
    if mirror := trial.obs.mirror:
        layers, ties = tie(layers, mirror.critic, Reflection.identity(1))
    network, params = from_policy_layers(layers)
    return Critic(network, trial.obs.critic, ties=ties), params


def new_q_function(trial: TrialSpec, rng: np.random.Generator, outputs: int) -> tuple[Critic, Params]:
    layers: Sequence[Layer] = critic_layers(rng, trial, uniform, trial.head.width, outputs)
    ties = None
    if mirror := trial.obs.mirror:
        layers, ties = tie(layers, Reflection.joined(mirror.critic, mirror.action), Reflection.identity(outputs))
    network, params = from_policy_layers(layers)
    return Critic(network, trial.obs.critic, ties=ties), params
