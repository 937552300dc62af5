"""SAC's replay buffer: raw transitions in one array."""

from collections.abc import Mapping
from typing import Generic, NamedTuple

import numpy as np

from longrein_base.arrays import AnyArray, Array
from longrein_training.health.blow_ups import Verdict

MAX_UPDATES_PER_CALL = 64  # Bounds the memory of the sampled batches.
_BLOCK_BYTES = 2**24  # The buffer is saved and restored in blocks, so that no second copy of it is needed.


class Transitions(NamedTuple, Generic[AnyArray]):
    obs: AnyArray  # [..., width]
    next_obs: AnyArray  # [..., width]
    action: AnyArray  # [..., action size], in -1..1
    reward: AnyArray  # [..., 1]
    # [..., 1]: 1 at a true end. Otherwise 1 - gamma ** (steps - 1), so that `gamma * (1 - terminated)` is the discount.
    terminated: AnyArray

    @staticmethod
    def from_rows(rows: AnyArray, width: int) -> "Transitions[AnyArray]":
        columns = [slice(width), slice(width, 2 * width), slice(2 * width, -2), slice(-2, -1), slice(-1, None)]
        return Transitions(*(rows[..., part] for part in columns))


class Quarantine:
    """Holds transitions with a record reward until their episode ends. A blow-up's rewards would wreck a critic."""

    def __init__(self, row_width: int) -> None:
        self._rows, self._envs = np.zeros((0, row_width), np.float32), np.zeros(0, np.int64)

    def exchange(self, transitions: Transitions[Array], verdict: Verdict, first_env: int = 0) -> Array:
        """Hold the pending ones of these transitions [time, env], and release earlier ones whose episode ended well."""
        if not (len(self._rows) or verdict.is_pending.any()):
            return self._rows
        is_cleared, is_condemned = (
            np.isin(self._envs, first_env + np.flatnonzero(flags))
            for flags in (verdict.is_cleared, verdict.is_condemned)
        )
        prizes, stays = self._rows[is_cleared], ~(is_cleared | is_condemned)
        pending = np.concatenate([np.asarray(part)[verdict.is_pending] for part in transitions], -1, dtype=np.float32)
        self._rows = np.concatenate([self._rows[stays], pending])
        self._envs = np.concatenate([self._envs[stays], first_env + np.nonzero(verdict.is_pending)[1]])
        return prizes

    def save(self) -> dict[str, Array]:
        return {"rows": self._rows, "envs": self._envs} if len(self._rows) else {}

    def restore(self, saved: Mapping[str, Array]) -> None:
        self._rows, self._envs = saved.get("rows", self._rows[:0]), saved.get("envs", self._envs[:0])


class ReplayBuffer:
    def __init__(self, capacity: int, row_width: int) -> None:
        self.rows = np.zeros((capacity, row_width), np.float32)  # The system commits its pages as they are written.
        self.added = 0

    def __len__(self) -> int:
        return min(self.added, len(self.rows))

    def add(self, transitions: Transitions[Array], keep: Array) -> None:
        """Add the transitions that `keep` marks. If the buffer cannot hold them all, add only the last ones."""
        capacity, count = len(self.rows), int(keep.sum())
        order = keep.cumsum() - 1
        is_written = keep.ravel() & (order >= count - capacity)
        self._write(np.where(is_written, (self.added + order) % capacity, capacity), transitions)
        self.added += count

    def add_rows(self, rows: Array) -> None:
        if len(rows):
            self.add(Transitions.from_rows(rows, 0), np.ones(len(rows), bool))

    def sample(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
        return self.rows.take(rng.integers(len(self), size=shape), 0)

    def save(self) -> dict[str, Array]:
        block = max(1, _BLOCK_BYTES // (4 * self.rows.shape[1]))
        starts = range(0, len(self), block)
        blocks = {f"rows/{start}": np.asarray(self.rows[start : min(start + block, len(self))]) for start in starts}
        return {"added": np.array(self.added), **blocks}

    def restore(self, saved: Mapping[str, Array]) -> None:
        self.added = int(saved["added"])
        for name in saved:
            if name.startswith("rows/"):
                start, block = int(name.removeprefix("rows/")), saved[name]
                self._write(start + np.arange(len(block)), (block,))

    def _write(self, places: Array, columns: tuple[Array, ...]) -> None:
        """Write rows to their places. A place past the end skips its row, so the arguments keep a fixed shape."""
        is_inside = places < len(self.rows)
        self.rows[places[is_inside]] = np.concatenate(columns, -1).reshape(len(places), -1)[is_inside]
