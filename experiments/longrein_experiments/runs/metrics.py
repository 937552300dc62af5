"""Stores a trial's history as Parquet and as TensorBoard events, and reads it back."""

import io
import math
import time

import pyarrow as pa
import pyarrow.parquet as pq

from longrein_base.storage import Location, MissingFileError
from longrein_experiments.console import say
from longrein_experiments.runs.checkpoints import good_checkpoints, history_of
from longrein_experiments.runs.evaluations import Results, with_results
from longrein_experiments.runs.objective import EVAL_PREFIX
from longrein_experiments.runs.records import Run, Trial
from longrein_training.history import Row, to_columns

_WHOLE = ("steps", "episodes")


class MetricFiles:
    """Writes a trial's rows. The first write replaces the earlier files, which may go beyond the last checkpoint."""

    def __init__(self, table: Location, results: Results | None = None) -> None:
        self.rows: list[Row] = []
        self.results = results or {}  # Assign a new dict to change it, since another thread may be reading.
        self._table, self._boards = table, table.parent / "tensorboard"
        self._events = self._boards / f"events.out.tfevents.{time.time_ns()}.longrein"
        self._written = 0
        self._evaluated: set[int] = set()  # The steps whose results are written.

    def write(self) -> None:
        rows = self.rows.copy()  # Another thread adds to them.
        results, seconds = self.results, {int(row["steps"]): row["seconds"] for row in rows}
        evaluated = {steps for steps, result in results.items() if result.columns and steps in seconds}
        if self._written == len(rows) and self._evaluated == evaluated:
            return
        buffer = io.BytesIO()
        pq.write_table(_table(with_results(rows, results)), buffer)
        self._table.write_bytes(buffer.getvalue())

        late = [{"steps": at, **results[at].columns} for at in sorted(evaluated - self._evaluated)]
        new, is_first = rows[self._written :] + late, not self._written
        ages = [rows[-1]["seconds"] - seconds[int(row["steps"])] for row in new]
        events = _event_records(new, ages, starts_file=is_first)
        self._written, self._evaluated = 0, set()  # After a failed append, the next write starts over.
        if is_first:
            self._boards.remove()
            self._events.write_bytes(events)
        else:
            self._events.append_bytes(events)
        self._written, self._evaluated = len(rows), evaluated


def read_metrics(run: Run, trial: Trial) -> pa.Table | None:
    """Read a trial's metrics. If their file is damaged or missing, warn and take them from the newest checkpoint."""
    if (table := _stored_table(run.metrics(trial))) is not None:
        return table
    rows = _checkpoint_rows(run, trial)
    return _table(with_results(rows, run.evaluations(trial).results())) if rows else None


def read_rows(run: Run, trial: Trial) -> list[Row]:
    table = read_metrics(run, trial)
    rows = table.to_pylist() if table else []
    return [{name: math.nan if value is None else value for name, value in row.items()} for row in rows]


def reopen_metrics(run: Run, trial: Trial) -> MetricFiles:
    """Open the metrics of a trial that has ended, so that the results of evaluations can be added."""
    files = MetricFiles(run.metrics(trial), run.evaluations(trial).results())
    rows = read_rows(run, trial)
    files.rows = [{name: value for name, value in row.items() if not name.startswith(EVAL_PREFIX)} for row in rows]
    return files


def repair_metrics(run: Run, trial: Trial) -> None:
    """Write the metrics of a trial that has ended again, if they are damaged or a kill kept a result out of them."""
    if (table := _stored_table(run.metrics(trial))) is not None:
        rows = {row["steps"]: row for row in table.to_pylist()}
        results = run.evaluations(trial).results()
        if all(_holds(rows[steps], result.columns) for steps, result in results.items() if steps in rows):
            return
    reopen_metrics(run, trial).write()


def _holds(stored: dict[str, float | None], columns: Row) -> bool:
    return all(stored.get(name) is not None for name, value in columns.items() if not math.isnan(value))


def _stored_table(file: Location) -> pa.Table | None:
    try:
        return pq.ParquetFile(pa.BufferReader(file.read_bytes())).read()
    except (MissingFileError, pa.ArrowException, OSError):
        return None


def _checkpoint_rows(run: Run, trial: Trial) -> list[Row]:
    checkpoint = next(good_checkpoints(run.attempts()[trial.name]), None)
    rows = history_of(checkpoint) if checkpoint else []
    if rows or run.metrics(trial).is_file():
        say(f"Warning: {run.metrics(trial)} is damaged or missing, so its rows are taken from the newest checkpoint.")
    return rows


def _table(rows: list[Row]) -> pa.Table:
    columns = to_columns(rows).items()
    return pa.table({k: pa.array(v, pa.int64() if k in _WHOLE else pa.float64(), from_pandas=True) for k, v in columns})


def _event_records(rows: list[Row], ages: list[float], *, starts_file: bool) -> bytes:
    """Encode rows that are `ages` seconds old. TensorBoard's own file writer cannot use pyarrow's storage."""
    from tensorboard.compat.proto.event_pb2 import Event  # The serving image reads runs, and has no TensorBoard.
    from tensorboard.summary.writer.record_writer import RecordWriter

    buffer = io.BytesIO()
    writer = RecordWriter(buffer)
    if starts_file:
        writer.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
    for row, age in zip(rows, ages, strict=True):
        event = Event(step=int(row["steps"]), wall_time=time.time() - age)
        for name, value in row.items():
            if name != "steps" and not math.isnan(value):
                event.summary.value.add(tag=name, simple_value=value)
        writer.write(event.SerializeToString())
    return buffer.getvalue()
