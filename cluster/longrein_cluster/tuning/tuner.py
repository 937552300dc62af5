"""A fresh Tuner for each launch, steered by the Supervisor. Tune's own snapshot is never read back."""

import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from ray import tune
from ray.air.execution._internal.actor_manager import RayActorManager
from ray.exceptions import OutOfMemoryError, RayActorError, RayTaskError
from ray.tune.search import Searcher

from longrein_cluster.runtime.connect import environment
from longrein_cluster.tuning.messages import Failure
from longrein_cluster.tuning.run_trial import RunTrial
from longrein_cluster.tuning.supervisor import Supervisor
from longrein_experiments.runs.records import CHECKPOINTS_FOLDER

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
        if assignment := self.supervisor.next_assignment(trial_id):
            return {"assignment": assignment}
        return Searcher.FINISHED if self.supervisor.is_finished else None

    def on_trial_complete(self, *args: Any, **kwargs: Any) -> None:
        pass

    def save_to_dir(self, *args: Any, **kwargs: Any) -> None:
        pass


class _Stopper(_Hook, tune.Stopper):
    should_stop: Callable[[], bool]

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        message = result.pop("message")
        if isinstance(message, Failure):
            self.supervisor.failed(trial_id, message)
            return True
        stops = self.supervisor.reported(trial_id, message)
        result["should_checkpoint"] |= stops
        return stops

    def stop_all(self) -> bool:
        self.supervisor.watch()
        if self.should_stop():
            self.supervisor.stop()
        return self.supervisor.must_end


class _Events(_Hook, tune.Callback):
    def on_trial_start(self, trial: Any, **info: Any) -> None:
        self.supervisor.started(trial.trial_id)

    def on_checkpoint(self, trial: Any, checkpoint: Any, **info: Any) -> None:
        self.supervisor.saved_last(trial.trial_id, Path(checkpoint.path).name)

    def on_trial_error(self, trial: Any, **info: Any) -> None:
        self.supervisor.lost(trial.trial_id, _error_of(trial))


def _error_of(trial: Any) -> BaseException | None:
    """Tune gives its callbacks no exception. It has just pickled this one to its own scratch folder, on this node."""
    if not trial.pickled_error_file:
        return None
    error = pickle.loads(Path(trial.pickled_error_file).read_bytes())
    return error.cause if isinstance(error, RayTaskError) else error


@contextmanager
def _every_loss_as_an_actor_error() -> Iterator[None]:
    """Tune ends the whole experiment on any other of Ray's errors, such as that for a process killed for its memory."""
    usual = RayActorManager._actor_task_failed

    def task_failed(manager: Any, tracked_actor_task: Any, exception: Exception) -> None:
        if not isinstance(exception, RayActorError | RayTaskError):
            is_memory = isinstance(exception, OutOfMemoryError)
            reason = "Ray ended it, as its node was running out of memory." if is_memory else str(exception)
            exception = RayActorError(error_msg=reason)
        usual(manager, tracked_actor_task, exception)

    RayActorManager._actor_task_failed = task_failed
    try:
        yield
    finally:
        RayActorManager._actor_task_failed = usual


def run_trials(supervisor: Supervisor, pending: int, should_stop: Callable[[], bool]) -> None:
    """Returns when every trial has ended, or has saved after `should_stop`. Tune asks for `pending` trials ahead."""
    location, allocation = supervisor.run.location.absolute(), supervisor.allocation
    stopper = _Stopper().steered_by(supervisor)
    stopper.should_stop = should_stop
    with (
        environment({**_TUNE_ENVIRONMENT, "TUNE_MAX_PENDING_TRIALS_PG": str(pending)}),
        _every_loss_as_an_actor_error(),
    ):
        tune.Tuner(
            tune.with_resources(RunTrial, tune.PlacementGroupFactory(allocation.bundles, allocation.strategy)),
            tune_config=tune.TuneConfig(
                search_alg=_Queue().steered_by(supervisor),
                num_samples=-1,
                reuse_actors=True,
                trial_name_creator=lambda trial: trial.config["assignment"].name,
                trial_dirname_creator=lambda trial: trial.config["assignment"].folder,
            ),
            run_config=tune.RunConfig(
                name=CHECKPOINTS_FOLDER,
                storage_path=location.path,
                storage_filesystem=None if location.is_local else location.filesystem,
                stop=stopper,
                callbacks=[_Events().steered_by(supervisor)],
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                verbose=0,
            ),
        ).fit()
