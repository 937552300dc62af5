"""Finds the good checkpoints among a trial's attempts."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress

from longrein_base.storage import Location
from longrein_training.checkpoint import Checkpoint, DamagedCheckpointError
from longrein_training.history import History, Row

STOPPED_EARLY = "stopped_early"  # A key in the manifest of the checkpoint at which a sweep stopped a trial.
OnDamage = Callable[[Location, str], None]  # Takes the folder and the reason.


def checkpoint_folders(attempts: Sequence[Location]) -> Iterator[Location]:
    """List the checkpoints' folders in these attempts, newest first."""
    for attempt in reversed(attempts):
        folders = [folder for folder in attempt.children() if re.fullmatch(r"checkpoint_\d+", folder.name)]
        yield from sorted(folders, key=lambda folder: -int(folder.name.removeprefix("checkpoint_")))


def good_checkpoints(
    attempts: Sequence[Location], *, quick: bool = True, on_damage: OnDamage = lambda *_: None
) -> Iterator[Checkpoint]:
    """Yield the undamaged checkpoints, newest first. Each is checked only when it is reached."""
    return good_among(checkpoint_folders(attempts), quick=quick, on_damage=on_damage)


def manifests_among(folders: Iterable[Location]) -> Iterator[Checkpoint]:
    """Open the checkpoints that have a whole manifest, and check none of their other files."""
    for folder in folders:
        with suppress(DamagedCheckpointError):
            yield Checkpoint.open(folder)


def newest_manifest(attempts: Sequence[Location]) -> Checkpoint | None:
    return next(manifests_among(checkpoint_folders(attempts)), None)


def good_among(
    folders: Iterable[Location], *, quick: bool = True, on_damage: OnDamage = lambda *_: None
) -> Iterator[Checkpoint]:
    for folder in folders:
        try:
            checkpoint = Checkpoint.open(folder)
            checkpoint.check(quick=quick)
        except DamagedCheckpointError as error:
            on_damage(folder, str(error))
        else:
            yield checkpoint


def history_of(checkpoint: Checkpoint) -> list[Row]:
    history = History()
    history.restore(checkpoint.arrays())
    return history.rows


def previous_row(checkpoint: Checkpoint) -> float:
    """Give the steps of the last row before a checkpoint. A trial ends a row at each rung, and has passed those."""
    return max((row["steps"] for row in history_of(checkpoint) if row["steps"] < checkpoint.steps), default=0)
