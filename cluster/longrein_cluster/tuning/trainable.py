"""A Trainer as a Tune Trainable."""

import errno
import gc
import json
import math
import os
import tempfile
import time
import traceback
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray
from ray import tune

from longrein_cluster.sources import load_source
from longrein_policy.errors import InputError, LongreinError
from longrein_policy.storage import Location
from longrein_training.checkpoint import Checkpoint
from longrein_training.settings.resolve import dotted, resolve
from longrein_training.settings.schema import seconds

if TYPE_CHECKING:
    from longrein_training.trainer import Trainer

# A report costs a few milliseconds, and a stop waits for the next. `ray job stop` allows three seconds in all.
_REPORT_SECONDS = 0.5
_UPLOAD_PAUSES = (1, 2, 4, 8, 15, 30)


@cache
def _import_quickly(module: str) -> None:
    """Modules live as long as the process, so the garbage collector need not walk them, now or during training."""
    gc.disable()
    try:
        import_module(module)
        gc.freeze()
    finally:
        gc.enable()


class Trainable(tune.Trainable):
    """For a Tuner of your own. `config` holds Longrein's settings; the trial uses the one seed in `seeds`."""

    trainer: "Trainer | None" = None
    pauses: tuple[int, ...] = ()  # Steps at which a report is wanted.

    def setup(self, config: dict[str, Any]) -> None:
        settings = resolve(dotted(config))
        if len(settings.seeds) > 1 or settings.sweep.params:
            raise InputError("In a Tuner of your own, a trial takes one seed and no 'sweep'. Use Tune's search spaces.")
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Trials may share a GPU.
        if not ray.get_gpu_ids():  # Ray does not hide a node's GPUs from a trial that asked for none.
            os.environ.update(JAX_PLATFORMS="cpu", CUDA_VISIBLE_DEVICES="")
        if settings.engine == "jax":
            _import_quickly("longrein_training.learners.engine")
        from longrein_training.trainer import Trainer

        cpus = max(1, int(self.trial_resources.head_cpus)) if self.trial_resources else 1
        start = load_source(settings.init_from).policy if settings.init_from else None
        self.trainer = Trainer(settings, settings.seeds[0], cpus, start)
        self._saved = time.monotonic()

    def step(self) -> dict[str, Any]:
        trainer = self.trainer
        assert trainer
        every, first, began = trainer.settings.checkpoint.every, trainer.steps, time.monotonic()
        is_due = trainer.done
        while not is_due:
            trainer.step()
            now = time.monotonic()
            is_due = trainer.done or (
                now - self._saved >= seconds(every)
                if isinstance(every, str)
                else trainer.steps // every > first // every
            )
            if now - began >= _REPORT_SECONDS or any(first < pause <= trainer.steps for pause in self.pauses):
                break
        latest = {"steps": trainer.steps, "seconds": trainer.seconds, **trainer.engine.statistics()}
        return {**(trainer.history or [{}])[-1], **latest, "done": trainer.done, "should_checkpoint": is_due}

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        assert self.trainer
        self.trainer.save(Path(checkpoint_dir))
        self._saved = time.monotonic()

    def load_checkpoint(self, checkpoint_dir: Any) -> None:
        assert self.trainer
        self.trainer.restore(Checkpoint.open(Location.parse(checkpoint_dir)))

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.cleanup()
        self.setup(new_config)
        return True

    def cleanup(self) -> None:
        trainer, self.trainer = self.trainer, None
        if trainer:
            trainer.close()


class RunTrial(Trainable):
    """A trial of a run folder. The driver names the checkpoint to go on from, and gets rows, notes and errors back.

    Errors travel as results, so anything that Tune sees fail is a lost process or upload, and worth a retry.
    """

    def setup(self, config: dict[str, Any]) -> None:
        self._order = json.loads(config["order"])  # As text, since Tune looks for search spaces inside a dict.
        self._rows_sent = 0

    def step(self) -> dict[str, Any]:
        try:
            notes = [] if self.trainer else self._begin()
            result = super().step()
        except Exception as error:
            if isinstance(error, ray.exceptions.RayError) and not isinstance(error, ray.exceptions.RayTaskError):
                raise  # One of the trial's other processes is lost.
            return {"error": str(error) if isinstance(error, LongreinError) else traceback.format_exc(), "done": True}
        assert self.trainer
        rows, self._rows_sent = self.trainer.history[self._rows_sent :], len(self.trainer.history)
        score = None if math.isnan(result["return_mean"]) else float(result["return_mean"])
        return {**result, "return_mean": score, "rows": rows, "notes": notes}

    def save(self, checkpoint_dir: str | None = None) -> Any:
        """Ride out a short outage of the storage, as the state is still in memory."""
        # Tune's own staging folder would be left behind, replay buffer and all, by every save that fails.
        with tempfile.TemporaryDirectory(dir=self.logdir) as staging:
            for pause in _UPLOAD_PAUSES if self._order["remote"] else ():
                try:
                    return super().save(staging)
                except OSError as error:
                    if error.errno == errno.ENOSPC:
                        raise
                    time.sleep(pause)
            return super().save(staging)

    def _begin(self) -> list[str]:
        super().setup(self._order["settings"])
        trainer, self.pauses = self.trainer, tuple(self._order["pauses"])
        assert trainer
        notes = trainer.engine.notes(self.trial_resources.required_resources.get("GPU", 0))
        if checkpoint := self._order["checkpoint"]:
            notes += trainer.restore(Checkpoint.open(Location.parse(checkpoint)))
        return notes
