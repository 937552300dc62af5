"""A trial of a run folder, in its own process."""

import math
import sys
import tempfile
import time
import traceback
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray

from longrein_base.errors import LongreinError, ProcessLostError
from longrein_base.redaction import redacted_text
from longrein_base.storage import StorageError, is_disk_full
from longrein_cluster.tuning.crashes import start_marker
from longrein_cluster.tuning.messages import Assignment, Failure, Report
from longrein_cluster.tuning.trainable import Trainable
from longrein_experiments.runs.objective import Objective
from longrein_experiments.runs.stored_settings import read_policies
from longrein_policy.file import to_bytes
from longrein_training.checkpoint import Checkpoint
from longrein_training.health import watchdog
from longrein_training.history import Row
from longrein_training.settings.fields import seconds

if TYPE_CHECKING:
    from longrein_training.trainer import Training

_UPLOAD_PAUSES = (1, 2, 4, 8, 15, 30)
_POLL_SECONDS = 0.25


class RunTrial(Trainable):
    """The driver sends it an Assignment, and gets a Report or a Failure with each result.

    Errors travel as results, so anything that Tune sees fail is a lost process or a failed save. A checkpoint is
    written to the node's disk, and Tune stores it while training goes on. Tune itself asks only for the last.
    A policy that is to be evaluated is stored by the same thread, so no later checkpoint exists without it.
    """

    def setup(self, config: dict[str, Any]) -> None:
        self._assignment: Assignment = config["assignment"]
        self.pauses, self._rows_sent = self._assignment.pauses, 0
        self._notes: list[str] = []
        self._saved_steps = math.inf  # Until the trial has begun, there is nothing to save.
        self._uploader = ThreadPoolExecutor(1)
        self._upload: Future[Any] | None = None
        self._policies: deque[tuple[int, Future[None]]] = deque()  # Steps, and the write.
        self._has_paused = False
        self._awaited: int | None = None  # The step whose evaluation decides whether the trial stops early.

    def step(self) -> dict[str, Any]:
        try:
            trainer = self.trainer or self._begin()
            result = self._await_evaluation(trainer) if self._awaited else super().step()
            policies = self._stored_policies(wait=trainer.done or self._has_paused)
        except Exception as error:
            is_ray = isinstance(error, ray.exceptions.RayError) and not isinstance(error, ray.exceptions.RayTaskError)
            is_outage = self._assignment.remote and isinstance(error, StorageError)
            if is_ray or is_outage or isinstance(error, ProcessLostError):
                raise  # Another try may work.
            return {"message": self._failure(error), "done": True}
        saved = self._uploaded(wait=result["should_checkpoint"])
        if result["should_checkpoint"] and not trainer.done:
            self._upload = self._uploader.submit(self._store, self._stage())
        rows, notes = trainer.history.rows[self._rows_sent :], self._notes.copy()
        self._rows_sent += len(rows)
        self._notes.clear()
        score = None if math.isnan(result["return_mean"]) else result["return_mean"]
        report = Report(trainer.steps, result["seconds"], score, trainer.done, rows, notes, saved, policies)
        return {"message": report, "done": trainer.done, "should_checkpoint": trainer.done}

    def save(self, checkpoint_dir: str | None = None) -> Any:
        self._uploaded(wait=True)
        self._stored_policies(wait=True)
        return self._store(self._stage())

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        """`_stage` has filled the folder."""

    def cleanup(self) -> None:
        super().cleanup()
        watchdog.start(None)

    def _failure(self, error: Exception) -> Failure:
        """An error of the environment leaves the last whole iteration, which is worth keeping."""
        env_kwargs = self._assignment.settings.env_kwargs
        if not isinstance(error, LongreinError):
            return Failure(redacted_text(traceback.format_exc(), env_kwargs), self._uploaded(wait=True))
        saved, trainer = self._uploaded(wait=True), self.trainer
        if trainer and trainer.steps > self._saved_steps:
            with suppress(LongreinError, OSError):  # The first error is the one to tell.
                self._upload = self._uploader.submit(self._store, self._stage())
                saved = self._uploaded(wait=True) or saved
        rows = trainer.history.rows[self._rows_sent :] if trainer else []
        return Failure(redacted_text(str(error), env_kwargs), saved, rows)

    def _begin(self) -> "Training":
        assignment = self._assignment
        print(start_marker(assignment.name), file=sys.stderr, flush=True)
        # A simulator that is merely slow must get through on some try.
        watchdog.start(seconds(assignment.settings.health.hang_timeout) * 2 ** min(assignment.retries, 3))
        trainer = self._open(assignment.settings, read_policies(assignment.sources), self._notes.append)
        if assignment.checkpoint:
            trainer.restore(Checkpoint.open(assignment.checkpoint))
        self._saved_steps, self._seconds = trainer.steps, trainer.seconds
        if assignment.waits:
            self._awaited = trainer.steps
        if trainer.done:  # Its budget was lowered to where it stood.
            is_stored = assignment.evaluations.policy(trainer.steps).is_file()
            self._end_row(trainer, {}, evaluate=bool(trainer.settings.evaluate.every) and not is_stored)
        return trainer

    def _iterate(self, trainer: "Training") -> None:
        steps_before, every = trainer.steps, trainer.settings.evaluate.every
        lr = trainer.step()["lr"]
        self._has_paused = any(steps_before < pause <= trainer.steps for pause in self.pauses)
        seconds_before, self._seconds = self._seconds, trainer.seconds
        is_due = bool(every) and (trainer.done or self._has_paused)  # At a rung, this may be its last policy.
        if isinstance(every, str):
            is_due |= self._seconds // seconds(every) > seconds_before // seconds(every)
        elif every:
            is_due |= trainer.steps // every > steps_before // every
        if self._has_paused and Objective(trainer.settings.objective).is_evaluated and not trainer.done:
            self._awaited = trainer.steps
        if is_due or self._has_paused:
            self._end_row(trainer, {"lr": lr}, evaluate=is_due)

    def _end_row(self, trainer: "Training", columns: Row, *, evaluate: bool) -> None:
        rows = trainer.history.rows
        if not (rows and rows[-1]["steps"] == trainer.steps):
            trainer.history.end_row(trainer.progress() | columns)
        if evaluate:
            write = partial(self._assignment.evaluations.policy(trainer.steps).write_bytes, to_bytes(trainer.policy()))
            self._policies.append((trainer.steps, self._uploader.submit(self._with_retries, write)))

    def _await_evaluation(self, trainer: "Training") -> dict[str, Any]:
        """The driver knows a result before it is stored, so it gives its verdict on this report at the latest."""
        time.sleep(_POLL_SECONDS)
        with suppress(StorageError):
            evaluations = self._assignment.evaluations
            is_coming = self._policies or evaluations.policy(trainer.steps).is_file()
            result = evaluations.result(trainer.steps)
            if not (is_coming and Objective(trainer.settings.objective).is_evaluated) or result:
                self._awaited = None
        return trainer.progress() | {"should_checkpoint": False}

    def _stored_policies(self, *, wait: bool) -> tuple[int, ...]:
        stored = []
        while self._policies and (wait or self._policies[0][1].done()):
            steps, write = self._policies.popleft()
            if error := write.exception():
                if self._awaited == steps:
                    self._awaited = None
                self._notes.append(f"Warning: the policy at step {steps:,} is not evaluated. {error}")
            else:
                stored.append(steps)
        return tuple(stored)

    def _is_checkpoint_due(self, trainer: "Training", first_steps: int) -> bool:
        """One that is due by the clock waits for its turn. For one that is due by steps, training does."""
        is_busy = self._upload and not self._upload.done() and isinstance(trainer.settings.checkpoint.every, str)
        return not is_busy and super()._is_checkpoint_due(trainer, first_steps)

    def _stage(self) -> "tempfile.TemporaryDirectory[str]":
        """Tune's own staging folder would be left behind, replay buffer and all, by every save that fails."""
        staging = tempfile.TemporaryDirectory(dir=self.logdir)
        super().save_checkpoint(staging.name)
        self._saved_steps = self.trainer.steps if self.trainer else 0
        return staging

    def _store(self, staging: "tempfile.TemporaryDirectory[str]") -> Any:
        with staging:
            return self._with_retries(partial(super().save, staging.name))

    def _with_retries(self, write: Callable[[], Any]) -> Any:
        if not self._assignment.remote:
            return write()
        for pause in _UPLOAD_PAUSES:
            try:
                return write()
            except (OSError, StorageError) as error:
                if is_disk_full(error):
                    raise
                time.sleep(pause)
        return write()

    def _uploaded(self, *, wait: bool) -> str | None:
        """The folder of the checkpoint that was under way, once it is stored."""
        if not (self._upload and (wait or self._upload.done())):
            return None
        upload, self._upload = self._upload, None
        try:
            return Path(upload.result().checkpoint.path).name
        except OSError as error:
            if not self._assignment.remote:
                raise
            self._notes.append(f"Warning: a checkpoint could not be stored, and training goes on to the next. {error}")
            return None
