"""Sums up episodes into the scores that `evaluate` returns."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean, pstdev
from typing import Any, TypeVar

from longrein_base.errors import LongreinError
from longrein_base.storage import Location
from longrein_experiments.evaluation.conditions import condition_text
from longrein_experiments.evaluation.records import Record
from longrein_training.metrics import Total, add_totals, means

Key = TypeVar("Key")


@dataclass(frozen=True)
class Score:
    """Holds the scores of one policy's episodes."""

    name: str
    episodes: int
    return_mean: float
    return_std: float
    videos: tuple[str, ...]  # Paths or URIs.
    metrics: dict[str, float] = field(hash=False)  # Each reported metric's mean, and `success_rate`.
    diverged: int = 0  # How many of the episodes diverged. They count as failures, with what they had earned.


@dataclass(frozen=True)
class ConditionScore:
    """Holds the scores of one policy's episodes under one condition."""

    name: str
    condition: dict[str, Any] = field(hash=False)
    episodes: int
    diverged: int
    return_mean: float
    return_std: float
    termination_rate: float  # The share that terminated without a success, or diverged: for a walker, its falls.
    videos: tuple[str, ...]
    metrics: dict[str, float] = field(hash=False)


@dataclass(frozen=True)
class Evaluation:
    """Holds the scores of all episodes together, and those of each policy and condition."""

    episodes: int
    return_mean: float
    return_std: float
    videos: tuple[str, ...]
    policies: tuple[Score, ...]
    metrics: dict[str, float] = field(hash=False)
    diverged: int = 0
    conditions: tuple[ConditionScore, ...] = ()  # Only with `vary`.


def by_policy(records: Sequence[Record]) -> dict[str, list[Record]]:
    return _grouped(records, lambda record: record.policy)


def _grouped(records: Sequence[Record], key: Callable[[Record], Key]) -> dict[Key, list[Record]]:
    groups: dict[Key, list[Record]] = {}
    for record in records:
        groups.setdefault(key(record), []).append(record)
    return groups


def check_health(records: Sequence[Record]) -> None:
    """Refuse an evaluation in which every episode diverged, since it shows only a broken environment."""
    if all(record.cause for record in records):
        raise LongreinError(f"{records[0].policy}: {describe_diverged(records)}")


def describe_diverged(records: Sequence[Record]) -> str:
    first, *others = (record for record in records if record.cause)
    where = f" with {condition_text(first.varied)}" if first.condition else ""
    return (
        f"{len(others) + 1:,} of {len(records):,} episodes diverged, and count as failures. "
        f"At step {first.length:,} of seed {first.seed}{where}, {first.cause}"
    )


def summarize(records: Sequence[Record], folder: Location) -> Evaluation:
    def figures(group: Sequence[Record]) -> dict[str, Any]:
        returns = [record.total_reward for record in group]
        return {
            "episodes": len(group),
            "diverged": sum(record.ending == "diverged" for record in group),
            "return_mean": fmean(returns),
            "return_std": pstdev(returns),
            "videos": tuple(str(folder / record.video) for record in group if record.video),
            "metrics": _metrics(group),
        }

    policies = tuple(Score(name, **figures(group)) for name, group in by_policy(records).items())
    conditions = []
    for (name, condition), group in _grouped(records, lambda record: (record.policy, record.condition)).items():
        if condition:
            falls = fmean(record.is_fall for record in group)
            conditions.append(ConditionScore(name, json.loads(condition), termination_rate=falls, **figures(group)))
    return Evaluation(**figures(records), policies=policies, conditions=tuple(conditions))


def _metrics(records: Sequence[Record]) -> dict[str, float]:
    episodes = (
        {name: Total(record.metrics[name] * count, count) for name, count in record.metric_counts.items()}
        for record in records
    )
    metrics = dict(sorted(means(add_totals(*episodes)).items()))
    if successes := [record.success for record in records if record.success is not None]:
        metrics["success_rate"] = fmean(successes)
    return metrics
