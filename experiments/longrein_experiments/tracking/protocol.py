"""Declares what a tracker does. Any of its calls may fail or hang."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from longrein_base.storage import Location
from longrein_experiments.runs.records import State
from longrein_experiments.tracking.ledger import Entry
from longrein_training.history import Row
from longrein_training.migrations import Flat

TRACKERS = {"mlflow": f"{__package__}.to_mlflow:Mlflow", "wandb": f"{__package__}.to_wandb:Wandb"}
DEFAULT_PROJECT = "longrein"
Videos = Mapping[int, Sequence[Location]]  # By step.


class FilesError(Exception):
    """A trial's rows have reached the tracker, and its videos or policies have not."""


@dataclass(frozen=True)
class Label:
    id: str  # The same through any number of launches, and wherever the folder is.
    name: str
    history: tuple[str, ...]  # A digest of the run's launches up to each one, which copies share until they part.


class TrackedTrial(Protocol):
    def last_step(self) -> int:
        """Return the step of the last row that the tracker has, or 0."""

    def send_rows(self, rows: Sequence[Row], videos: Videos) -> None:
        """Send rows beyond the last step, which hold only finite values, and any videos that are part of a row."""

    def send_files(self, videos: Videos, policies: Sequence[Path]) -> None:
        """Send the policies, and the videos that the tracker lacks and keeps apart from its rows."""

    def close(self, state: State) -> None: ...


class Tracker(Protocol):
    destination: str  # Differs between servers and between projects.
    is_offline: bool  # What was closed offline may never have reached the server.
    where: str  # For the user, once a trial has been opened.

    def __init__(self, run: Location) -> None: ...

    def open(self, trial: Label, group: Label | None, settings: Flat, entry: Entry) -> TrackedTrial:
        """Open or make the trial's one run. What the tracker notes in `entry` is stored."""
