"""SAC's replay buffer: raw transitions in one host array."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from longrein_policy.layers import Array

MOST_UPDATES_A_CALL = 64  # Bounds the memory of the sampled batches.
_BLOCK_BYTES = 2**24  # Saved and restored in blocks, so that neither needs a second copy.


class Transitions(NamedTuple):
    features: Any  # [..., width]
    reached: Any  # [..., width]
    action: Any  # [..., action width], in -1..1
    reward: Any  # [..., 1]
    terminated: Any  # [..., 1]

    @staticmethod
    def of(rows: Any, width: int) -> "Transitions":
        columns = [slice(width), slice(width, 2 * width), slice(2 * width, -2), slice(-2, -1), slice(-1, None)]
        return Transitions(*(rows[..., part] for part in columns))


class Replay:
    def __init__(self, capacity: int, row_width: int) -> None:
        self.rows = np.zeros((capacity, row_width), np.float32)  # The system commits its pages as they are written.
        self.added = 0

    def __len__(self) -> int:
        return min(self.added, len(self.rows))

    def add(self, transitions: Transitions) -> None:
        rows = np.concatenate(transitions, -1).reshape(-1, self.rows.shape[1])
        self.rows[(self.added + np.arange(len(rows))) % len(self.rows)] = rows
        self.added += len(rows)

    def sample(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
        return self.rows.take(rng.integers(len(self), size=shape), 0)

    def save(self) -> dict[str, Array]:
        block, filled = max(1, _BLOCK_BYTES // self.rows[0].nbytes), self.rows[: len(self)]
        blocks = {f"rows/{start}": filled[start : start + block] for start in range(0, len(self), block)}
        return {"added": np.array(self.added), **blocks}

    def restore(self, saved: Mapping[str, Array]) -> None:
        self.added = int(saved["added"])
        for name in saved:
            if name.startswith("rows/"):
                start, block = int(name.removeprefix("rows/")), saved[name]
                self.rows[start : start + len(block)] = block
