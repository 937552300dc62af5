"""Reads and writes the JSON files of a run folder, each of which holds the version of its format."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from longrein_base.errors import InputError
from longrein_base.storage import Location, MissingFileError


class DamagedRecordError(InputError):
    pass


UNREADABLE = DamagedRecordError, MissingFileError


def write_record(file: Location, version: int, record: dict[str, Any]) -> None:
    file.write_bytes(json.dumps({"format_version": version, **record}, indent=1).encode())


@contextmanager
def reading_record(file: Location, newest_version: int) -> Iterator[tuple[dict[str, Any], int]]:
    """Yield a record and its version. If the block meets a missing or mistyped field, the record counts as damaged."""
    data = file.read_bytes(limit=2**28)
    try:
        record = json.loads(data)
        version = record.pop("format_version")
        if version <= newest_version:
            yield record, version
            return
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise DamagedRecordError(f"{file} is damaged, or is not Longrein's.") from None
    raise InputError(f"{file} is from a newer Longrein. Upgrade Longrein.")
