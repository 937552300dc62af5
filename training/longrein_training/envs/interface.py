"""What a learner sees of any source of environments."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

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


class Envs(Protocol):
    """Many environments in step. An episode that ends is replaced within the same step."""

    def reset(self) -> Array:
        """The first features."""

    def step(self, actions: Array) -> Step: ...

    def save(self) -> dict[str, Array]: ...

    def restore(self, saved: Mapping[str, Array]) -> dict[int, Array]:
        """Go on mid-episode. Gives the first features of those environments that had to start a new episode."""

    def close(self) -> None: ...
