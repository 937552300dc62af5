"""A trial's stages. A stage is the part of it that was trained on one task, and is known by the step where it starts.

Each checkpoint lists the stages up to its own, and each policy names its own. A stage counts once it has a checkpoint.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from longrein_experiments.runs.records import Run, Trial
from longrein_training.checkpoint import Checkpoint

LISTS_STAGES = "checkpoints_list_stages"  # A launch without this key is from before format 3.


class Stage(NamedTuple):
    start: int
    changes: tuple[str, ...] = ()  # What was changed at its start, for the user.


def stages_of(run: Run, trial: Trial, checkpoint: Checkpoint | None) -> list[Stage]:
    """List the stages that led to a checkpoint, with its own last."""
    found = {0: Stage(0)}
    if checkpoint:
        found |= {start: Stage(start, ("env_kwargs",)) for start in _unlisted_starts(run, trial, checkpoint.steps)}
        found |= {start: Stage(start, tuple(changes)) for start, changes in checkpoint.manifest.get("stages", ())}
    return sorted(found.values())


def stage_start(run: Run, trial: Trial, origin: Mapping[str, Any]) -> int:
    """Find the start of the stage that trained a policy, from its origin or its checkpoint's manifest."""
    return max([origin.get("stage_start", 0), *_unlisted_starts(run, trial, origin["steps"])])


def changed_at(launches: list[dict[str, Any]], trial: Trial, prefix: str) -> list[int]:
    """List the steps at which these launches changed a setting that starts with `prefix`."""
    changing = (launch for launch in launches if any(key.startswith(prefix) for key in launch.get("changes", ())))
    return [launch["changed_at"][trial.name] for launch in changing if trial.name in launch.get("changed_at", ())]


def _unlisted_starts(run: Run, trial: Trial, before: int) -> list[int]:
    released = [launch for launch in run.launches if LISTS_STAGES not in launch]
    return [start for start in changed_at(released, trial, "env_kwargs.") if start < before]
