"""Lets a user take over the command of one simulation, and hand it back."""

import numpy as np

from longrein_base.arrays import Array


class HeldCommand:
    """Replaces a task's command with `value` while that is set, and then restores the task's own latest."""

    def __init__(self) -> None:
        self.value: Array | None = None
        self._written: Array | None = None

    @property
    def is_active(self) -> bool:
        return self.value is not None or self._written is not None

    def replace(self, current: Array) -> Array:
        """Give the command to write over the one that the simulation has now."""
        if self._written is None or not np.array_equal(current, self._written):
            self._own = np.array(current)
        self._written = None if self.value is None else self.value.astype(current.dtype)
        return self._own if self._written is None else self._written
