"""What a learner sees of any source of environments."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from longrein_policy.heads import Head
from longrein_policy.inputs import Input
from longrein_policy.layers import Array


@dataclass(frozen=True)
class EnvSpec:
    inputs: tuple[Input, ...]  # The observation's named groups. Their features lie side by side, in this order.
    head: Head
    control_period: float | None
    route: str  # For the user: which source runs the environment.
    privileged: tuple[Input, ...] = ()  # Those that only the critic sees, unless the settings say otherwise.

    @property
    def width(self) -> int:
        return sum(spec.width for spec in self.inputs)

    def columns(self, chosen: Sequence[Input]) -> Array:
        """Where the features of the chosen inputs lie."""
        names = np.repeat([spec.name for spec in self.inputs], [spec.width for spec in self.inputs])
        return np.concatenate([np.flatnonzero(names == spec.name) for spec in chosen])


class Step(NamedTuple):
    reached: Array  # [env, width] float32: what the action led to, also where the episode ended.
    reward: Array  # [env] float64
    terminated: Array  # [env] bool: a true end.
    ended: Array  # [env] bool: a true end or a time limit.
    features: Array  # [env, width] float32: what to act on next. Where an episode ended, the new one's first.


class Rollout(NamedTuple):
    """From environments on the device, the four wide arrays stay there."""

    features: Array  # [time, env, width]
    starts: Array  # [time, env]
    output: Array  # [time, env, the actor's outputs]
    sample: Array  # [time, env, head width]
    reached: Array  # [time, env, width]
    reward: Array  # [time, env]
    terminated: Array  # [time, env]
    ended: Array  # [time, env]


# For JAX to trace: (what it was given, features, memory, starts, noise) -> (output, sample, action, memory).
Act = Callable[[Any, Any, Any, Any, Any], tuple[Any, Any, Any, Any]]


class _Envs(Protocol):
    """Many environments in step. An episode that ends is replaced within the same step."""

    def reset(self) -> Array:
        """The first features."""

    def save(self) -> dict[str, Array]: ...

    def restore(self, saved: Mapping[str, Array]) -> dict[int, Array]:
        """Go on mid-episode. Gives the first features of those environments that had to start a new episode."""

    def close(self) -> None: ...


class HostEnvs(_Envs, Protocol):
    def step(self, actions: Array) -> Step: ...


class DeviceEnvs(_Envs, Protocol):
    def unroll(self, act: Act, given: Any, memory: Array, noises: Array) -> tuple[Rollout, Array, Array]:
        """A step for each noise. Also gives the memory after the last, and the features to act on next."""


Envs = HostEnvs | DeviceEnvs
