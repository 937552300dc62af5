"""The steps at which a resume changed how a run trains or is evaluated."""

from dataclasses import dataclass

from longrein_cluster.report.configurations import settings_text
from longrein_cluster.runs.records import Run

_WITHOUT_EFFECT = ("seeds", "sweep.", "checkpoint.", "resources.", "track", "objective")  # On any curve.


@dataclass(frozen=True)
class Change:
    mark: str  # On the charts.
    text: str
    steps: dict[str, int]  # By trial.


def changes_of(run: Run) -> list[Change]:
    """Launches from before these steps were recorded have none."""
    found: list[Change] = []
    for launch in run.launches:
        settings = {key: value for key, value in launch["changes"].items() if not key.startswith(_WITHOUT_EFFECT)}
        if settings and launch.get("changed_at"):
            found.append(Change(str(len(found) + 1), settings_text(settings, digits=12), launch["changed_at"]))
    return found
