"""Turns a trial's metrics into curves over its steps."""

import numpy as np
import pyarrow as pa

from longrein_base.arrays import Array

Curve = tuple[Array, Array]  # Steps, and the values there.
SPEED = "steps_per_second"
_SPEED_POINTS = 40


def curves_of(table: pa.Table | None) -> dict[str, Curve]:
    """Make a curve of each column that has finite values, and one of the throughput, named `SPEED`."""
    if not table or not {"steps", "seconds"} <= set(table.column_names):
        return {}
    columns = {name: np.asarray(table[name], float) for name in table.column_names}
    steps, seconds = columns["steps"], columns["seconds"]
    # Rows can be milliseconds apart, so the speed is taken over even stretches of the run.
    rows = np.unique(np.searchsorted(steps, np.linspace(steps[0], steps[-1], _SPEED_POINTS)))
    with np.errstate(divide="ignore"):
        speed = np.diff(steps[rows]) / np.diff(seconds[rows])
    curves = {name: (steps, values) for name, values in columns.items()} | {SPEED: (steps[rows[1:]], speed)}
    return {name: (x[good], y[good]) for name, (x, y) in curves.items() if (good := np.isfinite(y)).any()}
