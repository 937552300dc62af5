"""The driver's side of a launch: it hands out trials, and decides when each stops or is tried again."""

import math
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from pathlib import Path

from longrein_base.errors import DivergedError
from longrein_base.storage import StorageError, is_disk_full
from longrein_cluster.tuning.crashes import crash_traceback
from longrein_cluster.tuning.display import Display
from longrein_cluster.tuning.eval_pool import EvalPool
from longrein_cluster.tuning.evaluator import Evaluator
from longrein_cluster.tuning.messages import Assignment, Failure, Report
from longrein_cluster.tuning.objective_check import why_missing
from longrein_cluster.tuning.placement import Allocation, waiting_advice
from longrein_cluster.tuning.recorder import Attempt, Recorder
from longrein_cluster.tuning.search import falls_behind, rungs, suggested_trials
from longrein_experiments.runs.evaluations import Evaluations, with_results
from longrein_experiments.runs.lock import Hold
from longrein_experiments.runs.metrics import reopen_metrics
from longrein_experiments.runs.records import Run, State, Trial
from longrein_experiments.runs.rungs import undecided_rungs
from longrein_training.settings.schema import Settings

_PATIENCE_SECONDS = 30
_RETRIES = 5  # In a row, without a new checkpoint in between.
_PREPARED_AHEAD = 16
_SLOW_MARGIN = 3
_POLL_SECONDS = 0.1


@dataclass
class _Active:
    """A trial that Tune has been given."""

    attempt: Attempt
    settings: Settings
    ending: State | None = None  # Its state once its last checkpoint has been stored.
    samples: deque[tuple[float, int]] = field(default_factory=lambda: deque(maxlen=20))  # (seconds, steps)
    last_report: float = math.inf  # When it started or last reported.
    longest_silence: float = 0  # Between two reports.
    is_quiet: bool = False

    @property
    def trial(self) -> Trial:
        return self.attempt.trial


class Supervisor:
    """Tune calls it from its loop, so while any trial is active, no method waits for the storage."""

    def __init__(
        self,
        run: Run,
        hold: Hold,
        trials: list[Trial],
        waiting: list[Trial],
        display: Display,
        allocation: Allocation,
        log: Path,
        pool: EvalPool,
    ) -> None:
        self.run, self.trials, self.allocation = run, trials, allocation
        self.recorder, self.evaluator = Recorder(run, hold, display), Evaluator(run, pool)
        self.refusal: str | None = None  # Why the objective cannot be used. It ends the launch.
        self._has_scores = any(trial.last_score(run.objective) is not None for trial in trials)
        self._hold, self._display, self._is_asked_to_stop = hold, display, False
        self._waiting, self._log = deque(waiting), log
        self._prepared: deque[Future[Attempt | None]] = deque()
        self._active: dict[str, _Active] = {}
        self._retries: dict[str, int] = {}
        self._said: set[str] = set()
        self._last_busy = time.monotonic()

    def stop(self) -> None:
        """Each trial ends after a last checkpoint, and none begins."""
        self._is_asked_to_stop = True

    @property
    def is_stopping(self) -> bool:
        return self._is_asked_to_stop or self._hold.is_lost or self.recorder.fatal is not None

    @property
    def must_end(self) -> bool:
        """Without the lease, a last checkpoint would only get in the way of the driver that has it."""
        has_unsaved_work = any(active.samples for active in self._active.values())
        return self._hold.is_lost or (self.is_stopping and not has_unsaved_work)

    @property
    def is_finished(self) -> bool:
        """While any trial runs, it may yet be lost and need another turn."""
        return not self._active and (self.is_stopping or not (self._waiting or self._prepared or self._search_waits))

    @property
    def _search_waits(self) -> bool:
        """Optuna should know the last evaluation of each trial that has ended."""
        if self.run.settings.sweep.search != "optuna" or not self.run.objective.is_evaluated:
            return False
        return bool(self.evaluator.trial_names - {active.trial.name for active in self._active.values()})

    def evaluate_ended(self, trial: Trial, unplayed: list[int]) -> None:
        """Play what an earlier launch left of a trial that needs no more training."""
        attempt = Attempt(trial, self.run.checkpoints_folder, None, reopen_metrics(self.run, trial))
        self.evaluator.add(attempt, unplayed)

    def finish_evaluations(self, should_stop: Callable[[], bool]) -> None:
        if self.evaluator.left > 1 and not (self.is_stopping or should_stop()):
            self._display.note(f"Training has ended. Waiting for {self.evaluator.left:,} evaluations.")
        self._take_evaluations()
        while self.evaluator.left and not (self.is_stopping or should_stop()):
            time.sleep(_POLL_SECONDS)
            self._take_evaluations()
        self.recorder.flush_metrics()

    def next_assignment(self, key: str) -> Assignment | None:
        """The next trial for Tune, which calls it `key`. None if there is none, or none is ready."""
        if not self._active:
            self.recorder.background.wait()  # The search should know how the last trials ended.
        while not self.is_stopping:
            self._prepare_more()
            if not self._prepared or (self._active and not self._prepared[0].done()):
                break
            if attempt := self._prepared.popleft().result():
                return self._assign(key, attempt)
        if not self._active and self._search_waits:
            time.sleep(_POLL_SECONDS)  # With no trial, Tune's loop does not wait.
            self._last_busy = time.monotonic()
        return None

    def watch(self) -> None:
        """Take in evaluations, and say so if a trial has gone quiet, or if none can start."""
        self._take_evaluations()
        for active in self._active.values():
            silence = time.monotonic() - active.last_report
            if silence > max(_PATIENCE_SECONDS, _SLOW_MARGIN * active.longest_silence) and not active.is_quiet:
                active.is_quiet, active.trial.steps_per_second = True, None
                self.recorder.progress(active.attempt)
                self._display.note(
                    f"{active.trial.name}: no iteration has ended for {silence:.0f} s. It may be compiling, or slow. "
                    "If its environment hangs, the log shows where, and the trial is restarted after "
                    f"health.hang_timeout={active.settings.health.hang_timeout}."
                )
        if any(active.trial.state == "running" for active in self._active.values()):
            self._last_busy = time.monotonic()
        elif time.monotonic() - self._last_busy > _PATIENCE_SECONDS:
            self._last_busy = math.inf
            self._display.note(waiting_advice(self.allocation, self.run.location))

    def started(self, key: str) -> None:
        active = self._active[key]
        active.trial.state, active.trial.error = "running", None
        active.last_report, active.trial.steps_per_second = time.monotonic(), None
        self.recorder.progress(active.attempt)

    def failed(self, key: str, failure: Failure) -> None:
        active = self._active[key]
        active.attempt.metrics.rows += failure.rows
        if failure.saved:
            self._saved(active, failure.saved)
        self._end(key, "failed", failure.message)

    def reported(self, key: str, report: Report) -> bool:
        """Whether the trial stops here, after a last checkpoint."""
        active = self._active[key]
        trial = active.trial
        if active.samples:
            active.longest_silence = max(active.longest_silence, time.monotonic() - active.last_report)
        active.last_report, active.is_quiet = time.monotonic(), False
        for note in report.notes:
            self._note_once(note)
        active.attempt.metrics.rows += report.rows
        steps_before, trial.steps, trial.return_mean = trial.steps, report.steps, report.return_mean
        trial.is_outdated &= report.steps == steps_before
        self._score(active.attempt)
        if report.rows:
            self._check_objective(active.attempt)
        self.evaluator.add(active.attempt, report.policies)
        if report.steps > steps_before or not active.samples:  # Otherwise it waits for an evaluation.
            active.samples.append((report.seconds, report.steps))
        # The first report includes compilation, so it only marks the start, unless there will be no other.
        seconds, steps = active.samples[0] if len(active.samples) > 1 else (0, 0)
        if len(active.samples) > 1 or (report.done and trial.steps_per_second is None):
            trial.steps_per_second = (report.steps - steps) / (report.seconds - seconds)
        for rung in self._rungs(active.settings):
            if (score := self._new_score_at(rung, active.attempt, steps_before)) is not None:
                trial.rungs = trial.rungs | {str(rung): score}  # The recorder may be reading the old one.
                if falls_behind(trial, rung, self.trials, self.run.objective):
                    trial.stops_at = trial.steps
        if report.done:
            active.ending = "done"
        elif trial.stops_at == trial.steps:
            active.ending = "stopped"
        elif self.is_stopping:
            active.ending = "interrupted"
        self._display.update(trial, active.settings.steps)
        if report.saved:
            self._saved(active, report.saved)
        self.recorder.progress(active.attempt)
        return active.ending is not None

    def saved_last(self, key: str, folder_name: str) -> None:
        active = self._active.pop(key)
        self._display.remove(active.trial)
        self.recorder.checkpoint(active.attempt, folder_name, active.settings.checkpoint.keep, active.ending)

    def lost(self, key: str, error: BaseException | None) -> None:
        """The trial's process died, or it could not save. `error` is what it raised, if it could."""
        if key not in self._active:
            return
        trial = self._active[key].trial
        self.evaluator.forget(trial)
        retries = self._retries[trial.name] = self._retries.get(trial.name, 0) + 1
        if is_disk_full(error):
            self.recorder.fatal = StorageError("The disk is full, under the run or under Ray's temporary folder.")
        if isinstance(error, DivergedError):
            self._end(key, "failed", str(error))
        elif self.is_stopping:
            self._end(key, "interrupted")
        elif retries > _RETRIES:
            reason = (
                crash_traceback(self._log, trial.name)
                or (str(error or "").strip() or "Ray gave no reason.").splitlines()[-1]
            )
            self._end(key, "failed", f"Its process was lost {retries} times in a row. {reason}")
        else:
            self._display.note(f"{trial.name}: its process was lost. Trying again ({retries} of {_RETRIES}).")
            self._end(key, "interrupted")
            self._prepared.appendleft(self.recorder.prepare(trial))

    def close(self) -> None:
        try:
            self.evaluator.close()
            for key, active in list(self._active.items()):
                self._end(key, "interrupted" if active.trial.state == "running" else active.trial.state)
            self.recorder.flush_metrics()
            self.recorder.background.wait()
        finally:
            self.recorder.background.abandon()

    def _note_once(self, note: str) -> None:
        if note not in self._said:
            self._said.add(note)
            self._display.note(note)

    def _take_evaluations(self) -> None:
        for attempt, steps, outcome in self.evaluator.finished():
            result, earlier = outcome.result, attempt.metrics.results.get(steps)
            if earlier:
                result = replace(result, is_after_edit=earlier.is_after_edit)
            attempt.metrics.results = attempt.metrics.results | {steps: result}
            if self.run.objective.is_evaluated:
                self._score(attempt)
            self._check_objective(attempt)
            self.recorder.evaluated(attempt, steps, outcome)
            if outcome.warning:
                self._note_once(f"Warning: {outcome.warning}")
            if result.error:
                self._note_once(f"Warning: {result.error}")
        self.recorder.flush_metrics(self.evaluator.trial_names | {one.trial.name for one in self._active.values()})

    def _score(self, attempt: Attempt) -> None:
        objective, rows, results = self.run.objective, attempt.metrics.rows, attempt.metrics.results
        if objective.is_evaluated:
            rows = [results[steps].columns for steps in sorted(results)]
        attempt.trial.score = objective.last(rows)

    def _check_objective(self, attempt: Attempt) -> None:
        """In a sweep, it is enough that some trials have the column."""
        self._has_scores |= attempt.trial.last_score(self.run.objective) is not None
        if not (self._has_scores or self.refusal):
            rows = with_results(attempt.metrics.rows, attempt.metrics.results)
            self.refusal = why_missing(self.run.settings_of(attempt.trial), rows)
            if self.refusal:
                self.stop()

    def _new_score_at(self, rung: int, attempt: Attempt, steps_before: int) -> float | None:
        trial, objective, results = attempt.trial, self.run.objective, attempt.metrics.results
        if not objective.is_evaluated:
            is_new = steps_before < rung <= trial.steps or (steps_before == trial.steps and rung in attempt.undecided)
            return trial.last_score(objective) if is_new and str(rung) not in trial.rungs else None
        first = min((steps for steps in results if steps >= rung), default=None)
        began = attempt.checkpoint.steps if attempt.checkpoint else 0
        if first is None or str(rung) in trial.rungs or (first <= began and rung not in attempt.undecided):
            return None
        return objective.in_row(results[first].columns)

    def _prepare_more(self) -> None:
        if not (self._waiting or self._prepared or self._search_waits):
            for trial in suggested_trials(self.run, self.trials):
                self.recorder.add_trial(trial)
                self.trials.append(trial)
                self._waiting.append(trial)
        while self._waiting and len(self._prepared) < _PREPARED_AHEAD:
            self._prepared.append(self.recorder.prepare(self._waiting.popleft()))

    def _assign(self, key: str, attempt: Attempt) -> Assignment:
        trial, checkpoint = attempt.trial, attempt.checkpoint
        if checkpoint:
            if checkpoint.steps > trial.saved_steps:  # Its process was lost before it could report this one.
                self._retries[trial.name] = 0
            self._display.note(f"{trial.name}: resuming at step {checkpoint.steps:,} from {checkpoint.location}")
            trial.resumed_at = [*(step for step in trial.resumed_at if step < checkpoint.steps), checkpoint.steps]
        trial.steps = trial.saved_steps = checkpoint.steps if checkpoint else 0
        trial.rungs = {rung: score for rung, score in trial.rungs.items() if int(rung) <= trial.steps}
        self.evaluator.add(attempt, attempt.unplayed)
        settings = self.run.settings_of(trial, self.allocation.settings)
        if trial.stops_at != trial.steps or trial.is_outdated:
            trial.stops_at = None
        attempt.undecided = undecided_rungs(trial, self._rungs(settings), settings.steps, checkpoint)
        self._active[key] = _Active(attempt, settings)
        return Assignment(
            name=trial.name,
            folder=attempt.folder.name,
            settings=settings,
            sources={key: file.absolute() for key, file in self.run.source_copies.items()},
            checkpoint=checkpoint.location.absolute() if checkpoint else None,
            pauses=tuple(self._rungs(settings)),
            remote=not self.run.location.is_local,
            retries=self._retries.get(trial.name, 0),
            evaluations=Evaluations(self.run.evaluations(trial).folder.absolute()),
            waits=bool(attempt.undecided or trial.stops_at),
        )

    def _rungs(self, settings: Settings) -> list[int]:
        return rungs(settings.steps) if self.run.settings.sweep.early_stop == "asha" else []

    def _saved(self, active: _Active, folder_name: str) -> None:
        self._retries[active.trial.name] = 0
        self.recorder.checkpoint(active.attempt, folder_name, active.settings.checkpoint.keep)

    def _end(self, key: str, state: State, error: str | None = None) -> None:
        trial = self._active.pop(key).trial
        self._display.remove(trial)
        self.recorder.end(trial, state, error)
