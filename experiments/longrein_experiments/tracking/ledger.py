"""Keeps RUN/tracking/, which holds the run's id and name in its trackers, and what each has been sent."""

import hashlib
import json
import uuid
from collections import defaultdict
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

from longrein_base.storage import Location
from longrein_experiments.runs.json_records import UNREADABLE, reading_record, write_record
from longrein_experiments.runs.records import Run

FORMAT_VERSION = 1
FOLDER = "tracking"
_IDENTITY = "identity.json"


@dataclass
class Entry:
    """Records what a tracker has been sent of one trial."""

    closed: str = ""  # A digest of the trial as it was when its run was last closed.
    steps: int = 0  # The last step sent by then, for a tracker that cannot be asked.
    unfinished: str = ""  # The name of an offline folder that has not been closed.


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def identity(run: Location) -> tuple[str, str]:
    """Return the run's id and name. The first call makes and stores them."""
    file = run / FOLDER / _IDENTITY
    with suppress(*UNREADABLE), reading_record(file, FORMAT_VERSION) as (record, _):
        return str(record["id"]), str(record["name"])
    made = {"id": uuid.uuid4().hex, "name": run.absolute().name}
    write_record(file, FORMAT_VERSION, made)
    return made["id"], made["name"]


class Ledger:
    """Holds one tracker's entries. A damaged file reads as empty, and the tracker is then asked what it has."""

    def __init__(self, run: Location, tracker: str, destination: str) -> None:
        self._run, self._file = run, run / FOLDER / f"{tracker}-{digest(destination)[:8]}.json"
        self.entries: defaultdict[str, Entry] = defaultdict(Entry)
        with suppress(*UNREADABLE), reading_record(self._file, FORMAT_VERSION) as (record, _):
            self.entries.update({name: Entry(**entry) for name, entry in record["trials"].items()})

    def save(self) -> None:
        if Run.is_at(self._run):  # Or else it was moved, and a write would make a folder in its place.
            trials = {name: asdict(entry) for name, entry in self.entries.items()}
            write_record(self._file, FORMAT_VERSION, {"trials": trials})
