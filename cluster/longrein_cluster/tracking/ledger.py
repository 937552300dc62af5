"""RUN/tracking/: the run's name with its trackers, and what each has been sent."""

import hashlib
import json
import uuid
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from typing import Any

from longrein_cluster.runs.records import Run
from longrein_policy.shared.errors import InputError
from longrein_policy.shared.storage import Location, MissingFileError

FORMAT_VERSION = 1
FOLDER = "tracking"
_IDENTITY = "identity.json"


@dataclass
class Entry:
    """Of one trial."""

    closed: str = ""  # A digest of the trial as it was when its run was last closed.
    steps: int = 0  # Sent by then. Only for a tracker that cannot be asked.
    unfinished: str = ""  # The name of an offline folder that has not been closed.


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def identity(run: Location) -> tuple[str, str]:
    """The run's id and name, which are made at the first call."""
    file = run / FOLDER / _IDENTITY
    with _reading(file) as record:
        return str(record["id"]), str(record["name"])
    made = {"id": uuid.uuid4().hex, "name": run.absolute().name}
    _write(file, made)
    return made["id"], made["name"]


class Ledger:
    """A damaged one is empty, and each trial is then compared with what the tracker has."""

    def __init__(self, run: Location, tracker: str, destination: str) -> None:
        self._run, self._file = run, run / FOLDER / f"{tracker}-{digest(destination)[:8]}.json"
        self.entries: defaultdict[str, Entry] = defaultdict(Entry)
        with _reading(self._file) as record:
            self.entries.update({name: Entry(**entry) for name, entry in record["trials"].items()})

    def save(self) -> None:
        if Run.is_at(self._run):  # Or else it was moved, and a write would make a folder in its place.
            _write(self._file, {"trials": {name: asdict(entry) for name, entry in self.entries.items()}})


def _write(file: Location, record: dict[str, Any]) -> None:
    file.write_bytes(json.dumps({"format_version": FORMAT_VERSION, **record}, indent=1).encode())


@contextmanager
def _reading(file: Location) -> Iterator[dict[str, Any]]:
    """A record that is missing, or of the wrong form, only ends the block."""
    record: dict[str, Any] = {}
    version = FORMAT_VERSION
    with suppress(MissingFileError, ValueError, KeyError, TypeError, RecursionError):
        stored = json.loads(file.read_bytes(limit=2**26))
        version, record = int(stored["format_version"]), stored
    if version > FORMAT_VERSION:
        raise InputError(f"{file} is from a newer Longrein. Upgrade Longrein.")
    with suppress(KeyError, TypeError, AttributeError):
        yield record
