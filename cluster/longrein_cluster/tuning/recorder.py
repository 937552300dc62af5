"""What a launch writes to its run. Each trial's writes are made in the background, in order."""

import math
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from longrein_base.errors import LongreinError
from longrein_base.storage import Location, StorageError
from longrein_cluster.tuning.display import Display, format_return, summary
from longrein_experiments.evaluation.periodic import Outcome
from longrein_experiments.runs.background import Background
from longrein_experiments.runs.best import offer_checkpoints, offer_evaluated
from longrein_experiments.runs.lock import Hold
from longrein_experiments.runs.metrics import MetricFiles
from longrein_experiments.runs.records import Run, State, Trial
from longrein_experiments.runs.store import CheckpointStore
from longrein_training.checkpoint import Checkpoint

_RECORD_SECONDS = 2
_METRICS_SECONDS = 5
_RETRY_SECONDS = 5
Result = TypeVar("Result")


@dataclass
class Attempt:
    """One start of a trial."""

    trial: Trial
    folder: Location
    checkpoint: Checkpoint | None  # To go on from.
    metrics: MetricFiles
    unplayed: list[int] = field(default_factory=list)  # The steps of evaluations that earlier starts left.
    undecided: list[int] = field(default_factory=list)  # The rungs at which the checkpoint waits for a verdict.
    recording: Future[None] | None = None
    recorded: float = -math.inf
    metrics_written: float = -math.inf


class Recorder:
    def __init__(self, run: Run, hold: Hold, display: Display) -> None:
        self._run, self._hold, self._display = run, hold, display
        self.fatal: LongreinError | None = None  # Ends the whole launch.
        self.background, self._attempts = Background(), run.attempts()
        self._stores: dict[str, CheckpointStore] = {}
        self._evaluated: dict[str, Attempt] = {}  # Those with results that their metrics may lack.

    def prepare(self, trial: Trial) -> Future[Attempt | None]:
        """Find the trial's newest good checkpoint. If it cannot go on, it is marked as failed."""
        self._evaluated.pop(trial.name, None)  # The new attempt writes the metrics anew.
        return self.background.submit(trial.name, partial(self._prepare, trial))

    def add_trial(self, trial: Trial) -> None:
        self._write(trial, partial(self._run.save_trial, trial), must=True)

    def progress(self, attempt: Attempt) -> None:
        """Between checkpoints, for `status` and TensorBoard. A slow store just gets fewer of these."""
        now = time.monotonic()
        if now - attempt.recorded < _RECORD_SECONDS or (attempt.recording and not attempt.recording.done()):
            return
        attempt.recorded, attempt.recording = now, self._write(attempt.trial, partial(self._record, attempt, now))

    def checkpoint(self, attempt: Attempt, name: str, keep: int, ending: State | None = None) -> None:
        """The trial has the state `ending` only once the checkpoint has proved whole."""

        def add() -> None:
            state: State = "interrupted"
            try:
                checkpoint = self._stores[trial.name].add(name, keep, attempt.metrics.results)
                trial.saved_steps = checkpoint.steps
                self._display.note(f"{trial.name}: checkpoint at step {checkpoint.steps:,} in {checkpoint.location}")
                attempt.metrics.write()
                state = ending or state
            except LongreinError as error:
                if ending and self._is_outage(error):
                    raise
                self.storage_failed(error)
            if ending:
                self._record_state(trial, state)
            else:
                self._run.save_trial(trial)

        trial = attempt.trial
        self._write(trial, add, must=ending is not None)

    def evaluated(self, attempt: Attempt, steps: int, outcome: Outcome) -> None:
        """Record a result, and only then show it. One that a kill left half recorded is evaluated again."""
        trial, results, evaluations = attempt.trial, attempt.metrics.results, self._run.evaluations(attempt.trial)

        def write() -> None:
            result = results[steps]
            for video, content in zip(result.videos, outcome.videos, strict=True):
                evaluations.video(steps, video).write_bytes(content)
            if self._run.objective.is_evaluated:
                offer_evaluated(self._run, trial, self._store(trial).stages, results, steps)
            self._record(attempt, time.monotonic())
            evaluations.write(steps, result)
            if result.error:
                self._display.note(f"{trial.name}: the evaluation at step {steps:,} failed. A resume tries it again.")
            else:
                mean = format_return(result.columns["eval/return_mean"])
                self._display.note(f"{trial.name}: evaluation at step {steps:,}  return {mean}")

        self._evaluated[trial.name] = attempt
        self._write(trial, write, must=True)

    def flush_metrics(self, still_busy: Collection[str] = ()) -> None:
        """Bring the last results into the trials' metrics, which are too large to write for each result."""
        for name in self._evaluated.keys() - still_busy:
            attempt = self._evaluated.pop(name)
            self._write(attempt.trial, attempt.metrics.write, must=True)

    def end(self, trial: Trial, state: State, error: str | None = None) -> None:
        self._write(trial, partial(self._record_state, trial, state, error), must=True)

    def storage_failed(self, error: LongreinError) -> None:
        """Object storage may come back. A local disk will not, so stop while the older checkpoints are good."""
        if self._run.location.is_local:
            self.fatal = self.fatal or error
        else:
            self._display.note(f"Warning: {error}")

    def _write(self, trial: Trial, write: Callable[[], None], *, must: bool = False) -> Future[None]:
        """A write that no later one makes up for `must` wait out an outage."""

        def job() -> None:
            try:
                self._if_held(write, waits=must)
            except LongreinError as error:
                self.storage_failed(error)

        return self.background.submit(trial.name, job)

    def _if_held(self, work: Callable[[], Result], *, waits: bool) -> Result | None:
        while True:
            try:
                return work() if self._hold.confirm() else None
            except LongreinError as error:
                if not (waits and self._is_outage(error)):
                    raise
                self._display.note(f"Warning: {error} Trying again.")
                if self.background.abandoned.wait(_RETRY_SECONDS):
                    return None

    def _is_outage(self, error: LongreinError) -> bool:
        return isinstance(error, StorageError) and not self._run.location.is_local

    def _store(self, trial: Trial) -> CheckpointStore:
        return self._stores.setdefault(trial.name, CheckpointStore(self._run, trial, self._attempts[trial.name]))

    def _prepare(self, trial: Trial) -> Attempt | None:
        store = self._store(trial)

        def attempt() -> Attempt:
            checkpoint, evaluations = store.newest(self._display.note), self._run.evaluations(trial)
            results = evaluations.rewind(checkpoint.steps if checkpoint else 0)
            offer_checkpoints(self._run, trial, [checkpoint] if checkpoint else [], results)
            unplayed = evaluations.unevaluated(results) if self._run.settings_of(trial).evaluate.every else []
            metrics = MetricFiles(self._run.metrics(trial), results)
            return Attempt(trial, store.new_attempt(), checkpoint, metrics, unplayed)

        try:
            return self._if_held(attempt, waits=True)
        except LongreinError as error:
            with suppress(LongreinError):
                self._record_state(trial, "failed", str(error))
            return None

    def _record(self, attempt: Attempt, now: float) -> None:
        self._run.save_trial(attempt.trial)
        if attempt.metrics.rows and now - attempt.metrics_written >= _METRICS_SECONDS:
            attempt.metrics_written = now
            attempt.metrics.write()

    def _record_state(self, trial: Trial, state: State, error: str | None = None) -> None:
        trial.state, trial.error = state, error
        self._run.save_trial(trial)
        if state in ("done", "stopped", "failed"):
            verb = {"stopped": "stopped early"}.get(state, state)
            self._display.note(
                f"{trial.name}: {verb} at step {trial.steps:,}  {'' if error else summary(trial)}".strip()
            )
