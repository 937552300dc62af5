"""Finds the steps at which a resume changed how a run trains or is evaluated."""

from dataclasses import dataclass

from longrein_experiments.report.configurations import settings_text
from longrein_experiments.runs.checkpoints import newest_manifest
from longrein_experiments.runs.records import Run, Trial
from longrein_experiments.runs.stages import stages_of

# A change to these settings affects no curve.
_WITHOUT_EFFECT = ("seeds", "sweep.", "checkpoint.", "resources.", "track", "objective")


@dataclass(frozen=True)
class Change:
    mark: str  # Its label on the charts.
    text: str
    steps: dict[str, int]  # By trial.


def changes_of(run: Run, best: Trial | None) -> list[Change]:
    """List changed settings, and the best trial's edits of code or model. Early versions recorded no such steps."""
    found: list[tuple[str, dict[str, int]]] = []
    for launch in run.launches:
        settings = {key: value for key, value in launch["changes"].items() if not key.startswith(_WITHOUT_EFFECT)}
        if settings and launch.get("changed_at"):
            found.append((settings_text(settings, digits=12), launch["changed_at"]))
    if best:
        for stage in stages_of(run, best, newest_manifest(run.attempts()[best.name])):
            if edited := [part for part in stage.changes if part != "env_kwargs"]:
                found.append((f"the task changed ({', '.join(edited)})", {best.name: stage.start}))
    found.sort(key=lambda change: max(change[1].values()))
    return [Change(str(number), text, steps) for number, (text, steps) in enumerate(found, 1)]
