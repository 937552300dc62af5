"""An engine runs a trial's environments and its algorithm: our own on JAX, or RLlib's."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Protocol, SupportsFloat

from longrein_training.engines.rllib import options as rllib
from longrein_training.settings.schema import Settings

if TYPE_CHECKING:
    from longrein_base.arrays import Array
    from longrein_policy.policy import Policy
    from longrein_training.envs.interface import EnvRequest, PreparedEnv
    from longrein_training.health.divergences import Divergences
    from longrein_training.metrics import Totals
    from longrein_training.rollout.workers import Workers
    from longrein_training.trial_spec import TrialSpec


@dataclass(frozen=True)
class EngineSpec:
    """What an engine can do. Reading it imports neither JAX nor RLlib."""

    implementation: str  # MODULE:CLASS of the Engine.
    modules: tuple[str, ...] = ()  # Those that it needs from the extra of its own name.
    libraries: tuple[str, ...] = ()  # Those of the extra whose versions can change its results.
    uses_jax: bool = True
    images: bool = True  # Whether its networks have convolutions.
    critic_obs: bool = True  # Whether its critic can read other groups than the actor.
    adaptive_lr: bool = True
    shards: bool = True  # Whether it has `shards` and `overlap`.
    names_metrics_at_once: bool = True  # Whether its first iteration has all its metrics, even before any update.
    spans_nodes: bool = False  # Whether a trial has processes on several nodes, with at most one GPU in each.
    check: Callable[[Settings], None] = lambda settings: None  # Refuses whatever else it cannot honour.
    reads: Callable[[str], bool] = lambda key: True  # Whether it reads the setting of a dotted key.
    # Its own options are the section of the settings that has its name. These are dotted keys:
    fixed: tuple[str, ...] = ()  # Options that shape the saved state.
    placement: tuple[str, ...] = ()  # Options that decide what a trial occupies.
    in_one_process: Mapping[str, Any] = field(default_factory=dict)  # Settings with which it starts no other process.


ENGINES = {
    "jax": EngineSpec(f"{__name__}.jax:JaxEngine"),
    "rllib": EngineSpec(
        f"{__name__}.rllib.engine:RllibEngine",
        modules=("torch", "tree"),
        libraries=("torch",),
        uses_jax=False,
        images=False,
        critic_obs=False,
        adaptive_lr=False,
        shards=False,
        names_metrics_at_once=False,
        spans_nodes=True,
        check=rllib.check,
        reads=rllib.reads,
        fixed=("rllib.twin_q", "rllib.model_config"),
        placement=tuple(f"rllib.{name}" for name in rllib.PLACEMENT),
        in_one_process={"rllib.num_env_runners": 0, "rllib.num_learners": 0, "resources.gpus": "auto"},
    ),
}


class Engine(Protocol):
    """An engine runs a trial's iterations. Its caller keeps the learning rate, the history and the files."""

    @property
    def steps(self) -> int: ...

    @property
    def divergences(self) -> "Divergences": ...

    @property
    def is_whole(self) -> bool:
        """Tell whether it can save or go on. It cannot after an error or Ctrl-C while an iteration was learning."""

    def notes(self, gpus: float) -> list[str]:
        """Tell the user what runs where, and warn if the trial holds `gpus` that it cannot use."""

    def iterate(self, lr: float) -> Mapping[str, SupportsFloat]:
        """Collect and learn once, and give the algorithm's metrics."""

    def take_env_metrics(self) -> "Totals":
        """Give what the environments have reported since the last call."""

    def statistics(self) -> dict[str, float]:
        """Give the mean return, length and success of the recent episodes."""

    def policy(self) -> "Policy": ...

    def save(self) -> dict[str, "Array"]:
        """Give the whole state. Names that start with `learner/` must be finite, but for `learner/replay/`."""

    def restore(self, saved: Mapping[str, "Array"]) -> list[str]:
        """Go on from a saved state, and give a warning for whatever could not be restored."""

    def take_warnings(self) -> list[str]:
        """Give a warning for whatever could not be restored since the last call, as when a shard has moved."""

    def start_stage(self) -> None:
        """Begin new episodes and forget the earlier task's rewards, after a `restore` under a changed task."""

    def close(self) -> None: ...


def open_engine(trial: "TrialSpec", source: "PreparedEnv", request: "EnvRequest", workers: "Workers") -> Engine:
    return resolve_name(ENGINES[trial.settings.engine].implementation)(trial, source, request, workers)
