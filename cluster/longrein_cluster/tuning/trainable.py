"""A Trainer as a Tune Trainable."""

import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray
from ray import tune

from longrein_base.storage import Location
from longrein_experiments.console import say
from longrein_experiments.runs.opening import TRAINABLE, open_settings, read_given
from longrein_experiments.runs.stored_settings import settings_for
from longrein_policy.policy import Policy
from longrein_training import process
from longrein_training.algorithms import ALGORITHMS
from longrein_training.checkpoint import Checkpoint
from longrein_training.envs.interface import EnvRequest
from longrein_training.settings.fields import seconds
from longrein_training.settings.schema import Settings

if TYPE_CHECKING:
    from longrein_training.trainer import Training

# A report costs a few milliseconds, and a stop waits for the next. `ray job stop` allows three seconds in all.
_REPORT_SECONDS = 0.5


class Trainable(tune.Trainable):
    """For a Tuner of your own. `config` holds Longrein's settings; the trial uses the one seed in `seeds`."""

    trainer: "Training | None" = None
    pauses: tuple[int, ...] = ()  # Steps at which a report is wanted.

    def setup(self, config: dict[str, Any]) -> None:
        settings, sources = open_settings(read_given(config), TRAINABLE, lambda _: bool(ray.get_gpu_ids()))
        self._open(settings, sources, say)

    def step(self) -> dict[str, Any]:
        trainer = self.trainer
        assert trainer
        first_steps, began = trainer.steps, time.monotonic()
        is_due = trainer.done
        while not is_due:
            self._iterate(trainer)
            is_due = trainer.done or self._is_checkpoint_due(trainer, first_steps)
            reached_pause = any(first_steps < pause <= trainer.steps for pause in self.pauses)
            if reached_pause or time.monotonic() - began >= _REPORT_SECONDS:
                break
        last_row = trainer.history.rows[-1] if trainer.history.rows else {}
        return {**last_row, **trainer.progress(), "done": trainer.done, "should_checkpoint": is_due}

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        assert self.trainer
        self.trainer.snapshot().write(Path(checkpoint_dir))
        self._saved_at = time.monotonic()

    def load_checkpoint(self, checkpoint_dir: Any) -> None:
        assert self.trainer
        checkpoint, settings = Checkpoint.open(Location.parse(checkpoint_dir)), self.trainer.settings
        fitting = settings_for(checkpoint, settings)
        if fitting != settings:  # Tune's config says nothing of the rules that an older checkpoint keeps.
            sources = self.trainer.trial.sources
            self.cleanup()
            self._open(fitting, sources, say)
        self.trainer.restore(checkpoint)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.cleanup()
        self.setup(new_config)
        return True

    def cleanup(self) -> None:
        trainer, self.trainer = self.trainer, None
        if trainer:
            trainer.close()
            process.release_compiled_code()

    def _open(self, settings: Settings, sources: Mapping[str, Policy], tell: Callable[[str], None]) -> "Training":
        process.share_gpu()
        if not ray.get_gpu_ids():
            process.hide_gpus()
        if settings.engine == "jax":
            process.import_and_freeze(ALGORITHMS[settings.algo].implementation.partition(":")[0])
        from longrein_training.trainer import Training

        resources = self.trial_resources
        cpus, gpus = (resources.head_cpus, resources.required_resources.get("GPU", 0)) if resources else (1, 0)
        self.trainer = Training(EnvRequest(settings, max(1, int(cpus))), sources, tell)
        self.trainer.describe(gpus)
        self._saved_at = time.monotonic()
        return self.trainer

    def _iterate(self, trainer: "Training") -> None:
        trainer.step()

    def _is_checkpoint_due(self, trainer: "Training", first_steps: int) -> bool:
        every = trainer.settings.checkpoint.every
        if isinstance(every, str):
            return time.monotonic() - self._saved_at >= seconds(every)
        return trainer.steps // every > first_steps // every
