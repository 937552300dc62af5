"""A fresh Tuner for each launch, steered by the Supervisor. Tune's own snapshot is never read back."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from ray import tune
from ray.tune.search import Searcher

from longrein_cluster.connect import environment
from longrein_cluster.runs import TUNE_FOLDER
from longrein_cluster.tuning.placement import Share
from longrein_cluster.tuning.supervisor import Supervisor
from longrein_cluster.tuning.trainable import RunTrial

_TUNE_ENVIRONMENT = {
    "RAY_CHDIR_TO_TRIAL_DIR": "0",  # Environments find their modules and assets from the working folder.
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000000",
}


class _Hook:
    """Tune copies and pickles its hooks. The supervisor must stay the one object, and out of the pickles."""

    supervisor: Supervisor

    def steered_by(self, supervisor: Supervisor) -> Self:
        self.supervisor = supervisor
        return self

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {}


class _Queue(_Hook, Searcher):
    def suggest(self, trial_id: str) -> Any:
        # While any trial runs, it may yet be lost and need another turn.
        return self.supervisor.next_config(trial_id) or (Searcher.FINISHED if self.supervisor.is_idle else None)

    def on_trial_complete(self, *args: Any, **kwargs: Any) -> None:
        pass

    def save_to_dir(self, *args: Any, **kwargs: Any) -> None:
        pass


class _Judge(_Hook, tune.Stopper):
    should_stop: Callable[[], bool]

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return self.supervisor.reported(trial_id, result)

    def stop_all(self) -> bool:
        self.supervisor.watch_for_waiting()
        self.supervisor.stopping |= self.should_stop()
        return self.supervisor.stopping and not self.supervisor.has_unsaved_work


class _Events(_Hook, tune.Callback):
    def on_trial_start(self, trial: Any, **info: Any) -> None:
        self.supervisor.started(trial.trial_id)

    def on_checkpoint(self, trial: Any, checkpoint: Any, **info: Any) -> None:
        self.supervisor.saved(trial.trial_id, Path(checkpoint.path).name)

    def on_trial_error(self, trial: Any, **info: Any) -> None:
        self.supervisor.lost(trial.trial_id, Path(trial.error_file).read_text())


def run_trials(supervisor: Supervisor, share: Share, pending: int, should_stop: Callable[[], bool]) -> None:
    """Returns when every trial has ended, or has saved after `should_stop`. Tune asks for `pending` trials ahead."""
    location = supervisor.run.location.absolute()
    judge = _Judge().steered_by(supervisor)
    judge.should_stop = should_stop
    with environment({**_TUNE_ENVIRONMENT, "TUNE_MAX_PENDING_TRIALS_PG": str(pending)}):
        tune.Tuner(
            tune.with_resources(RunTrial, tune.PlacementGroupFactory(share.bundles, share.strategy)),
            tune_config=tune.TuneConfig(
                search_alg=_Queue().steered_by(supervisor),
                num_samples=-1,
                reuse_actors=True,
                trial_name_creator=lambda trial: trial.config["name"],
                trial_dirname_creator=lambda trial: trial.config["folder"],
            ),
            run_config=tune.RunConfig(
                name=TUNE_FOLDER,
                storage_path=location.path,
                storage_filesystem=location.filesystem,
                stop=judge,
                callbacks=[_Events().steered_by(supervisor)],
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                verbose=0,
            ),
        ).fit()
