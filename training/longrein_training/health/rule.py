"""The health rule: a step that is unstable or not finite, or that raises where that is allowed, ends its episode.

Such a step has *diverged*. It gives the observation from before it and no reward, and nothing is learnt from it.
"""

import math
import threading
from bdb import BdbQuit
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from longrein_base.arrays import Array
from longrein_base.errors import LongreinError
from longrein_policy.inputs import Input
from longrein_training import process
from longrein_training.user_code import describe_error

# The subject of the error for a step that raised.
STEPPING = "The environment (health.skip_errors=true would end this episode and go on)"
UNSTABLE = "the simulation became unstable"
OVERFLOW_METRIC = "warp_overflow"  # The share of steps whose episode has lost contacts for lack of room.


@dataclass(frozen=True, eq=False)
class DivergedEpisode:
    """Describes a diverged episode. From the `seed` or the `state`, the `actions` lead to the step that diverged."""

    cause: str
    length: int  # With the step that diverged.
    actions: Array  # [step, ...], as the environment got them.
    seed: int | None = None
    state: Mapping[str, Array] = field(default_factory=dict)
    ended_all: bool = False  # The cause is one exception that ended the episodes of all environments.

    def __str__(self) -> str:
        seed = "" if self.seed is None else f" with the seed {self.seed}"
        return f"At step {self.length:,} of an episode{seed}, {self.cause}"


def is_finite(array: Array) -> bool:
    return b"\0" not in np.isfinite(array).tobytes()  # For a small array, `all` would take three times as long.


def feature_name(group: Input, index: int) -> str:
    return f"observation{'.' + group.name if group.path else ''}[{index}]"


def not_finite(inputs: Sequence[Input], obs: Array, reward: float = 0) -> str | None:
    """Describe the cause, if one environment's flat observation or its reward is not finite."""
    if not is_finite(obs):
        column = np.flatnonzero(~np.isfinite(obs))[0]
        names = [feature_name(group, index) for group in inputs for index in range(group.width)]
        return f"{names[column]} was {obs[column]}."
    return None if math.isfinite(reward) else f"the reward was {reward}."


def may_skip(error: Exception) -> bool:
    """Tell whether an error may end just its episode. Longrein's own concern every episode, and BdbQuit is a quit."""
    return not isinstance(error, LongreinError | BdbQuit)


def raised(error: Exception) -> str:
    return f"the environment raised:\n{describe_error(error)}"


class _Instability(threading.local):
    """Holds the instability that MuJoCo reported in a step. It then resets itself, so no observation would show it."""

    cause: str | None = None

    def watch_mujoco(self) -> None:
        process.route_mujoco_warnings(self._on_warning)

    def _on_warning(self, text: str) -> None:
        self.cause = f"{UNSTABLE}. MuJoCo: {text.partition(' The simulation is')[0]}"


instability = _Instability()
