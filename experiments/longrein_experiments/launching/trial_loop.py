"""A trial's loop, in the trial's own process: when to checkpoint, evaluate, wait at a rung, report and fail."""

import math
import time
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import Executor, Future
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from longrein_base.errors import LongreinError, ProcessLostError
from longrein_base.redaction import redacted_text
from longrein_base.storage import StorageError
from longrein_experiments.launching.evaluation_queue import EvaluationQueue
from longrein_experiments.launching.messages import Assignment, Progress, Report, Stop
from longrein_experiments.launching.uploads import DiskFullError, SaveError, Uploader
from longrein_experiments.runs.checkpoints import STOPPED_EARLY
from longrein_experiments.runs.objective import Objective
from longrein_experiments.runs.records import State
from longrein_experiments.runs.stored_settings import read_policies
from longrein_policy.file import to_bytes
from longrein_policy.policy import Policy
from longrein_training.checkpoint import Checkpoint
from longrein_training.history import Row
from longrein_training.settings.fields import seconds
from longrein_training.settings.schema import Settings

if TYPE_CHECKING:
    from longrein_training.trainer import Training

# A report costs a few milliseconds, and a stop waits for the next. `ray job stop` allows three seconds in all.
REPORT_SECONDS = 0.5


@dataclass(frozen=True)
class Host:
    """What the process that runs a trial supplies."""

    open_training: Callable[[Settings, Mapping[str, Policy], Callable[[str], None]], "Training"]
    executor: Executor  # For evaluations.
    scratch: Path  # A folder on this node's disk.
    is_loss: Callable[[Exception], bool] = lambda _: False  # Whether an error means that the cluster lost a process.


class CheckpointTimer:
    """Tells when `checkpoint.every` has passed, or a stage has ended. Make a new one at each save."""

    def __init__(self, training: "Training") -> None:
        self._training, self._started = training, time.monotonic()
        self.saved_steps = training.steps

    @property
    def has_stage_ended(self) -> bool:
        stage_at = self._training.settings.stage_at
        return stage_at(self._training.steps) > stage_at(self.saved_steps)

    @property
    def is_due(self) -> bool:
        if self.has_stage_ended:
            return True
        every = self._training.settings.checkpoint.every
        if isinstance(every, str):
            return time.monotonic() - self._started >= seconds(every)
        return self._training.steps // every > self.saved_steps // every


class TrialLoop:
    """Runs one attempt. Call `step` until its report is the last, and `stop` if the driver answers with a `Stop`."""

    def __init__(self, assignment: Assignment, host: Host) -> None:
        self._assignment, self._host, self._settings = assignment, host, assignment.settings
        self._uploader = Uploader(host.scratch)
        self._evaluations = EvaluationQueue(assignment, host.executor, self._uploader)
        self._training: Training | None = None
        self._closing = ExitStack()  # Closes the training, once.
        self._timer: CheckpointTimer | None = None  # None until there is something to save.
        self._upload: Future[str] | None = None
        self._rungs = assignment.undecided  # Those that it has reached and not yet reported.
        self._stop: Stop | None = "stopped" if assignment.is_stopped else None
        self._has_ended = assignment.folder is None
        self._report, self._rows_reported, self._seconds = Report(), 0, 0.0

    def step(self) -> Report:
        """Work for about half a second, and report. This raises only for a fault that another try may not meet."""
        report = self._report = Report()
        if self._has_ended:
            self._evaluations.wait(REPORT_SECONDS)
        else:
            self._advance_or_fail()
        self._evaluations.take_finished(report)
        if self._rungs and not self._awaits_evaluation:
            report.rungs, self._rungs = self._rungs, []
        if self._training:
            report.rows = self._training.history.rows[self._rows_reported :]
            self._rows_reported += len(report.rows)
        report.is_last = self._has_ended and (self._stop == "interrupted" or not self._evaluations)
        if report.ending and not report.is_last:
            self._closing.close()  # Its workers and simulators need not wait for the evaluations.
            if (left := len(self._evaluations)) > 1:
                report.notes.append(f"{self._assignment.name}: training has ended. Waiting for {left:,} evaluations.")
        return report

    def stop(self, why: Stop) -> None:
        """Have the next step store a last checkpoint. An interrupted trial leaves its evaluations to a resume."""
        self._stop = why

    def close(self) -> None:
        self._evaluations.cancel()
        self._uploader.thread.shutdown(wait=False, cancel_futures=True)
        self._closing.close()

    @property
    def _awaits_evaluation(self) -> bool:
        """Tell whether the verdict at a rung needs an evaluation that is not in yet."""
        is_needed = Objective(self._settings.objective).is_evaluated
        return is_needed and self._training is not None and self._training.steps in self._evaluations

    def _advance_or_fail(self) -> None:
        try:
            self._advance(self._training or self._begin())
        except DiskFullError:
            self._report.is_disk_full = True
            self._report.ending = self._stop = "interrupted"
        except Exception as error:
            if self._is_transient(error):
                raise
            self._fail(error)
        self._has_ended = self._report.ending is not None

    def _begin(self) -> "Training":
        assignment = self._assignment
        sources = read_policies(assignment.sources)
        training = self._training = self._host.open_training(self._settings, sources, self._tell)
        self._closing.callback(training.close)
        if assignment.checkpoint:
            training.restore(Checkpoint.open(assignment.checkpoint))
        self._timer, self._seconds = CheckpointTimer(training), training.seconds
        if training.done:  # Its budget was lowered to where it stood.
            self._end_row(training, {})
            if self._settings.evaluate.every and not assignment.evaluations.policy(training.steps).is_file():
                self._evaluate(training)
        return training

    def _advance(self, training: "Training") -> None:
        if not (training.done or self._stop or self._rungs):
            self._train(training)
        elif self._awaits_evaluation and not self._stop:
            self._evaluations.wait(REPORT_SECONDS)

        ending: State | None = "done" if training.done else self._stop
        if ending or self._is_checkpoint_due:
            self._save(training, ending)
        self._take_upload(wait=ending is not None, is_last=ending is not None)
        score = training.progress()["return_mean"]
        self._report.progress = Progress(training.steps, training.seconds, None if math.isnan(score) else score)
        self._report.ending = ending

    def _train(self, training: "Training") -> None:
        """Iterate until a report or a checkpoint is due, or until a rung or the budget is reached."""
        deadline = time.monotonic() + REPORT_SECONDS
        while True:
            steps_before = training.steps
            lr = training.step()["lr"]
            self._rungs = [rung for rung in self._assignment.rungs if steps_before < rung <= training.steps]
            may_be_last = training.done or bool(self._rungs)
            is_evaluated = self._is_evaluation_due(training, steps_before, may_be_last)
            if self._rungs or is_evaluated:
                self._end_row(training, {"lr": lr})
            if is_evaluated:
                self._evaluate(training)
            if may_be_last or self._is_checkpoint_due or time.monotonic() >= deadline:
                return

    def _is_evaluation_due(self, training: "Training", steps_before: int, may_be_last: bool) -> bool:
        every = self._settings.evaluate.every
        seconds_before, self._seconds = self._seconds, training.seconds
        if every is None:
            return False
        if isinstance(every, str):
            return may_be_last or self._seconds // seconds(every) > seconds_before // seconds(every)
        return may_be_last or training.steps // every > steps_before // every

    def _evaluate(self, training: "Training") -> None:
        self._evaluations.add(training.steps, to_bytes(training.policy()))

    def _end_row(self, training: "Training", columns: Row) -> None:
        """Make sure that the history has a row at this step, for a verdict or an evaluation to refer to."""
        rows = training.history.rows
        if not (rows and rows[-1]["steps"] == training.steps):
            training.history.end_row(training.progress() | columns)

    @property
    def _is_checkpoint_due(self) -> bool:
        """Tell whether to save. An upload puts off a save that is due by the clock, but not one due by steps."""
        is_uploading = self._upload is not None and not self._upload.done()
        if is_uploading and isinstance(self._settings.checkpoint.every, str):
            return self._timer is not None and self._timer.has_stage_ended
        return self._timer is not None and self._timer.is_due

    def _save(self, training: "Training", ending: State | None) -> None:
        assert self._assignment.folder
        self._take_upload(wait=True)
        snapshot = training.snapshot()
        if ending == "stopped":
            snapshot = replace(snapshot, details={**snapshot.details, STOPPED_EARLY: True})
        self._upload = self._uploader.save(snapshot, self._assignment.folder)
        self._timer = CheckpointTimer(training)

    def _take_upload(self, *, wait: bool, is_last: bool = False) -> None:
        """Report the checkpoint that was on its way, once it is stored."""
        if not (self._upload and (wait or self._upload.done())):
            return
        upload, self._upload = self._upload, None
        try:
            self._report.saved.append(upload.result())
        except SaveError as error:
            if is_last or self._is_run_local:
                raise
            self._tell(f"Warning: {error} Training goes on to the next.")

    def _fail(self, error: Exception) -> None:
        """End with the error. One that the environment raised leaves a whole iteration, which is worth saving."""
        is_explained = isinstance(error, LongreinError)
        text = str(error) if is_explained else "".join(traceback.format_exception(error))
        self._report.ending, self._report.error = "failed", redacted_text(text, self._settings.env_kwargs)
        with suppress(LongreinError):  # The first error is the one to tell.
            self._take_upload(wait=True)
            if is_explained and self._training and self._timer and self._training.steps > self._timer.saved_steps:
                self._save(self._training, "failed")
                self._take_upload(wait=True)

    def _is_transient(self, error: Exception) -> bool:
        is_outage = isinstance(error, StorageError) and not self._is_run_local
        return is_outage or isinstance(error, SaveError | ProcessLostError) or self._host.is_loss(error)

    @property
    def _is_run_local(self) -> bool:
        return self._assignment.evaluations.folder.is_local

    def _tell(self, note: str) -> None:
        self._report.notes.append(note)
