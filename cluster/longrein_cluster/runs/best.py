"""A trial's best.safetensors and its scores, by the run's objective."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from longrein_cluster.runs.evaluations import Results
from longrein_cluster.runs.metrics import history_of, read_rows
from longrein_cluster.runs.objective import DEFAULT
from longrein_cluster.runs.records import Run, Trial
from longrein_policy.file import read_policy
from longrein_policy.shared.errors import InputError
from longrein_policy.shared.storage import Location, MissingFileError
from longrein_training.checkpoint import POLICY, Checkpoint


def offer_checkpoints(run: Run, trial: Trial, checkpoints: Sequence[Checkpoint]) -> None:
    """Newest first. Until any policy has a score, the newest is the best."""
    objective, best = run.objective, run.best_policy(trial)
    if not checkpoints or offer_evaluated(run, trial):
        return
    rows = [] if objective.column == DEFAULT or objective.is_evaluated else history_of(checkpoints[0])

    def score_of(details: Mapping[str, Any]) -> float | None:
        if objective.column == DEFAULT:
            return details[DEFAULT]
        return objective.last([row for row in rows if row["steps"] <= details["steps"]])

    task_start, record = _task_start(run, trial), None
    on_this_task = [checkpoint for checkpoint in checkpoints if checkpoint.steps > task_start]
    with suppress(InputError):
        origin = read_policy(best).origin
        record = score_of(origin) if origin["steps"] > task_start or not on_this_task else None
    chosen = max(on_this_task or checkpoints, key=lambda checkpoint: objective.merit(score_of(checkpoint.manifest)))
    if record is None or objective.merit(score_of(chosen.manifest)) > objective.merit(record):
        best.write_bytes(chosen.read(POLICY))


def offer_evaluated(run: Run, trial: Trial, results: Results | None = None) -> bool:
    """Whether the best is an evaluated policy. Of equals it is the latest, as for a success rate that stays at 1."""
    objective, evaluations, best = run.objective, run.evaluations(trial), run.best_policy(trial)
    if not objective.is_evaluated:
        return False
    scores = {steps: objective.in_row(result.columns) for steps, result in (results or evaluations.results()).items()}
    task_start = _task_start(run, trial)
    ranked = sorted(
        (steps > task_start, objective.merit(score), steps) for steps, score in scores.items() if score is not None
    )
    for *_, steps in reversed(ranked):
        with suppress(MissingFileError):  # The user has made room.
            policy = evaluations.policy(steps).read_bytes()
            if not best.is_file() or best.read_bytes() != policy:
                best.write_bytes(policy)
            break
        if steps == _steps_of(best):
            break
    return bool(ranked)


def choose_anew(run: Run, trial: Trial, checkpoints: Sequence[Checkpoint]) -> None:
    """For a new objective. If that is an evaluation, the best so far is evaluated too, as it may be the only copy."""
    best = run.best_policy(trial)
    if run.objective.is_evaluated and (steps := _steps_of(best)):
        run.evaluations(trial).policy(steps).write_bytes(best.read_bytes())
    offer_checkpoints(run, trial, checkpoints)


def _steps_of(policy: Location) -> int | None:
    try:
        return read_policy(policy).origin["steps"]
    except InputError:
        return None


def _task_start(run: Run, trial: Trial) -> int:
    """The step of the last change to the environment's arguments, or -1. Earlier scores are of another task."""
    prefixes = ("env_kwargs.", "evaluate.env_kwargs.") if run.objective.is_evaluated else ("env_kwargs.",)
    starts = [
        launch["changed_at"].get(trial.name, -1)
        for launch in run.launches
        if "changed_at" in launch and any(key.startswith(prefixes) for key in launch["changes"])
    ]
    return max(starts, default=-1)


def rescore(run: Run, trial: Trial) -> None:
    """From the trial's metrics, for a record that was made for another objective."""
    objective, rows = run.objective, read_rows(run, trial)
    scores = [(row["steps"], score) for row in rows if (score := objective.in_row(row)) is not None]
    at_rungs = {rung: next((score for steps, score in scores if steps >= int(rung)), None) for rung in trial.rungs}
    trial.rungs = {rung: score for rung, score in at_rungs.items() if score is not None}
    trial.objective, trial.score = objective.text, objective.last(rows)
