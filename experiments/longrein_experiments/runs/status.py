"""Reads where a run stands from its folder alone."""

from dataclasses import dataclass, field, replace
from itertools import pairwise

from longrein_base.redaction import redacted
from longrein_base.storage import Location, concurrently
from longrein_experiments.runs.best import best_of_stage
from longrein_experiments.runs.checkpoints import checkpoint_folders, good_among, good_checkpoints, manifests_among
from longrein_experiments.runs.lock import is_locked
from longrein_experiments.runs.objective import DEFAULT
from longrein_experiments.runs.ranking import best_trial
from longrein_experiments.runs.reading import open_run, read_trials
from longrein_experiments.runs.records import Run, State, Trial
from longrein_experiments.runs.sources import Pathlike, policy_of
from longrein_experiments.runs.stages import Stage, stages_of


@dataclass(frozen=True)
class StageStatus:
    """A finished stage: the steps that a trial trained on an earlier task."""

    number: int  # From 1.
    start: int
    steps: int  # At its end.
    ended_by: list[str]  # What was changed.
    checkpoint: str | None  # The stage's last.
    best_policy: str | None


@dataclass(frozen=True)
class TrialStatus:
    name: str
    state: State
    seed: int
    steps: int
    return_mean: float | None
    steps_per_second: float | None
    checkpoint: str | None  # The newest good one.
    policy: str | None  # The one that the trial stands for as a SOURCE.
    metrics: str | None
    params: dict[str, object]
    error: str | None
    diverged: int = 0  # Episodes, up to the newest good checkpoint.
    score: float | None = None  # The last value of the objective's column.
    stages: list[StageStatus] = field(default_factory=list)


@dataclass(frozen=True)
class RunStatus:
    """The state of a run and its trials. It can be given wherever a run's path can."""

    path: str
    trials: list[TrialStatus]
    best: str | None  # The name of the trial that the run stands for as a SOURCE.
    objective: str = DEFAULT

    def __fspath__(self) -> str:
        return self.path


def status(run: Pathlike) -> RunStatus:
    """Read the state of a run and its trials. This works during training, and starts no Ray."""
    folder = open_run(Location.parse(run).absolute())
    # The lock goes first: a driver that ends in between has written its last states by then.
    is_live, trials, attempts = is_locked(folder.location), read_trials(folder), folder.attempts()

    def status_of(trial: Trial) -> TrialStatus:
        checkpoint = next(good_checkpoints(attempts[trial.name]), None)
        state, steps, mean = trial.state, trial.steps, trial.return_mean
        if not (is_live and state == "running"):
            steps, mean = (checkpoint.steps, checkpoint.manifest["return_mean"]) if checkpoint else (0, None)
            if state == "running" or (state == "done" and steps < trial.steps):
                state = "interrupted"
        metrics = folder.metrics(trial)
        return TrialStatus(
            name=trial.name,
            state=state,
            seed=trial.seed,
            steps=steps,
            return_mean=mean,
            steps_per_second=trial.steps_per_second,
            checkpoint=str(checkpoint.location) if checkpoint else None,
            policy=str(policy_of(folder, trial, checkpoint)[0]) if checkpoint else None,
            metrics=str(metrics) if metrics.is_file() else None,
            params=redacted(trial.params),
            error=trial.error,
            diverged=checkpoint.manifest.get("diverged", 0) if checkpoint else 0,
            score=replace(trial, return_mean=mean).last_score(folder.objective),
            stages=_finished_stages(folder, trial, stages_of(folder, trial, checkpoint), attempts[trial.name]),
        )

    best, statuses = best_trial(trials, folder.objective), concurrently(status_of, trials)
    return RunStatus(str(folder.location), statuses, best.name if best else None, folder.objective.text)


def _finished_stages(run: Run, trial: Trial, stages: list[Stage], attempts: list[Location]) -> list[StageStatus]:
    stored = list(manifests_among(checkpoint_folders(attempts))) if stages[1:] else []
    finished = []
    for number, (stage, following) in enumerate(pairwise(stages), 1):
        last = next(good_among(one.location for one in stored if one.steps == following.start), None)
        best = best_of_stage(run, trial, stages, number)
        paths = str(last.location) if last else None, str(best[0]) if best else None
        finished.append(StageStatus(number, stage.start, following.start, list(following.changes), *paths))
    return finished
