"""What the driver and a trial's process tell each other. Tune passes these on without looking inside."""

from dataclasses import dataclass, field

from longrein_base.storage import Location
from longrein_experiments.runs.evaluations import Evaluations
from longrein_training.history import Row
from longrein_training.settings.schema import Settings


@dataclass(frozen=True)
class Assignment:
    name: str
    folder: str  # The name of this attempt's folder of checkpoints.
    settings: Settings
    sources: dict[str, Location]  # The run's copies of the policies that settings name, by key.
    checkpoint: Location | None  # To go on from.
    pauses: tuple[int, ...]  # Steps at which a report is wanted.
    remote: bool  # Whether the run is in object storage.
    retries: int  # Starts in a row that were lost before this one.
    evaluations: Evaluations
    waits: bool = False  # Whether the checkpoint is at a rung, where the trial must report before it goes on.


@dataclass(frozen=True)
class Report:
    steps: int
    seconds: float
    return_mean: float | None
    done: bool
    rows: list[Row]  # Those since the last report. The first has the whole history.
    notes: list[str]  # For the user.
    saved: str | None = None  # The folder of a checkpoint that has been stored since the last report.
    policies: tuple[int, ...] = ()  # The steps of those that have since been stored to be evaluated.


@dataclass(frozen=True)
class Failure:
    """An error of the trial's own, which another try would meet again."""

    message: str
    saved: str | None = None  # As in a Report.
    rows: list[Row] = field(default_factory=list)
