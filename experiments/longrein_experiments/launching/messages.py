"""What the driver and a trial's process tell each other."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from longrein_base.storage import Location
from longrein_experiments.runs.evaluations import Evaluations
from longrein_experiments.runs.records import State
from longrein_training.history import Row
from longrein_training.settings.schema import Settings

if TYPE_CHECKING:
    from longrein_experiments.evaluation.periodic import Outcome

# The driver's answer to a report, if the trial must not go on: it fell behind at a rung, or the launch is ending.
Stop = Literal["stopped", "interrupted"]


@dataclass(frozen=True)
class Assignment:
    """All that a process needs to run one attempt of a trial."""

    name: str
    settings: Settings
    sources: dict[str, Location]  # The run's copies of the policies that settings name, by key.
    folder: Location | None  # For this attempt's checkpoints. None if the trial has only evaluations left.
    checkpoint: Location | None  # To go on from.
    evaluations: Evaluations
    unevaluated: list[int]  # The steps of stored policies that have no result.
    rungs: list[int]  # The steps at which the driver may stop the trial early.
    undecided: list[int]  # The rungs at which the checkpoint stands, and still needs a verdict.
    is_stopped: bool  # Whether the verdict was to stop at the checkpoint.
    retries: int  # Attempts in a row that were lost before this one.


@dataclass(frozen=True)
class Progress:
    steps: int
    seconds: float
    return_mean: float | None


@dataclass
class Report:
    """What has happened in a trial since its last report."""

    progress: Progress | None = None  # None after an error, and once training has ended.
    rows: list[Row] = field(default_factory=list)  # The first report has the whole history.
    notes: list[str] = field(default_factory=list)  # For the user.
    saved: list[str] = field(default_factory=list)  # The names of the checkpoints that were stored, oldest first.
    outcomes: "dict[int, Outcome]" = field(default_factory=dict)  # Of evaluations, by steps.
    rungs: list[int] = field(default_factory=list)  # Those at which the trial now stands for a verdict.
    ending: State | None = None  # Set in the report with which training ends.
    error: str | None = None  # Why it failed. Another try would meet the same error.
    is_disk_full: bool = False
    is_last: bool = False  # Reports go on after the ending, until the evaluations are in.
