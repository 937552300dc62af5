"""Stores a trial's checkpoints and policies in the run, while training goes on."""

import shutil
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from longrein_base.errors import LongreinError
from longrein_base.storage import Location, StorageError, concurrently, is_disk_full
from longrein_training.checkpoint import MANIFEST, Snapshot

_RETRY_PAUSES = (1, 2, 4, 8, 15, 30)  # Seconds.


class SaveError(StorageError):
    """A checkpoint could not be stored. Another try, or another node, may do better."""


class DiskFullError(StorageError):
    pass


class Uploader:
    """Stores files on one thread, so a checkpoint is stored only after the policies that were handed in before it."""

    def __init__(self, scratch: Path) -> None:
        self._scratch, self._checkpoints = scratch, 0
        self.thread = ThreadPoolExecutor(1)

    def save(self, snapshot: Snapshot, attempt: Location) -> Future[str]:
        """Write a checkpoint to this node's disk, and start to copy it to the run. The future gives its name."""
        folder = attempt / f"checkpoint_{self._checkpoints:06d}"
        self._checkpoints += 1
        with ExitStack() as stack:
            try:
                staged = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=self._scratch)))
                snapshot.write(staged)
            except OSError as error:
                raise _save_error(error) from error
            return self.thread.submit(_store, staged, folder, stack.pop_all())


def _store(staged: Path, folder: Location, cleanup: ExitStack) -> str:
    with cleanup:
        try:
            _copy(staged, folder)
        except (OSError, LongreinError) as error:
            raise _save_error(error) from error
    return folder.name


def write_patiently(file: Location, read: Callable[[], bytes]) -> None:
    """Write what `read` gives, and wait out about a minute of an outage in object storage."""
    if file.is_local:
        Path(file.parent.path).mkdir(exist_ok=True)  # Unlike `write_bytes`, this raises if the run has been moved.
    else:
        for pause in _RETRY_PAUSES:
            try:
                return file.write_bytes(read())
            except LongreinError:
                time.sleep(pause)
    return file.write_bytes(read())


def _copy(staged: Path, folder: Location) -> None:
    """Copy a checkpoint's files, with the manifest last."""
    files = [file for file in staged.iterdir() if file.name != MANIFEST]
    if not folder.is_local:
        concurrently(lambda file: write_patiently(folder / file.name, file.read_bytes), files)
        write_patiently(folder / MANIFEST, (staged / MANIFEST).read_bytes)
        return
    # The run's own folder is never made: it may have been moved, or this node may not mount it.
    for part in (folder.parent.parent, folder.parent, folder):
        Path(part.path).mkdir(exist_ok=True)
    for file in [*files, staged / MANIFEST]:
        shutil.copyfile(file, Path(folder.path, file.name))


def _save_error(error: Exception) -> StorageError:
    if is_disk_full(error):
        return DiskFullError()
    return SaveError(f"A checkpoint could not be stored. {error}")
