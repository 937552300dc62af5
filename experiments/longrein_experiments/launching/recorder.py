"""Writes what a launch's trials report to the run. Each trial's writes are made in the background, in order."""

import math
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from longrein_base.errors import LongreinError
from longrein_base.storage import Location, StorageError
from longrein_experiments.launching.background import Background
from longrein_experiments.launching.display import Display, format_return, summary
from longrein_experiments.launching.messages import Report
from longrein_experiments.runs.best import offer_checkpoints, offer_evaluated
from longrein_experiments.runs.evaluations import Results
from longrein_experiments.runs.lock import Lock
from longrein_experiments.runs.metrics import MetricFiles, reopen_metrics
from longrein_experiments.runs.records import Run, State, Trial
from longrein_experiments.runs.store import CheckpointStore
from longrein_training.checkpoint import Checkpoint

_RECORD_SECONDS = 2
_METRICS_SECONDS = 5
_RETRY_SECONDS = 5
Value = TypeVar("Value")


@dataclass
class Attempt:
    """Holds what the driver knows of a trial from one start of its process to that process's end."""

    trial: Trial
    metrics: MetricFiles
    unevaluated: list[int]  # The steps of the policies that earlier attempts left without a result.
    folder: Location | None = None  # For its checkpoints. None if the trial has only evaluations left.
    checkpoint: Checkpoint | None = None  # To go on from.
    recording: Future[None] | None = None  # The last write of its progress.
    recorded_at: float = -math.inf
    metrics_written_at: float = -math.inf
    has_new_results: bool = False


class Recorder:
    """The only writer of records, metrics and results. Before each write it confirms that it still has the lock."""

    def __init__(self, run: Run, lock: Lock, display: Display) -> None:
        self._run, self._lock, self._display = run, lock, display
        self.fatal: LongreinError | None = None  # It ends the whole launch.
        self.background, self._attempts = Background(), run.attempts()
        self._stores: dict[str, CheckpointStore] = {}

    @property
    def has_failed(self) -> bool:
        """Tell whether this launch can write no more."""
        return self._lock.is_lost or self.fatal is not None

    def prepare(self, trial: Trial, *, trains: bool) -> Future[Attempt | None]:
        """Find where a trial goes on. If it cannot, the future gives None, and the user is told."""
        prepare = self._prepare_training if trains else self._prepare_evaluations

        def job() -> Attempt | None:
            try:
                return self._if_locked(partial(prepare, trial), waits=True)
            except LongreinError as error:
                if trains:
                    with suppress(LongreinError):
                        self._record_state(trial, "failed", str(error))
                else:
                    self._storage_failed(error)
                return None

        return self.background.submit(trial.name, job)

    def add_trial(self, trial: Trial) -> None:
        self._write(trial, partial(self._run.save_trial, trial), waits=True)

    def record(self, attempt: Attempt, report: Report, keep: int) -> None:
        """Record a report's results, checkpoints and ending, and prune to `keep` checkpoints."""
        trial = attempt.trial
        for steps, outcome in report.outcomes.items():
            attempt.has_new_results = True
            write = partial(self._record_result, attempt, attempt.metrics.results, steps, outcome.videos)
            self._write(trial, write, waits=True)
            for warning in filter(None, (outcome.warning, outcome.result.error)):
                self._display.note_once(f"Warning: {warning}")
        # A trial gets the state of its ending only once its last checkpoint has proved whole.
        ends_with_checkpoint = report.ending is not None and not (report.error or report.is_disk_full)
        for name in report.saved:
            ending = report.ending if ends_with_checkpoint and name == report.saved[-1] else None
            self._write(trial, partial(self._add_checkpoint, attempt, name, keep, ending), waits=ending is not None)
        if report.ending and not ends_with_checkpoint:
            self.end(trial, report.ending, report.error)
        elif report.progress and not report.ending:
            self.progress(attempt)

    def progress(self, attempt: Attempt) -> None:
        """Record a trial between its checkpoints, for `status` and TensorBoard. A slow store gets fewer of these."""
        now, is_writing = time.monotonic(), attempt.recording and not attempt.recording.done()
        if now - attempt.recorded_at >= _RECORD_SECONDS and not is_writing:
            attempt.recorded_at = now
            attempt.recording = self._write(attempt.trial, partial(self._record_progress, attempt))

    def flush_metrics(self, attempt: Attempt) -> None:
        """Bring an attempt's last results into its metrics, which are too large to write for each result."""
        if attempt.has_new_results:
            self._write(attempt.trial, attempt.metrics.write, waits=True)

    def end(self, trial: Trial, state: State, error: str | None = None) -> None:
        self._write(trial, partial(self._record_state, trial, state, error), waits=True)

    def _write(self, trial: Trial, write: Callable[[], None], *, waits: bool = False) -> Future[None]:
        """Queue a write. One that no later write makes up for `waits` out an outage."""

        def job() -> None:
            try:
                self._if_locked(write, waits=waits)
            except LongreinError as error:
                self._storage_failed(error)

        return self.background.submit(trial.name, job)

    def _if_locked(self, work: Callable[[], Value], *, waits: bool) -> Value | None:
        while True:
            try:
                return work() if self._lock.confirm() else None
            except LongreinError as error:
                if not (waits and self._is_outage(error)):
                    raise
                self._display.note(f"Warning: {error} Trying again.")
                if self.background.abandoned.wait(_RETRY_SECONDS):
                    return None

    def _is_outage(self, error: LongreinError) -> bool:
        return isinstance(error, StorageError) and not self._run.location.is_local

    def _storage_failed(self, error: LongreinError) -> None:
        """Object storage may come back. A local disk will not, so stop while the older checkpoints are good."""
        if self._run.location.is_local:
            self.fatal = self.fatal or error
        else:
            self._display.note(f"Warning: {error}")

    def _store(self, trial: Trial) -> CheckpointStore:
        return self._stores.setdefault(trial.name, CheckpointStore(self._run, trial, self._attempts[trial.name]))

    def _prepare_training(self, trial: Trial) -> Attempt:
        store, evaluations = self._store(trial), self._run.evaluations(trial)
        checkpoint = store.newest(self._display.note)
        results = evaluations.rewind(checkpoint.steps if checkpoint else 0)
        offer_checkpoints(self._run, trial, [checkpoint] if checkpoint else [], results)
        unevaluated = evaluations.unevaluated(results) if self._run.settings_of(trial).evaluate.every else []
        metrics = MetricFiles(self._run.metrics(trial), results)
        return Attempt(trial, metrics, unevaluated, store.new_attempt(), checkpoint)

    def _prepare_evaluations(self, trial: Trial) -> Attempt:
        metrics = reopen_metrics(self._run, trial)
        return Attempt(trial, metrics, self._run.evaluations(trial).unevaluated(metrics.results))

    def _add_checkpoint(self, attempt: Attempt, name: str, keep: int, ending: State | None) -> None:
        trial = attempt.trial
        try:
            checkpoint = self._store(trial).add(name, keep, attempt.metrics.results)
            trial.saved_steps = checkpoint.steps
            self._display.note(f"{trial.name}: checkpoint at step {checkpoint.steps:,} in {checkpoint.location}")
            attempt.metrics.write()
        except LongreinError as error:
            if ending and self._is_outage(error):
                raise
            self._storage_failed(error)
            ending = "interrupted" if ending else None
        if ending:
            self._record_state(trial, ending)
        else:
            self._run.save_trial(trial)

    def _record_result(self, attempt: Attempt, results: Results, steps: int, videos: tuple[bytes, ...]) -> None:
        """Store a result, and only then show it. One that a kill left half stored is evaluated again."""
        trial, result, evaluations = attempt.trial, results[steps], self._run.evaluations(attempt.trial)
        for video, content in zip(result.videos, videos, strict=True):
            evaluations.video(steps, video).write_bytes(content)
        if self._run.objective.is_evaluated:
            offer_evaluated(self._run, trial, self._store(trial).stages, results, steps)
        self._record_progress(attempt)
        evaluations.write(steps, result)
        if result.error:
            self._display.note(f"{trial.name}: the evaluation at step {steps:,} failed. A resume tries it again.")
        else:
            mean = format_return(result.columns["eval/return_mean"])
            self._display.note(f"{trial.name}: evaluation at step {steps:,}  return {mean}")

    def _record_progress(self, attempt: Attempt) -> None:
        self._run.save_trial(attempt.trial)
        if attempt.metrics.rows and time.monotonic() - attempt.metrics_written_at >= _METRICS_SECONDS:
            attempt.metrics_written_at = time.monotonic()
            attempt.metrics.write()

    def _record_state(self, trial: Trial, state: State, error: str | None = None) -> None:
        trial.state, trial.error = state, error
        self._run.save_trial(trial)
        if state in ("done", "stopped", "failed"):
            verb = "stopped early" if state == "stopped" else state
            details = "" if error else f"  {summary(trial)}"
            self._display.note(f"{trial.name}: {verb} at step {trial.steps:,}{details}")
