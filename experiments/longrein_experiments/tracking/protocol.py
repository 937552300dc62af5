"""What a tracker does. Any of its calls may fail or hang."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from longrein_experiments.runs.records import State
from longrein_experiments.tracking.ledger import Entry
from longrein_training.history import Row
from longrein_training.migrations import Flat

TRACKERS = {"mlflow": f"{__package__}.to_mlflow:Mlflow", "wandb": f"{__package__}.to_wandb:Wandb"}
DEFAULT_PROJECT = "longrein"


@dataclass(frozen=True)
class Label:
    id: str  # The same through any number of launches, and wherever the folder is.
    name: str


class TrackedTrial(Protocol):
    def last_step(self) -> int:
        """Of the rows that the tracker has, or 0."""

    def send(self, rows: Sequence[Row], videos: Mapping[int, Sequence[Path]]) -> None:
        """Rows beyond the last step, with finite values only, and the videos at some of their steps."""

    def send_policies(self, files: Sequence[Path]) -> None: ...

    def close(self, state: State) -> None: ...


class Tracker(Protocol):
    destination: str  # Differs between servers and between projects.
    where: str  # For the user, once a trial has been opened.

    def open(self, trial: Label, group: Label | None, settings: Flat, entry: Entry) -> TrackedTrial:
        """The trial's one run, made if it is not there. What the tracker notes in `entry` is stored."""
