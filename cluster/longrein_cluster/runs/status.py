"""Where a run stands, from its folder alone."""

from dataclasses import dataclass, replace

from longrein_cluster.runs.checkpoints import good_checkpoints
from longrein_cluster.runs.lock import is_held
from longrein_cluster.runs.objective import DEFAULT
from longrein_cluster.runs.ranking import best_trial
from longrein_cluster.runs.records import Run, State, Trial
from longrein_cluster.runs.sources import Pathlike
from longrein_policy.shared.storage import Location, concurrently


@dataclass(frozen=True)
class TrialStatus:
    name: str
    state: State
    seed: int
    steps: int
    return_mean: float | None
    steps_per_second: float | None
    checkpoint: str | None  # The newest good one.
    policy: str | None
    metrics: str | None
    params: dict[str, object]
    error: str | None
    diverged: int = 0  # Episodes, up to the newest good checkpoint.
    score: float | None = None  # The last value of the objective's column.


@dataclass(frozen=True)
class RunStatus:
    """It can be given wherever a run's path can."""

    path: str
    trials: list[TrialStatus]
    best: str | None  # The name of the trial that the run stands for as a SOURCE.
    objective: str = DEFAULT

    def __fspath__(self) -> str:
        return self.path


def status(run: Pathlike) -> RunStatus:
    """Works during a run, and starts no Ray."""
    folder = Run.open(Location.parse(run).absolute())
    # The lock goes first: a driver that ends in between has written its last states by then.
    is_live, trials, attempts = is_held(folder.location), folder.trials(), folder.attempts()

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
            policy=str(checkpoint.policy) if checkpoint else None,
            metrics=str(metrics) if metrics.is_file() else None,
            params=trial.params,
            error=trial.error,
            diverged=checkpoint.manifest.get("diverged", 0) if checkpoint else 0,
            score=folder.objective.of(replace(trial, return_mean=mean)),
        )

    best, statuses = best_trial(trials, folder.objective), concurrently(status_of, trials)
    return RunStatus(str(folder.location), statuses, best.name if best else None, folder.objective.text)
