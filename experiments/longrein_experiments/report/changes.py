"""Finds the steps at which a resume or a stage changed how a run trains or is evaluated."""

from collections.abc import Sequence
from dataclasses import dataclass

from longrein_experiments.report.settings import change_texts, setting_text
from longrein_experiments.runs.checkpoints import newest_manifest
from longrein_experiments.runs.records import Run, Trial
from longrein_experiments.runs.stages import stages_of
from longrein_training.configure import schedule

# A change to these settings affects no curve.
_WITHOUT_EFFECT = ("seeds", "sweep.", "checkpoint.", "resources.", "track", "objective")


@dataclass(frozen=True)
class Change:
    mark: str  # Its label on the charts.
    text: str
    steps: dict[str, int]  # By trial.


def changes_of(run: Run, trials: Sequence[Trial], best: Trial | None) -> list[Change]:
    """List changed settings, and the best trial's stages and edits. Early versions recorded no such steps."""
    found: list[tuple[str, dict[str, int]]] = []
    for index, launch in enumerate(run.launches):
        texts = [text for key, text in change_texts(run, trials, index).items() if not key.startswith(_WITHOUT_EFFECT)]
        if texts and launch.get("changed_at"):
            found.append(("; ".join(texts), launch["changed_at"]))
    if best:
        for number, planned in enumerate(run.settings_of(best).stages, 1):
            texts = [f"{key}={setting_text(key, value)}" for key, value in schedule.changes_of(planned).items()]
            if planned["until"] < best.steps:
                found.append((f"the end of stage {number} ({', '.join(texts)})", {best.name: planned["until"]}))
        for stage in stages_of(run, best, newest_manifest(run.attempts()[best.name])):
            if edited := [part for part in stage.changes if part != "env_kwargs"]:
                found.append((f"the task changed ({', '.join(edited)})", {best.name: stage.start}))
    found.sort(key=lambda change: max(change[1].values()))
    return [Change(str(number), text, steps) for number, (text, steps) in enumerate(found, 1)]
