"""Checks a sweep's search space, and lists the configurations of a grid or random search."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from longrein_base.errors import InputError, did_you_mean
from longrein_training.configure.checks import why_unread
from longrein_training.configure.keys import RANGES, SOURCES, is_placement
from longrein_training.migrations import Flat
from longrein_training.settings.schema import Settings

MAX_TRIALS = 10_000


@dataclass(frozen=True)
class Axis:
    """The values that a sweep tries for one setting."""

    kind: str  # grid, or one of RANGES.
    values: list[Any]  # The choices, or a range's two ends, both included.

    def draw(self, rng: np.random.Generator) -> Any:
        if self.kind in ("grid", "choice"):
            return self.values[rng.integers(len(self.values))]
        low, high = self.values
        if self.kind == "randint":
            return int(rng.integers(low, high, endpoint=True))
        return rng.uniform(low, high) if self.kind == "uniform" else low * (high / low) ** rng.uniform()


def axes(settings: Settings) -> dict[str, Axis]:
    """Check the search space, and give its axes by key."""
    sweep = settings.sweep
    space = {key: _axis(key, form) for key, form in sweep.params.items()}
    for key in space:
        if reason := why_unread(settings, key):
            raise InputError(f"'sweep.params.{key}' would change nothing, as {reason}.")
    if sweep.search == "optuna" and all(axis.kind in ("grid", "choice") for axis in space.values()) and space:
        points = math.prod(len(axis.values) for axis in space.values())
        if sweep.samples > points:
            raise InputError(f"'sweep.samples' is {sweep.samples}, but 'sweep.params' has only {points} combinations.")
    if sweep.search == "optuna" and not space:
        raise InputError("'sweep.search' is optuna, but 'sweep.params' names nothing to vary.")
    if sweep.search == "random" and sweep.samples > 1 and all(axis.kind == "grid" for axis in space.values()):
        raise InputError("'sweep.samples' would repeat the same trials, as 'sweep.params' has no range. Add 'seeds'.")
    if (trials := configuration_count(settings, space) * len(settings.seeds)) > MAX_TRIALS:
        raise InputError(f"The sweep has {trials:,} trials; the limit is {MAX_TRIALS:,}.")
    return space


def configuration_count(settings: Settings, space: dict[str, Axis]) -> int:
    grid = math.prod(len(axis.values) for axis in space.values() if axis.kind == "grid")
    return settings.sweep.samples * (1 if settings.sweep.search == "optuna" else grid)


def configurations(settings: Settings) -> list[Flat]:
    """List the whole grid once for each sample. A draw depends only on its position, so more samples only add."""
    space = axes(settings)
    grid = {key: axis.values for key, axis in space.items() if axis.kind == "grid"}
    points = (point for _ in range(settings.sweep.samples) for point in itertools.product(*grid.values()))
    found = []
    for index, point in enumerate(itertools.islice(points, configuration_count(settings, space))):
        rng = np.random.default_rng(index)
        found.append({key: space[key].draw(rng) for key in sorted(space)} | dict(zip(grid, point, strict=True)))
    return found


def _axis(key: str, form: Any) -> Axis:
    name = f"'sweep.params.{key}'"
    is_run_wide = key.partition(".")[0] in ("seeds", "sweep", "engine", "objective", "track")
    if is_run_wide or is_placement(key) or key in SOURCES:
        raise InputError(f"{name}: {key!r} cannot be swept; it holds for the whole run.")
    kind, values = next(iter(form.items())) if isinstance(form, dict) and len(form) == 1 else ("grid", form)
    if kind not in ("grid", *RANGES) or not isinstance(values, list) or not values:
        raise InputError(
            f"{name} must be a list of values, or one of {', '.join(RANGES)} with a list, "
            f"such as {{loguniform: [1e-4, 1e-2]}}.{did_you_mean(kind, RANGES) if kind not in RANGES else ''}"
        )
    if kind not in ("grid", "choice"):
        numbers = (int,) if kind == "randint" else (int, float)
        is_range = len(values) == 2 and all(type(end) in numbers and abs(end) < 1e18 for end in values)
        if not is_range or not (0 if kind == "loguniform" else -math.inf) < values[0] < values[1]:
            needs = {"randint": "whole numbers", "loguniform": "numbers above 0"}.get(kind, "numbers")
            raise InputError(f"{name}: {kind} takes two {needs}, the lower first, not {values}.")
    return Axis(kind, values)
