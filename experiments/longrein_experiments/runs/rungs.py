"""Early stopping across a resume."""

from longrein_experiments.runs.metrics import history_of
from longrein_experiments.runs.records import Trial
from longrein_training.checkpoint import Checkpoint


def undecided_rungs(trial: Trial, rungs: list[int], budget: int, checkpoint: Checkpoint | None) -> list[int]:
    """List the rungs that a checkpoint's last iteration reached, and at which the trial was never compared."""
    if not (rungs and checkpoint) or trial.is_outdated:
        return []
    if (checkpoint.settings or {}).get("steps", budget) != budget:  # It was trained towards other rungs.
        return []
    # A trial ends a row at each rung.
    earlier = max((row["steps"] for row in history_of(checkpoint) if row["steps"] < checkpoint.steps), default=0)
    return [rung for rung in rungs if earlier < rung <= checkpoint.steps and str(rung) not in trial.rungs]
