"""Brings one tracker up to date with a run folder.

Only rows that a checkpoint holds are sent, and each only once its evaluation is in. So a kill takes back nothing that
was sent, and each step is sent once, whole and in order.
"""

import math
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import accumulate
from pathlib import Path

from longrein_base.errors import InputError
from longrein_base.redaction import redacted
from longrein_base.storage import Location, concurrently
from longrein_experiments.runs.evaluations import with_results
from longrein_experiments.runs.metrics import read_rows
from longrein_experiments.runs.reading import open_run, read_trial
from longrein_experiments.runs.records import State, Trial
from longrein_experiments.tracking.ledger import Ledger, digest, identity
from longrein_experiments.tracking.protocol import FilesError, Label, TrackedTrial, Tracker, Videos
from longrein_policy.file import read_policy, to_bytes
from longrein_training.configure.checks import settings_in_use
from longrein_training.history import Row
from longrein_training.migrations import Flat

_MOST_ERRORS = 3  # In a round: one trial's error must not stop the rest, but an outage is not tried for each.


class Uploader:
    """Uploads a run during one launch, in which its settings stay as they are."""

    def __init__(self, location: Location, name: str, tracker: Tracker, tell: Callable[[str], None]) -> None:
        self._run, self._tracker, self._tell = open_run(location), tracker, tell
        history = tuple(accumulate(self._run.launches, digest, initial=""))
        self._label, self._ledger = Label(*identity(location), history), Ledger(location, name, tracker.destination)
        self._open: dict[str, TrackedTrial] = {}
        self._sent: dict[str, str] = {}  # A digest of each open trial.
        self._settled: set[str] = set()
        self._has_told = False

    def sync(self, *, is_last: bool) -> None:
        """Upload what is new of each trial, and close them all if `is_last`. Raise the first error at the end."""
        names = [folder.name for folder in (self._run.location / "trials").children()]
        errors: list[Exception] = []
        unsettled = [name for name in names if name not in self._settled]
        for trial in concurrently(partial(read_trial, self._run), unsettled):
            try:
                if trial and sum(not isinstance(error, FilesError) for error in errors) < _MOST_ERRORS:
                    self._update(trial, is_last)
            except Exception as error:
                errors.append(error)
        if errors:
            raise errors[0]

    def _update(self, trial: Trial, is_last: bool) -> None:
        state: State = "interrupted" if is_last and trial.state == "running" else trial.state
        is_waiting = state in ("pending", "interrupted")
        if is_waiting and not (is_last and (trial.saved_steps or trial.name in self._open)):
            return
        evaluations, settings = self._run.evaluations(trial), self._settings(trial)
        policies = evaluations.policies() if settings["evaluate.every"] else []
        unevaluated = set(policies) - evaluations.recorded()
        up_to = min(trial.saved_steps, min(unevaluated, default=math.inf) - 1)
        if state in ("done", "stopped") and unevaluated:
            state = "interrupted" if is_last else "running"
        fingerprint, entry = digest(state, up_to, settings, self._tracker.is_offline), self._ledger.entries[trial.name]
        if fingerprint not in (entry.closed, self._sent.get(trial.name)):
            tracked = self._open.get(trial.name) or self._begin(trial, settings)
            videos = {steps: files for steps, files in evaluations.videos().items() if steps <= up_to}
            self._send_rows(trial, tracked, up_to, videos)
            try:
                self._send_files(trial, tracked, videos, with_policies=state in ("done", "stopped"))
            except Exception as error:
                raise FilesError("The metrics have arrived, but not the videos or policies.") from error
            finally:
                if state != "running":
                    tracked.close(state)
                    del self._open[trial.name]
                    self._ledger.save()
            if state != "running":
                entry.closed = fingerprint
                self._ledger.save()
            self._sent[trial.name] = fingerprint
        if state in ("done", "stopped"):
            self._settled.add(trial.name)

    def _begin(self, trial: Trial, settings: Flat) -> TrackedTrial:
        is_group = bool(self._run.settings.sweep.params) or len(self._run.settings.seeds) > 1
        name = trial.name if is_group else self._label.name
        label = replace(self._label, id=digest(self._label.id, trial.name), name=name)
        entry = self._ledger.entries[trial.name]
        self._open[trial.name] = self._tracker.open(label, self._label if is_group else None, settings, entry)
        entry.closed = ""
        self._ledger.save()
        if not self._has_told:
            self._has_told = True
            self._tell(self._tracker.where)
        return self._open[trial.name]

    def _settings(self, trial: Trial) -> Flat:
        in_use = settings_in_use(self._run.settings_of(trial))
        own = {key: value for key, value in in_use.items() if not key.startswith(("sweep.", "seeds"))}
        return redacted(own) | {"seed": trial.seed}

    def _send_rows(self, trial: Trial, tracked: TrackedTrial, up_to: float, videos: Videos) -> None:
        last, evaluations = tracked.last_step(), self._run.evaluations(trial)
        if up_to <= last:
            return
        results = evaluations.results(after=last)
        stored = with_results(read_rows(self._run, trial), results)  # After a resume, a result can precede any row.
        tracked.send_rows([_finite(row) for row in stored if last < row["steps"] <= up_to], videos)

    def _send_files(self, trial: Trial, tracked: TrackedTrial, videos: Videos, with_policies: bool) -> None:
        newest = self._run.checkpoints(trial)[:1] if with_policies else []
        files = [file for checkpoint in newest for file in (checkpoint.policy, self._run.best_policy(trial))]
        with tempfile.TemporaryDirectory() as scratch:
            for file in files:  # Each is written anew, since one from an earlier version may hold secrets.
                with suppress(InputError):  # It is missing or damaged.
                    Path(scratch, file.name).write_bytes(to_bytes(read_policy(file)))
            tracked.send_files(videos, sorted(Path(scratch).iterdir()))


def _finite(row: Row) -> Row:
    return {name: value for name, value in row.items() if math.isfinite(value)}
