"""The stored episodes of an evaluation folder. See docs/evaluate.md for the format."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass

import pyarrow as pa
import pyarrow.parquet as pq

from longrein_policy.errors import InputError
from longrein_policy.storage import Location

FORMAT_VERSION = 1
EPISODES = "episodes.parquet"  # Those of the latest command.
EARLIER = "earlier.parquet"  # Those of other commands, which would otherwise be lost.
_MARK = b"longrein_evaluation_format"
_SCHEMA = pa.schema(  # In the order of Record's fields.
    {
        "policy": pa.string(),
        "env": pa.string(),
        "seed": pa.int64(),
        "return": pa.float64(),
        "length": pa.int64(),
        "ending": pa.string(),
        "video": pa.string(),
        "setup": pa.string(),
    },
    {_MARK: str(FORMAT_VERSION)},
)


@dataclass(frozen=True)
class Record:
    policy: str
    env: str
    seed: int
    total_reward: float
    length: int
    ending: str
    video: str | None  # A file's name in the same folder.
    setup: str  # A hash of everything but the seed that decides the episode.

    @property
    def key(self) -> tuple[str, int]:
        return self.setup, self.seed


def read_records(file: Location) -> list[Record]:
    """The file's episodes; none if there is no file."""
    if not file.exists():
        return []
    try:
        table = pq.ParquetFile(pa.BufferReader(file.read_bytes())).read()
        version = int((table.schema.metadata or {})[_MARK])
        if version <= FORMAT_VERSION:
            return [Record(*row.values()) for row in table.select(_SCHEMA.names).to_pylist()]
    except (pa.ArrowException, OSError, KeyError, ValueError):
        raise InputError(
            f"{file} is damaged or is not from `longrein evaluate`. Move it, or use another folder."
        ) from None
    raise InputError(f"{file} has format {version}, and this Longrein reads up to {FORMAT_VERSION}. Upgrade Longrein.")


def write_records(file: Location, records: Sequence[Record]) -> None:
    rows = [dict(zip(_SCHEMA.names, astuple(record), strict=True)) for record in records]
    sink = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(rows, _SCHEMA), sink)
    file.write_bytes(sink.getvalue().to_pybytes())
