"""An engine runs a trial's environments and its algorithm: our own on JAX, or RLlib's."""

from collections.abc import Mapping
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Protocol, SupportsFloat

if TYPE_CHECKING:
    from longrein_base.arrays import Array
    from longrein_policy.policy import Policy
    from longrein_training.envs.interface import EnvRequest, PreparedEnv
    from longrein_training.health.divergences import Divergences
    from longrein_training.metrics import Totals
    from longrein_training.trial_spec import TrialSpec


@dataclass(frozen=True)
class EngineSpec:
    """What an engine can do. Reading it imports neither JAX nor RLlib."""

    implementation: str  # MODULE:CLASS of the Engine.
    modules: tuple[str, ...] = ()  # Those that it needs from the extra of its own name.
    images: bool = True  # Whether its networks have convolutions.
    critic_obs: bool = True  # Whether its critic can read other groups than the actor.


ENGINES = {
    "jax": EngineSpec(f"{__name__}.jax:JaxEngine"),
    "rllib": EngineSpec(f"{__name__}.rllib.engine:RllibEngine", ("torch", "tree"), images=False, critic_obs=False),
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

    def start_stage(self) -> None:
        """Begin new episodes and forget the earlier task's rewards, after a `restore` under a changed task."""

    def close(self) -> None: ...


def open_engine(trial: "TrialSpec", source: "PreparedEnv", request: "EnvRequest") -> Engine:
    return resolve_name(ENGINES[trial.settings.engine].implementation)(trial, source, request)
