"""Reads and writes the episodes of an evaluation folder. docs/evaluate.md describes the format."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from longrein_base.errors import InputError
from longrein_base.storage import Location
from longrein_experiments.evaluation.edits import Digests
from longrein_training.metrics import ENV_PREFIX

FORMAT_VERSION = 4
EPISODES = "episodes.parquet"  # The episodes of the latest command.
EARLIER = "earlier.parquet"  # The episodes of earlier commands, which would otherwise be lost.
_MARK = b"longrein_evaluation_format"
_UNFINISHED = b"longrein_unfinished"
_ADDED_LATER = ("success", "cause", "condition", "changes", "trial", "trained_steps", "version")
_SCHEMA = pa.schema(  # Each metric adds a column.
    {
        "policy": pa.string(),
        "env": pa.string(),
        "seed": pa.int64(),
        "return": pa.float64(),
        "length": pa.int64(),
        "ending": pa.string(),
        "video": pa.string(),
        "setup": pa.string(),
        "success": pa.float64(),
        "metric_counts": pa.map_(pa.string(), pa.int64()),
        "cause": pa.string(),
        "condition": pa.string(),
        "changes": pa.string(),
        "trial": pa.string(),
        "trained_steps": pa.int64(),
        "version": pa.string(),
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
    setup: str  # A hash of the policy and of what the environment is made from.
    success: float | None
    metrics: dict[str, float]  # Means over the episode.
    metric_counts: dict[str, int]  # How many values each of them is the mean of.
    cause: str | None = None  # Why it diverged.
    condition: str | None = None  # The varied arguments, as JSON.
    changes: str | None = None  # The other arguments that differ from the policy's own, as JSON.
    trial: str | None = None
    trained_steps: int | None = None
    version: str | None = None  # The policy's version.

    @property
    def key(self) -> tuple[str, int]:
        return self.setup, self.seed

    @property
    def varied(self) -> dict[str, Any]:
        return json.loads(self.condition or "{}")

    @property
    def is_fall(self) -> bool:
        return self.ending == "diverged" or (self.ending == "terminated" and not self.success)


def read_records(file: Location) -> list[Record]:
    """Read the file's episodes. A missing file has none."""
    return read_progress(file)[0]


def read_progress(file: Location) -> tuple[list[Record], Digests | None]:
    """Read the file's episodes and, if their evaluation is unfinished, the digests of the files that they read."""
    if not file.exists():
        return [], None
    try:
        table = pq.ParquetFile(pa.BufferReader(file.read_bytes())).read()
        metadata = table.schema.metadata or {}
        version = int(metadata[_MARK])
        if version <= FORMAT_VERSION:
            return [_record(row) for row in table.to_pylist()], json.loads(metadata.get(_UNFINISHED, "null"))
    except (pa.ArrowException, OSError, KeyError, ValueError):
        raise InputError(
            f"{file} is damaged or is not from `longrein evaluate`. Move it, or use another folder."
        ) from None
    raise InputError(f"{file} has format {version}, and this Longrein reads up to {FORMAT_VERSION}. Upgrade Longrein.")


def write_records(file: Location, records: Sequence[Record], unfinished: Digests | None = None) -> None:
    schema = _SCHEMA
    if unfinished is not None:
        schema = schema.with_metadata(schema.metadata | {_UNFINISHED: json.dumps(unfinished)})
    for name in sorted({name for record in records for name in record.metrics}):
        schema = schema.append(pa.field(ENV_PREFIX + name, pa.float64()))
    sink = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist([_row(record) for record in records], schema), sink)
    file.write_bytes(sink.getvalue().to_pybytes())


def _row(record: Record) -> dict[str, Any]:
    metrics = {ENV_PREFIX + name: mean for name, mean in record.metrics.items()}
    return {**vars(record), "return": record.total_reward, **metrics}


def _record(row: dict[str, Any]) -> Record:
    """Read one row. Older formats lack the metrics, or some of the columns in `_ADDED_LATER`."""
    counts = dict(row.get("metric_counts") or {})
    metrics = {name: row[ENV_PREFIX + name] for name in counts}
    fields = {name: row[name] for name in ("policy", "env", "seed", "length", "ending", "video", "setup")}
    fields |= {name: row.get(name) for name in _ADDED_LATER}
    return Record(total_reward=row["return"], metrics=metrics, metric_counts=counts, **fields)
