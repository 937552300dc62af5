"""What an algorithm declares, and what it must implement. See "How to add an algorithm" in docs/architecture.md."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from importlib.resources import files
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Protocol, SupportsFloat

import numpy as np
import yaml

from longrein_policy.heads import Squash
from longrein_policy.policy import Policy
from longrein_training.settings.schema import AlgorithmSettings

if TYPE_CHECKING:
    from longrein_training.rollout.monitor import Monitor
    from longrein_training.trial_spec import TrialSpec


class Algorithm(Protocol):
    """It knows nothing of Ray, files or the command line."""

    # A named tuple of all that changes. The engine saves and restores it, with the field names as checkpoint keys,
    # and keeps the field `carry` on the device.
    state: Any

    def __init__(self, trial: "TrialSpec", envs: "Monitor", rng: np.random.Generator) -> None: ...

    def iterate(self, rng: np.random.Generator, lr: float) -> Mapping[str, SupportsFloat]:
        """Collect one rollout and learn. Gives metrics. Drawing only from `rng` makes a resume exact."""

    def start_stage(self) -> None:
        """Forget whatever holds rewards or transitions, since the task has changed."""

    def policy(self) -> Policy: ...


@dataclass(frozen=True)
class AlgorithmSpec:
    implementation: str  # MODULE:CLASS of the Algorithm. The module's folder holds presets.yaml.
    settings: type[AlgorithmSettings]  # They become the section that is named after the folder.
    discrete_actions: bool = False
    unbounded_actions: bool = False
    recurrent: bool = False  # Whether it trains networks with a hidden state.
    images: bool = False  # Whether it looks up the frames that observations hold the numbers of.
    several_devices: bool = False
    squash: Squash | None = None  # How its actor's output must be brought within the action bounds, if it minds.
    check: Callable[["TrialSpec"], None] | None = None  # Refuses whatever else it cannot train.
    gpu_preset: Callable[[str], dict[str, Any]] = lambda env: {}  # Settings by dotted key, for an `env` that has any.

    def load(self) -> type[Algorithm]:
        return resolve_name(self.implementation)

    @cached_property
    def presets(self) -> dict[str, dict[str, dict[str, Any]]]:
        """Nested settings by engine, by preset and by a pattern for `env`."""
        folder = files(self.implementation.rpartition(".")[0])
        return yaml.safe_load(folder.joinpath("presets.yaml").read_text(encoding="utf-8"))
