"""`longrein.Trainable`, which puts a trial's training under a Tuner and a scheduler of the user's own."""

import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray
from ray import tune

from longrein_base.storage import Location
from longrein_cluster.tuning.worker_room import WorkerRoom, room_under_own_tuner
from longrein_cluster.workers import RayWorkers
from longrein_experiments.console import say
from longrein_experiments.launching.trial_loop import REPORT_SECONDS, CheckpointTimer
from longrein_experiments.runs.opening import TRAINABLE, open_settings, read_given
from longrein_experiments.runs.stored_settings import settings_for
from longrein_policy.policy import Policy
from longrein_training import process
from longrein_training.algorithms import ALGORITHMS
from longrein_training.checkpoint import Checkpoint
from longrein_training.engines import ENGINES
from longrein_training.envs.interface import EnvRequest
from longrein_training.health import watchdog
from longrein_training.settings.fields import seconds
from longrein_training.settings.schema import Settings

if TYPE_CHECKING:
    from longrein_training.trainer import Training


class Trainable(tune.Trainable):
    """A trial for a Tuner of your own. `config` holds Longrein's settings, with one seed in `seeds`.

    It reports twice a second, and at each checkpoint that `checkpoint.every` asks for.
    """

    trainer: "Training"
    pauses: tuple[int, ...] = ()  # Further steps at which to report, which a subclass may set.
    _timer: CheckpointTimer

    def setup(self, config: dict[str, Any]) -> None:
        self._open(*open_settings(read_given(config), TRAINABLE, lambda _: bool(ray.get_gpu_ids())))

    def step(self) -> dict[str, Any]:
        training, deadline = self.trainer, time.monotonic() + REPORT_SECONDS
        latest, first_steps = {}, training.steps
        while not training.done:
            latest["lr"] = training.step()["lr"]  # The history's last row may be from before a scheduler changed it.
            is_at_pause = any(first_steps < pause <= training.steps for pause in self.pauses)
            if is_at_pause or self._timer.is_due or time.monotonic() >= deadline:
                break
        last_row = training.history.rows[-1] if training.history.rows else {}
        is_due = training.done or self._timer.is_due
        if is_due:  # Not only in `save_checkpoint`, since Tune skips the save of a trial that a scheduler replaces.
            self._timer = CheckpointTimer(training)
        return last_row | training.progress() | latest | {"done": training.done, "should_checkpoint": is_due}

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        self.trainer.snapshot().write(Path(checkpoint_dir))
        self._timer = CheckpointTimer(self.trainer)

    def load_checkpoint(self, checkpoint_dir: Any) -> None:
        """Go on from a checkpoint, which may be another trial's, with this trial's settings."""
        checkpoint = Checkpoint.open(Location.parse(checkpoint_dir))
        fitting = settings_for(checkpoint, self.trainer.settings)
        if fitting != self.trainer.settings:  # Tune's config says nothing of the rules that an old checkpoint keeps.
            self.cleanup()
            self._open(fitting, self.trainer.trial.sources)
        self.trainer.restore(checkpoint)
        self._timer = CheckpointTimer(self.trainer)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.cleanup()
        self.setup(new_config)
        return True

    def cleanup(self) -> None:
        self.trainer.close()
        process.release_compiled_code()

    def _open(self, settings: Settings, sources: Mapping[str, Policy]) -> None:
        self.trainer = open_training(self, settings, sources, say, room=room_under_own_tuner(settings))
        self._timer = CheckpointTimer(self.trainer)


def open_training(
    actor: tune.Trainable,
    settings: Settings,
    sources: Mapping[str, Policy],
    tell: Callable[[str], None],
    *,
    room: WorkerRoom,
    marker: str = "",
) -> "Training":
    """Prepare a Tune actor's process, and open a training on the cores and GPUs that Tune has given it.

    Each of its workers prints the `marker` first.
    """
    resources = actor.trial_resources
    cpus, gpus = (max(1, int(resources.head_cpus)), resources.required_resources.get("GPU", 0)) if resources else (1, 0)
    on_own_cores, elsewhere = room.counts(settings, cpus)
    # They start now, to do their imports while this process does its own.
    hang_seconds = watchdog.limit() or seconds(settings.health.hang_timeout)
    workers = RayWorkers(on_own_cores, elsewhere, cpus, hang_seconds, marker) if on_own_cores + elsewhere > 1 else None

    process.share_gpu()
    if not ray.get_gpu_ids():
        process.hide_gpus()
    if ENGINES[settings.engine].uses_jax:
        process.import_and_freeze(ALGORITHMS[settings.algo].implementation.partition(":")[0])
    from longrein_training.trainer import Training

    training = Training(EnvRequest(settings, cpus), sources, tell, workers)
    training.describe(gpus)
    return training
