"""What an algorithm declares, and what it must implement. See "How to add an algorithm" in docs/architecture.md."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.resources import files
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

import numpy as np
import yaml

from longrein_policy.heads import Squash
from longrein_training.settings.schema import AlgorithmSettings, Settings

if TYPE_CHECKING:
    import jax

    from longrein_training.nn.models import Actor
    from longrein_training.rollout.collector import Collector
    from longrein_training.trial_spec import TrialSpec

State = TypeVar("State")
Batch = TypeVar("Batch")


class Algorithm(ABC, Generic[State, Batch]):
    """A learning algorithm. It knows nothing of Ray, files, devices or the command line.

    In each iteration the engine calls `update` on whatever `collect` gives. It compiles `update`, and keeps the state.
    """

    actor: "Actor[Any]"
    initial_state: State  # A named tuple whose field `actor` is a TrainState. Its names are checkpoint keys.
    # The other attributes that change. The engine saves and restores them, and resets them if the task changes.
    checkpointed: ClassVar[tuple[str, ...]] = ()
    metric_names: ClassVar[tuple[str, ...]] = ()  # The metrics that are NaN in an iteration without an update.

    @abstractmethod
    def __init__(self, trial: "TrialSpec", rng: np.random.Generator) -> None: ...

    @abstractmethod
    def collect(self, state: State, envs: "Collector", rng: np.random.Generator) -> Iterable[Batch]:
        """Take one rollout, and give the batches to learn from. Drawing only from `rng` makes a resume exact."""

    @abstractmethod
    def update(self, state: State, batch: Batch, lr: "jax.Array") -> tuple[State, dict[str, "jax.Array"]]:
        """Give the next state and the metrics, as a pure function."""


@dataclass(frozen=True)
class AlgorithmSpec:
    implementation: str  # MODULE:CLASS of the Algorithm. The module's folder holds presets.yaml.
    settings: type[AlgorithmSettings]  # They become the section that is named after the folder.
    discrete_actions: bool = False
    unbounded_actions: bool = False
    recurrent: bool = False  # Whether it trains networks with a hidden state.
    several_devices: bool = False
    squash: Squash | None = None  # How the actor's output must be brought within bounds. None allows any way.
    # If the actor and the rest of the state learn independently, the actor's metrics. A CPU then runs both at once.
    actor_metrics: tuple[str, ...] = ()
    check: Callable[["TrialSpec"], None] | None = None  # Refuses whatever else it cannot train.
    gpu_preset: Callable[[str], dict[str, Any]] = lambda env: {}  # Settings by dotted key, for an `env` that has any.
    variant: Callable[[Settings], dict[str, Any]] = lambda settings: {}  # The fields that some settings change.

    def with_settings(self, settings: Settings) -> "AlgorithmSpec":
        return replace(self, **self.variant(settings))

    def load(self) -> type[Algorithm[Any, Any]]:
        return resolve_name(self.implementation)

    @cached_property
    def presets(self) -> dict[str, dict[str, dict[str, Any]]]:
        """Read the nested settings by engine, by preset and by a pattern for `env`."""
        folder = files(self.implementation.rpartition(".")[0])
        return yaml.safe_load(folder.joinpath("presets.yaml").read_text(encoding="utf-8"))
