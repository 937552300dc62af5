"""Decides which trial starts next: one that was lost, one that is waiting, or one that the search suggests."""

from collections import Counter, deque
from concurrent.futures import Future

from longrein_experiments.launching.recorder import Attempt, Recorder
from longrein_experiments.launching.search import suggested_trials
from longrein_experiments.runs.records import Run, Trial

RETRIES = 5  # In a row, without a new checkpoint in between.
_PREPARED_AHEAD = 16


class Agenda:
    """Queues the trials. The next ones are prepared in the background, since finding a checkpoint can take long."""

    def __init__(
        self, run: Run, trials: list[Trial], waiting: list[Trial], unevaluated: list[Trial], recorder: Recorder
    ) -> None:
        self._run, self._trials, self._recorder = run, trials, recorder
        self._waiting, self._unevaluated = deque(waiting), deque(unevaluated)
        self._prepared: deque[Future[Attempt | None]] = deque()
        self.losses = Counter[str]()  # In a row, by the trial's name.

    @property
    def is_empty(self) -> bool:
        return not (self._waiting or self._unevaluated or self._prepared)

    def take(self, *, waits: bool, may_suggest: bool) -> Attempt | None:
        """Give the next attempt, or None if there is none. Unless it `waits`, one that is not ready counts as none."""
        if waits:
            self._recorder.background.wait()  # The search should know how the last trials ended.
        while True:
            if self.is_empty and may_suggest:
                self._add_suggestions()
            self._prepare_more()
            if not self._prepared or not (waits or self._prepared[0].done()):
                return None
            if attempt := self._prepared.popleft().result():
                if attempt.checkpoint and attempt.checkpoint.steps > attempt.trial.saved_steps:
                    self.losses[attempt.trial.name] = 0  # Its process was lost before it could report that one.
                return attempt
            if self._recorder.has_failed:
                return None

    def put_first(self, trial: Trial, *, trains: bool) -> None:
        """Try a trial again before any other."""
        self._prepared.appendleft(self._recorder.prepare(trial, trains=trains))

    def _add_suggestions(self) -> None:
        for trial in suggested_trials(self._run, self._trials):
            self._recorder.add_trial(trial)
            self._trials.append(trial)
            self._waiting.append(trial)

    def _prepare_more(self) -> None:
        for queue, trains in ((self._unevaluated, False), (self._waiting, True)):
            while queue and len(self._prepared) < _PREPARED_AHEAD:
                self._prepared.append(self._recorder.prepare(queue.popleft(), trains=trains))
