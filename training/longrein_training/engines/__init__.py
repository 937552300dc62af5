"""An engine runs a trial's environments and its algorithm: our own on JAX, or RLlib's."""

from collections.abc import Mapping
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Protocol, SupportsFloat

if TYPE_CHECKING:
    from longrein_base.arrays import Array
    from longrein_policy.policy import Policy
    from longrein_training.envs.interface import EnvRequest, EnvSource
    from longrein_training.health.divergences import Divergences
    from longrein_training.metrics import Totals
    from longrein_training.trial_spec import TrialSpec

ENGINES = {"jax": f"{__name__}.jax:JaxEngine", "rllib": f"{__name__}.rllib.engine:RllibEngine"}


class Engine(Protocol):
    """The learning-rate schedule, the history and the checkpoint's files are the Trainer's."""

    @property
    def steps(self) -> int: ...

    @property
    def divergences(self) -> "Divergences": ...

    @property
    def is_whole(self) -> bool:
        """False while an iteration changes the learner, and so for good if an error or Ctrl-C ended it there."""

    def notes(self, gpus: float) -> list[str]:
        """For the user: what runs where, and a warning if the trial holds `gpus` that it cannot use."""

    def iterate(self, lr: float) -> Mapping[str, SupportsFloat]:
        """Collect and learn once. Gives the algorithm's metrics."""

    def take_env_metrics(self) -> "Totals":
        """What the environments have reported since the last call."""

    def statistics(self) -> dict[str, float]:
        """Of the recent episodes."""

    def policy(self) -> "Policy": ...

    def save(self) -> dict[str, "Array"]:
        """Names that start with `learner/` must hold finite values, apart from `learner/replay/`."""

    def restore(self, saved: Mapping[str, "Array"]) -> list[str]:
        """Gives a warning for whatever could not be restored."""

    def start_stage(self) -> None:
        """After `restore`, if the task has changed: begin new episodes, and forget the earlier task's rewards."""

    def close(self) -> None: ...


def open_engine(trial: "TrialSpec", source: "EnvSource", request: "EnvRequest") -> Engine:
    return resolve_name(ENGINES[trial.settings.engine])(trial, source, request)
