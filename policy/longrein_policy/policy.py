"""Run a policy in NumPy, all the way from a raw observation to the action."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from longrein_base.arrays import Array
from longrein_base.errors import InputError
from longrein_policy.heads import Head
from longrein_policy.history import MAX_HISTORY, stack_history
from longrein_policy.inputs import Input, Normalizer, encode
from longrein_policy.layers import Layer, output_width, run_layers, state_size
from longrein_policy.robot import Robot

_NO_STATE = np.zeros(0, np.float32)


@dataclass(frozen=True, eq=False)
class Probes:
    """Holds raw observations and the actions that they must give. For a policy with a state they are one episode."""

    observations: Mapping[str, Array]  # By input name: [count, *shape]
    actions: Array  # [count, *action shape]


@dataclass(frozen=True, eq=False, repr=False)
class Policy:
    """Maps observations to actions, deterministically. It keeps nothing between calls, so threads may share it."""

    inputs: tuple[Input, ...]
    normalizer: Normalizer | None
    layers: tuple[Layer, ...]
    head: Head
    env: str | None = None
    env_kwargs: Mapping[str, Any] = field(default_factory=dict)
    control_period: float | None = None  # Seconds between actions.
    origin: Mapping[str, Any] = field(default_factory=dict)  # JSON: tool, algo, steps, assumptions and so on.
    probes: Probes | None = None
    history: int = 1  # How many observations the normaliser and the network get. See history.py.
    robot: Robot | None = None

    def __post_init__(self) -> None:
        names = [spec.name for spec in self.inputs]
        if not names or len(set(names)) < len(names):
            raise InputError(f"A policy needs inputs with different names, not {names}.")
        if type(self.history) is not int or not 1 <= self.history <= MAX_HISTORY:
            raise InputError(f"The history must be 1 to {MAX_HISTORY} observations, not {str(self.history)[:80]}.")
        width = self.history * self.feature_width
        if self.normalizer and len(self.normalizer.mean) != width:
            raise InputError(f"The normaliser has {len(self.normalizer.mean)} values, but the inputs have {width}.")
        width = output_width(self.layers, width)
        if width != self.head.width:
            raise InputError(f"The network gives {width} values, but the action needs {self.head.width}.")
        if self.robot:
            self.robot.check_fits(sum(spec.size for spec in self.inputs), math.prod(self.head.shape))

    def __repr__(self) -> str:
        inputs = ", ".join(f"{spec.name}{list(spec.shape)}" for spec in self.inputs)
        return f"<Policy {inputs} -> action{list(self.head.shape)}>"

    @cached_property
    def feature_width(self) -> int:
        """Count the features of one observation."""
        return sum(spec.width for spec in self.inputs)

    @cached_property
    def hidden_size(self) -> int:
        """Count the values of the recurrent layers' hidden states."""
        return state_size(self.layers)

    @property
    def is_recurrent(self) -> bool:
        return self.hidden_size > 0

    @cached_property
    def state_size(self) -> int:
        """Count the state's values: the hidden states, then the history's earlier observations and flag. May be 0."""
        if self.history == 1:
            return self.hidden_size
        return self.hidden_size + (self.history - 1) * self.feature_width + 1

    def act(self, observation: Any) -> Array:
        """Return the action for one observation, or the actions for a batch."""
        if self.state_size:
            raise self._needs_state("step")
        return self._forward(encode(self.inputs, observation), _NO_STATE)[0]

    def step(self, observation: Any, state: Any = None) -> tuple[Array, Array | None]:
        """Return the action, and the state to pass to the next call.

        A state of None starts an episode. A policy without history or memory always returns None.
        """
        return self.step_features(encode(self.inputs, observation), state)

    def step_features(self, features: Array, state: Any = None) -> tuple[Array, Array | None]:
        """Do as `step` does, for an observation that is already flat float32, with its discrete inputs one-hot."""
        if not self.state_size:
            return self._forward(features, _NO_STATE)[0], None
        state = self._checked_state(state, (*features.shape[:-1], self.state_size))
        if self.history == 1:
            return self._forward(features, state)
        stacked, past = stack_history(features, state[..., self.hidden_size :])
        action, hidden_state = self._forward(stacked, state[..., : self.hidden_size])
        return action, np.concatenate([hidden_state, past], -1)

    def predict(
        self, observation: Any, state: Any = ..., episode_start: Any = None, deterministic: bool = True
    ) -> tuple[Array, Array | None]:
        """Call `step` with Stable-Baselines3's signature. `episode_start` clears the state where it is true.

        For a policy with a state, `state` may be left out only where `episode_start` is true.
        """
        if state is ...:
            if self.state_size and (episode_start is None or not np.all(episode_start)):
                raise self._needs_state("predict")
            state = None
        if not deterministic:
            warnings.warn("A Longrein policy always acts deterministically.", stacklevel=2)
        if state is not None and episode_start is not None:
            if np.ndim(episode_start):
                episode_start = np.reshape(episode_start, (*np.shape(state)[:-1], 1))
            state = np.where(episode_start, 0, state)
        return self.step(observation, state)

    def _needs_state(self, method: str) -> InputError:
        reason = "is recurrent" if self.is_recurrent else "keeps a history of observations"
        return InputError(
            f"This policy {reason}. Call `action, state = policy.{method}(observation, state)`, "
            "with `state = None` at an episode's start."
        )

    def _forward(self, features: Array, state: Array) -> tuple[Array, Array]:
        output, state = run_layers(self.layers, self.normalizer(features) if self.normalizer else features, state)
        if not np.isfinite(output).all():
            raise InputError("The observation is so large that the network overflows.")
        return self.head(output), state

    @cached_property
    def _state_input(self) -> Input:
        return Input((self.state_size,), ("state",))

    def _checked_state(self, state: Any, shape: tuple[int, ...]) -> Array:
        if state is None:
            return np.zeros(shape, np.float32)
        hidden_state = encode([self._state_input], {"state": state})
        if hidden_state.shape != shape:
            raise InputError(f"The state has shape {hidden_state.shape}; this observation needs {shape}.")
        return hidden_state
