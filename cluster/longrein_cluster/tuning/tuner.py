"""Runs a launch's trials under a fresh Tuner, whose searcher, callback and stopper pass on to the Supervisor."""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any, Self

from ray import tune
from ray.tune.search import Searcher

from longrein_cluster import private
from longrein_cluster.runtime.connect import environment
from longrein_cluster.tuning.placement import ONE_CORE, Allocation
from longrein_cluster.tuning.run_trial import RunTrial
from longrein_experiments.launching.supervisor import Supervisor

_TUNE_ENVIRONMENT = {
    "RAY_CHDIR_TO_TRIAL_DIR": "0",  # Environments find their modules and assets from the working folder.
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000000",
    "TUNE_RESULT_BUFFER_LENGTH": "1",  # Each report must be answered before the next step.
}


class _Hook:
    """Holds the supervisor, and keeps it out of the copies and pickles that Tune makes of its hooks."""

    def __init__(self, supervisor: Supervisor) -> None:
        super().__init__()
        self.supervisor = supervisor

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {}


class _Search(_Hook, Searcher):
    """Suggests the run's next trial: from its grid, its random draws or Optuna, or one that was lost."""

    def suggest(self, trial_id: str) -> Any:
        if assignment := self.supervisor.next_assignment(trial_id):
            return {"assignment": assignment}
        return Searcher.FINISHED if self.supervisor.is_finished else None

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """The callback tells the supervisor of a trial's end, since only it can find out why one was lost."""

    def save_to_dir(self, *args: Any, **kwargs: Any) -> None:
        """The search has no state but the run's records."""


class _Events(_Hook, tune.Callback):
    def __init__(self, supervisor: Supervisor, log: Path) -> None:
        super().__init__(supervisor)
        self._log = log

    def on_step_begin(self, **info: Any) -> None:
        self.supervisor.watch()

    def on_trial_start(self, trial: Any, **info: Any) -> None:
        self.supervisor.started(trial.trial_id)

    def on_trial_result(self, trial: Any, result: dict[str, Any], **info: Any) -> None:
        actor, report = result.pop("actor"), result.pop("report")  # Tune would keep each trial's last for good.
        if why := self.supervisor.reported(trial.trial_id, report):
            actor.answer.remote(why)  # An actor takes one caller's calls in order, so this precedes its next step.

    def on_trial_error(self, trial: Any, **info: Any) -> None:
        self.supervisor.lost(trial.trial_id, partial(self._why_lost, trial))

    def _why_lost(self, trial: Any) -> str:
        return private.crash_traceback(self._log, trial.config["assignment"].name) or private.last_error(trial)


class _Stopper(_Hook, tune.Stopper):
    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        return self.supervisor.must_end


def run_trials(
    supervisor: Supervisor, *, allocation: Allocation, pending: int, shared: dict[str, Any], log: Path
) -> None:
    """Return when every trial has ended, or has saved after a stop.

    Tune asks for `pending` trials ahead. `shared` is in the config of every trial.
    """

    def resources(config: dict[str, Any]) -> tune.PlacementGroupFactory:
        trains = "assignment" not in config or config["assignment"].folder is not None
        return tune.PlacementGroupFactory(allocation.bundles if trains else ONE_CORE, allocation.strategy)

    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as snapshots,  # Tune's own, which nothing reads back.
        environment({**_TUNE_ENVIRONMENT, "TUNE_MAX_PENDING_TRIALS_PG": str(pending)}),
        private.every_loss_as_an_actor_error(),
    ):
        tune.Tuner(
            tune.with_resources(RunTrial, resources),
            param_space=shared,
            tune_config=tune.TuneConfig(
                search_alg=_Search(supervisor),
                num_samples=-1,
                reuse_actors=True,
                trial_name_creator=lambda trial: trial.config["assignment"].name,
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(
                storage_path=snapshots,
                stop=_Stopper(supervisor),
                callbacks=[_Events(supervisor, log)],
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                verbose=0,
            ),
        ).fit()
