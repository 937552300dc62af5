"""The driver's side of a launch: it passes what each trial reports to the judge, the recorder and the display."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from longrein_base.storage import StorageError
from longrein_experiments.launching.agenda import RETRIES, Agenda
from longrein_experiments.launching.display import Display
from longrein_experiments.launching.judge import Judge
from longrein_experiments.launching.messages import Assignment, Progress, Report, Stop
from longrein_experiments.launching.pace import PATIENCE_SECONDS, Pace
from longrein_experiments.launching.plan import Plan
from longrein_experiments.launching.recorder import Attempt, Recorder
from longrein_experiments.runs.evaluations import Evaluations
from longrein_experiments.runs.lock import Lock
from longrein_training.migrations import Flat
from longrein_training.settings.schema import Settings


@dataclass
class _Active:
    """An attempt that the cluster has been given."""

    attempt: Attempt
    settings: Settings
    is_training: bool  # Otherwise only its evaluations are left.
    pace: Pace = field(default_factory=Pace)


class Supervisor:
    """Hands out attempts, each under a key that the cluster chooses, and takes in their reports.

    One loop calls it for all trials, so while any is active, no method waits for the storage.
    """

    def __init__(self, plan: Plan, lock: Lock, display: Display, placed: Flat, waiting_advice: str) -> None:
        """`placed` are the settings that follow from the cluster. `waiting_advice` is shown if no trial can start."""
        self.run, self._lock, self._display = plan.run, lock, display
        self._placed, self._waiting_advice = placed, waiting_advice
        self.recorder, self.judge = Recorder(plan.run, lock, display), Judge(plan.run, plan.trials)
        self._agenda = Agenda(plan.run, plan.trials, plan.waiting, plan.unevaluated, self.recorder)
        self._active: dict[str, _Active] = {}
        self._is_asked_to_stop, self._last_busy = False, time.monotonic()

    def stop(self) -> None:
        """Have each trial end after a last checkpoint, and start no other."""
        self._is_asked_to_stop = True

    @property
    def is_stopping(self) -> bool:
        return self._is_asked_to_stop or self.recorder.has_failed or self.judge.refusal is not None

    @property
    def must_end(self) -> bool:
        """Tell whether to end all trials at once. Without the lock, a last checkpoint would only disturb its owner."""
        has_unsaved_work = any(active.is_training and active.pace.has_reported for active in self._active.values())
        return self._lock.is_lost or (self.is_stopping and not has_unsaved_work)

    @property
    def is_finished(self) -> bool:
        """Tell whether no trial will start any more. One that is active may yet be lost, and need another attempt."""
        return not self._active and (self.is_stopping or self._agenda.is_empty)

    def next_assignment(self, key: str) -> Assignment | None:
        """Give the next attempt to run under this key, or None if there is none, or none is ready."""
        if self.is_stopping:
            return None
        # Optuna should know the last score of each trial that has ended.
        awaits_score = self.run.objective.is_evaluated and not all(one.is_training for one in self._active.values())
        attempt = self._agenda.take(waits=not self._active, may_suggest=not awaits_score)
        if not attempt:
            return None
        trial, checkpoint = attempt.trial, attempt.checkpoint
        settings, undecided = self.run.settings_of(trial, self._placed), []
        if checkpoint:
            self._display.note(f"{trial.name}: resuming at step {checkpoint.steps:,} from {checkpoint.location}")
            trial.resumed_at = [*(step for step in trial.resumed_at if step < checkpoint.steps), checkpoint.steps]
        if attempt.folder:
            trial.steps = trial.saved_steps = checkpoint.steps if checkpoint else 0
            undecided = self.judge.rewind(attempt, settings)
        self._active[key] = _Active(attempt, settings, is_training=attempt.folder is not None)
        return Assignment(
            name=trial.name,
            settings=settings,
            sources={name: file.absolute() for name, file in self.run.source_copies.items()},
            folder=attempt.folder.absolute() if attempt.folder else None,
            checkpoint=checkpoint.location.absolute() if checkpoint else None,
            evaluations=Evaluations(self.run.evaluations(trial).folder.absolute()),
            unevaluated=attempt.unevaluated,
            rungs=self.run.rungs(settings.steps),
            undecided=undecided,
            is_stopped=trial.stops_at is not None,
            retries=self._agenda.losses[trial.name],
        )

    def started(self, key: str) -> None:
        active = self._active[key]
        active.pace.start()
        if active.is_training:
            trial = active.attempt.trial
            trial.state, trial.error, trial.steps_per_second = "running", None, None
            self.recorder.progress(active.attempt)

    def reported(self, key: str, report: Report) -> Stop | None:
        """Take in a trial's report, and answer whether it must stop."""
        active = self._active[key]
        attempt, trial = active.attempt, active.attempt.trial
        for note in report.notes:
            self._display.note_once(note)
        attempt.metrics.rows += report.rows
        for steps, outcome in report.outcomes.items():
            earlier = attempt.metrics.results.get(steps)
            result = replace(outcome.result, is_after_edit=bool(earlier and earlier.is_after_edit))
            attempt.metrics.results = attempt.metrics.results | {steps: result}
        if report.progress:
            self._take_progress(active, report.progress)
        self.judge.score(attempt, report, active.settings)
        if report.saved:
            self._agenda.losses[trial.name] = 0
        if report.is_disk_full:
            self.recorder.fatal = StorageError("The disk is full, under the run or under Ray's temporary folder.")
        self.recorder.record(attempt, report, active.settings.checkpoint.keep)
        if report.ending:
            active.is_training = False
            self._display.remove(trial)
        elif report.progress:
            self._display.update(trial, active.settings.steps)
        if report.is_last:
            self._release(key)
            return None
        if active.is_training and trial.stops_at == trial.steps:
            return "stopped"
        return "interrupted" if self.is_stopping else None

    def lost(self, key: str, explain: Callable[[], str]) -> None:
        """Try a trial again whose process has died or could not save. `explain` is asked why, if it is given up."""
        if key not in self._active:
            return
        active = self._release(key)
        trial = active.attempt.trial
        self._agenda.losses[trial.name] += 1
        losses = self._agenda.losses[trial.name]
        if losses > RETRIES and not self.is_stopping:
            error = f"Its process was lost {losses} times in a row. {explain()}"
            if active.is_training:
                self.recorder.end(trial, "failed", error)
            else:
                self._display.note(f"Warning: {trial.name} has evaluations left for a resume. {error}")
            return
        if active.is_training:
            self.recorder.end(trial, "interrupted")
        if not self.is_stopping:
            self._display.note(f"{trial.name}: its process was lost. Trying again ({losses} of {RETRIES}).")
            self._agenda.put_first(trial, trains=active.is_training)

    def watch(self) -> None:
        """Say so if a trial has gone quiet, or if none can start."""
        for active in self._active.values():
            if active.is_training and (silence := active.pace.new_silence()):
                active.attempt.trial.steps_per_second = None
                self.recorder.progress(active.attempt)
                self._display.note(
                    f"{active.attempt.trial.name}: no iteration has ended for {silence:.0f} s. It may be compiling, or "
                    "slow. If its environment hangs, the log shows where, and the trial is restarted after "
                    f"health.hang_timeout={active.settings.health.hang_timeout}."
                )
        if any(active.pace.has_started for active in self._active.values()):
            self._last_busy = time.monotonic()
        elif time.monotonic() - self._last_busy > PATIENCE_SECONDS:
            self._last_busy = math.inf
            self._display.note(self._waiting_advice)

    def close(self) -> None:
        """Record the trials that are still active as interrupted, and wait for all writes."""
        try:
            for key in list(self._active):
                active = self._release(key)
                if active.is_training and active.pace.has_started:
                    self.recorder.end(active.attempt.trial, "interrupted")
            self.recorder.background.wait()
        finally:
            self.recorder.background.abandon()

    def _take_progress(self, active: _Active, progress: Progress) -> None:
        trial = active.attempt.trial
        trial.is_outdated &= progress.steps == trial.steps
        trial.steps, trial.return_mean = progress.steps, progress.return_mean
        active.pace.add(progress)
        trial.steps_per_second = active.pace.steps_per_second(is_done=progress.steps >= active.settings.steps)

    def _release(self, key: str) -> _Active:
        active = self._active.pop(key)
        self._display.remove(active.attempt.trial)
        self.recorder.flush_metrics(active.attempt)
        return active
