"""Chooses a trial's best policy in each stage, and scores the trial, by the run's objective.

Functions take the `stages` of the trial's newest checkpoint. best.safetensors belongs to the last of them.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from longrein_base.errors import InputError
from longrein_base.storage import Location
from longrein_experiments.runs.checkpoints import history_of, newest_manifest
from longrein_experiments.runs.evaluations import Results
from longrein_experiments.runs.objective import DEFAULT
from longrein_experiments.runs.records import Run, Trial
from longrein_experiments.runs.stages import Stage, changed_at, stage_start, stages_of
from longrein_policy.file import read_policy
from longrein_training.checkpoint import Checkpoint


def offer_checkpoints(
    run: Run, trial: Trial, checkpoints: Sequence[Checkpoint], results: Results | None = None
) -> None:
    """Make the best of these checkpoints the trial's best policy, if it beats the present one.

    They come newest first. Without scores, the newest is the best.
    """
    if not checkpoints:
        return
    objective, best, stages = run.objective, run.best_policy(trial), stages_of(run, trial, checkpoints[0])
    _enter_stage(run, trial, stages)
    if offer_evaluated(run, trial, stages, results):
        return
    rows = [] if objective.column == DEFAULT or objective.is_evaluated else history_of(checkpoints[0])

    def score_of(origin: Mapping[str, Any]) -> float | None:
        if objective.column == DEFAULT:
            return origin[DEFAULT]
        return objective.last([row for row in rows if stages[-1].start < row["steps"] <= origin["steps"]])

    stored = [(checkpoint.manifest, checkpoint.policy) for checkpoint in checkpoints]
    stored += [(origin, file) for file in _former(run, trial).contents() if (origin := _origin(file))]
    in_stage = [(origin, file) for origin, file in stored if stage_start(run, trial, origin) == stages[-1].start]
    origin, chosen = max(in_stage, key=lambda policy: objective.merit(score_of(policy[0])))
    record = score_of(held) if (held := _origin_in(run, trial, best, stages[-1])) else None
    if record is None or objective.merit(score_of(origin)) > objective.merit(record):
        best.write_bytes(chosen.read_bytes())


def offer_evaluated(
    run: Run, trial: Trial, stages: list[Stage], results: Results | None = None, newest: int | None = None
) -> bool:
    """Store a stage's best evaluated policy as its best, and tell whether it has one.

    The stage is the one that holds the step `newest`, or else the last. Of equal scores, the latest policy wins.
    """
    evaluations = run.evaluations(trial)
    if not run.objective.is_evaluated:
        return False
    results = evaluations.results() if results is None else results
    number = len(stages) if newest is None else sum(stage.start < newest for stage in stages)
    stage, is_last = stages[number - 1], number == len(stages)
    best = run.best_policy(trial) if is_last else _finished_best(run, trial, number)
    for steps, score in _ranked(run, trial, results, stages, number):
        # The user may have deleted a policy, or it may be of a stage that has no checkpoint yet.
        held, policy = _origin_in(run, trial, best, stage), evaluations.policy(steps)
        if not (held and held["steps"] == steps):
            if not _origin_in(run, trial, policy, stage):
                continue
            best.write_bytes(policy.read_bytes())
        if is_last:
            trial.best_score = score
        return True
    if is_last:
        trial.best_score = None
    return False


def best_of_stage(run: Run, trial: Trial, stages: list[Stage], number: int) -> tuple[Location, int] | None:
    """Find the best policy of the stage with this number, from 1, and its step."""
    files = [_finished_best(run, trial, number)] if number < len(stages) else []
    for file in [*files, run.best_policy(trial)]:  # A kill may have come before it was moved.
        if origin := _origin_in(run, trial, file, stages[number - 1]):
            return file, origin["steps"]
    return None


def choose_anew(run: Run, trial: Trial, checkpoints: Sequence[Checkpoint]) -> None:
    """Choose the best policy by a new objective. The best so far may be the only copy, so it stays a candidate."""
    best = run.best_policy(trial)
    if origin := _origin(best):
        _keep_as_former(run, trial, origin)
        if run.objective.is_evaluated:
            run.evaluations(trial).policy(origin["steps"]).write_bytes(best.read_bytes())
    offer_checkpoints(run, trial, checkpoints)


def rescore(run: Run, trial: Trial) -> None:
    """Score a trial from its metrics and evaluations, for a record that was made for another objective."""
    from longrein_experiments.runs.metrics import read_rows  # It needs pyarrow, and finding a policy must not.

    objective, rows = run.objective, read_rows(run, trial)
    scores = [(row["steps"], score) for row in rows if (score := objective.in_row(row)) is not None]
    at_rungs = {rung: next((score for steps, score in scores if steps >= int(rung)), None) for rung in trial.rungs}
    trial.rungs = {rung: score for rung, score in at_rungs.items() if score is not None}
    trial.objective, trial.score, trial.best_score = objective.text, objective.last(rows), best_score(run, trial)


def best_score(run: Run, trial: Trial) -> float | None:
    """Find the score of the best evaluated policy, if the objective is an evaluation."""
    if not run.objective.is_evaluated:
        return None
    stages = stages_of(run, trial, newest_manifest(run.attempts()[trial.name]))
    ranked = _ranked(run, trial, run.evaluations(trial).results(), stages, len(stages))
    return ranked[0][1] if ranked else None


def _ranked(run: Run, trial: Trial, results: Results, stages: list[Stage], number: int) -> list[tuple[int, float]]:
    """List the steps and scores of a stage's evaluations, best first.

    Those from before a change of `evaluate.env_kwargs`, or made after an edit to the task, rank below the others.
    """
    objective, start = run.objective, stages[number - 1].start
    end = stages[number].start if number < len(stages) else float("inf")
    changes = changed_at(run.launches, trial, "evaluate.env_kwargs.")
    ranked = sorted(
        (sum(steps > change for change in changes), not result.is_after_edit, objective.merit(score), steps, score)
        for steps, result in results.items()
        if start < steps <= end and (score := objective.in_row(result.columns)) is not None
    )
    return [(steps, score) for *_, steps, score in reversed(ranked)]


def _enter_stage(run: Run, trial: Trial, stages: list[Stage]) -> None:
    """Set aside a best.safetensors that is of another stage. After a kill, this can be repeated."""
    best, starts = run.best_policy(trial), [stage.start for stage in stages]
    if not (origin := _origin(best)) or (start := stage_start(run, trial, origin)) == starts[-1]:
        return
    trial.best_score = None
    if start not in starts:  # Its stage has lost every checkpoint, so training went back to the one before.
        _keep_as_former(run, trial, origin)
        if _origin_in(run, trial, earlier := _finished_best(run, trial, len(stages)), stages[-1]):
            best.write_bytes(earlier.read_bytes())
        return
    _finished_best(run, trial, starts.index(start) + 1).write_bytes(best.read_bytes())


def _keep_as_former(run: Run, trial: Trial, origin: Mapping[str, Any]) -> None:
    (_former(run, trial) / f"{origin['steps']}.safetensors").write_bytes(run.best_policy(trial).read_bytes())


def _former(run: Run, trial: Trial) -> Location:
    return run.folder(trial) / "former-best"


def _finished_best(run: Run, trial: Trial, number: int) -> Location:
    return run.folder(trial) / "stages" / f"best-{number}.safetensors"


def _origin(policy: Location) -> Mapping[str, Any] | None:
    with suppress(InputError):
        if "steps" in (origin := read_policy(policy).origin):
            return origin
    return None


def _origin_in(run: Run, trial: Trial, policy: Location, stage: Stage) -> Mapping[str, Any] | None:
    origin = _origin(policy)
    return origin if origin and stage_start(run, trial, origin) == stage.start else None
