"""One trial's training: `step`, `save`, `restore` and `policy`. Its caller owns the loop."""

import math
import time
from collections.abc import Mapping
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from longrein_policy.errors import LongreinError
from longrein_policy.layers import Array
from longrein_policy.policy import Policy
from longrein_training.checkpoint import Checkpoint, write_checkpoint
from longrein_training.history import Row, is_row_due, to_columns, to_rows
from longrein_training.settings.schema import Settings
from longrein_training.state import Branch, flatten


class Engine(Protocol):
    """Environments and a learner. The schedule, the history and the checkpoint's files are the Trainer's."""

    @property
    def steps(self) -> int: ...

    def notes(self, gpus: float) -> list[str]:
        """For the user: what runs where, and a warning if the trial holds `gpus` that it cannot use."""

    def iterate(self, lr: float) -> Mapping[str, Any]:
        """Collect and learn once. Gives the same metrics each time."""

    def statistics(self) -> dict[str, float]:
        """`return_mean` and `length_mean` of recent episodes, NaN until one ends, and the count of `episodes`."""

    def policy(self) -> Policy: ...

    def save(self) -> dict[str, Array]:
        """Names that start with `learner/` must hold finite values, apart from `learner/replay/`."""

    def restore(self, saved: Mapping[str, Array]) -> list[str]:
        """Gives a warning for whatever could not be restored."""

    def close(self) -> None: ...


def _engine(settings: Settings, seed: int, cpus: int, start: Policy | None) -> Engine:
    if settings.engine == "rllib":
        from longrein_training.rllib.engine import RllibEngine

        return RllibEngine(settings, seed, cpus)
    from longrein_training.learners.engine import JaxEngine

    return JaxEngine(settings, seed, cpus, start)


class Trainer:
    def __init__(self, settings: Settings, seed: int, cpus: int = 1, start: Policy | None = None) -> None:
        self.settings, self.seed = settings, seed
        self.engine = _engine(settings, seed, cpus, start)
        self.history: list[Row] = []
        self._seconds_before, self._started = 0.0, math.nan

    @property
    def steps(self) -> int:
        return self.engine.steps

    @property
    def done(self) -> bool:
        return self.steps >= self.settings.steps

    @property
    def seconds(self) -> float:
        """Wall time since the first step, with that of earlier launches."""
        return self._seconds_before + (0 if math.isnan(self._started) else time.monotonic() - self._started)

    def step(self) -> None:
        """One iteration."""
        if math.isnan(self._started):
            self._started = time.monotonic()
        settings, before = self.settings, self.steps
        lr = settings.lr * (1 - before / settings.steps if settings.lr_schedule == "linear" else 1)
        metrics = self.engine.iterate(lr)
        if self.done or is_row_due(before, self.steps):
            row = {"steps": self.steps, "seconds": self.seconds, **self.engine.statistics(), "lr": lr, **metrics}
            self.history.append({name: float(value) for name, value in row.items()})

    def policy(self) -> Policy:
        score = self.engine.statistics()["return_mean"]
        origin = {"tool": "longrein", "tool_version": version("longrein"), "algo": self.settings.algo}
        progress = {"seed": self.seed, "steps": self.steps, "return_mean": None if math.isnan(score) else float(score)}
        return replace(self.engine.policy(), origin=origin | progress)

    def save(self, folder: Path) -> None:
        arrays, policy = self.engine.save(), self.policy()
        for name, array in Branch(arrays, "learner").items():
            if not name.startswith("replay/") and not np.isfinite(array).all():
                raise LongreinError(f"Training diverged: {name} is not finite. Resume with a lower lr.")
        facts = {key: policy.origin[key] for key in ("algo", "seed", "steps", "return_mean")}
        arrays = flatten(to_columns(self.history), "history/") | arrays
        write_checkpoint(folder, arrays, policy, {**facts, "seconds": self.seconds})

    def restore(self, checkpoint: Checkpoint) -> list[str]:
        """Gives a warning for whatever could not be restored."""
        saved = checkpoint.arrays()
        self.history = to_rows(Branch(saved, "history"))
        self._seconds_before, self._started = checkpoint.manifest["seconds"], math.nan
        return self.engine.restore(saved)

    def close(self) -> None:
        self.engine.close()
