"""Keeps RUN/tracking/, which holds the run's id and name in its trackers, and what each has been sent."""

import hashlib
import json
import uuid
from collections import defaultdict
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

from longrein_base.errors import LongreinError
from longrein_base.storage import Location
from longrein_experiments.runs.json_records import UNREADABLE, reading_record, write_record
from longrein_experiments.runs.reading import open_run
from longrein_experiments.runs.records import Run

FORMAT_VERSION = 2  # In the first, the identity has no `location`.
FOLDER = "tracking"
_IDENTITY = "identity.json"


@dataclass
class Entry:
    """Records what a tracker has been sent of one trial."""

    closed: str = ""  # A digest of the trial as it was when its run was last closed.
    steps: int = 0  # The last step sent by then, for a launch that cannot ask the tracker.
    unfinished: str = ""  # The name of an offline folder that has not been closed.


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def identity(run: Location) -> tuple[str, str]:
    """Return the run's id and name. They follow a folder that is moved, and a copy gets its own once it goes on."""
    run = run.absolute()
    stored = _stored_identity(run)
    original = Location.parse(stored.get("location", run))
    if original != run and _may_still_be_at(original, run, stored["id"]):
        if _is_behind_or_level(run, original):
            return stored["id"], stored["name"]
        stored = {}
        (run / FOLDER).remove()  # It tells of the original's runs.
    record = {"id": uuid.uuid4().hex, "name": run.name} | stored | {"location": str(run)}
    if record != stored:
        write_record(run / FOLDER / _IDENTITY, FORMAT_VERSION, record)
    return record["id"], record["name"]


def _stored_identity(run: Location) -> dict[str, str]:
    with suppress(*UNREADABLE), reading_record(run / FOLDER / _IDENTITY, FORMAT_VERSION) as (record, _):
        return {key: str(record[key]) for key in {"id", "name", *record}}
    return {}


def _may_read(original: Location, run: Location) -> bool:
    """Allow only this machine and the run's own store, as a folder from elsewhere must not choose a server."""
    return original.is_local or (original.scheme, original.options) == (run.scheme, run.options)


def _may_still_be_at(original: Location, run: Location, run_id: str) -> bool:
    with suppress(LongreinError):
        return not _may_read(original, run) or _stored_identity(original).get("id") == run_id
    return True


def _is_behind_or_level(run: Location, original: Location) -> bool:
    """Tell whether the original has had each of the run's launches, as the same folder under another path has."""
    launches = open_run(run).launches
    with suppress(LongreinError):
        return _may_read(original, run) and open_run(original).launches[: len(launches)] == launches
    return False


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
