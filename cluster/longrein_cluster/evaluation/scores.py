"""What an evaluation returns."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean, pstdev
from typing import Any

from longrein_cluster.evaluation.conditions import condition_text
from longrein_cluster.evaluation.records import Record
from longrein_policy.shared.errors import LongreinError
from longrein_policy.shared.storage import Location
from longrein_training.rollout.metrics import Total, add_totals, means

_MAX_DIVERGED_SHARE, _ALWAYS_TOLERATED = 0.2, 4


@dataclass(frozen=True)
class Score:
    """One policy's episodes."""

    name: str
    episodes: int
    return_mean: float
    return_std: float
    videos: tuple[str, ...]  # Paths or URIs.
    metrics: dict[str, float] = field(hash=False)  # The mean of each that the environment reports, and `success_rate`.
    diverged: int = 0  # Of the `episodes`. They are in no mean.


@dataclass(frozen=True)
class ConditionScore:
    """One policy's episodes under one condition. Where too many diverged, the scores are None."""

    name: str
    condition: dict[str, Any] = field(hash=False)
    episodes: int
    diverged: int
    return_mean: float | None = None
    return_std: float | None = None
    termination_rate: float | None = None  # The share that the environment terminated: for a walker, its falls.
    videos: tuple[str, ...] = ()
    metrics: dict[str, float] = field(hash=False, default_factory=dict)


@dataclass(frozen=True)
class Evaluation:
    """All episodes together, and those of each policy."""

    episodes: int
    return_mean: float
    return_std: float
    videos: tuple[str, ...]
    policies: tuple[Score, ...]
    metrics: dict[str, float] = field(hash=False)
    diverged: int = 0
    conditions: tuple[ConditionScore, ...] = ()  # Only with `vary`.


def by_policy(records: Sequence[Record]) -> dict[str, list[Record]]:
    groups: dict[str, list[Record]] = {}
    for record in records:
        groups.setdefault(record.policy, []).append(record)
    return groups


def check_health(records: Sequence[Record]) -> None:
    """Each policy needs a score under at least one condition."""
    scored = {name for (name, _), group in _by_condition(records).items() if _has_score(group)}
    for name, group in by_policy(records).items():
        if name not in scored:
            raise LongreinError(f"{name}: {describe_diverged(group)}")


def describe_diverged(records: Sequence[Record]) -> str:
    first, *others = (record for record in records if record.cause)
    where = f" with {condition_text(json.loads(first.condition))}" if first.condition else ""
    return (
        f"{len(others) + 1:,} of {len(records):,} episodes diverged, and have no score. "
        f"At step {first.length:,} of seed {first.seed}{where}, {first.cause}"
    )


def summarize(records: Sequence[Record], folder: Location) -> Evaluation:
    def figures(group: Sequence[Record]) -> dict[str, Any]:
        healthy = [record for record in group if not record.cause]
        returns = [record.total_reward for record in healthy]
        videos = tuple(str(folder / record.video) for record in group if record.video)
        scores = {"episodes": len(group), "return_mean": fmean(returns), "return_std": pstdev(returns)}
        return scores | {"videos": videos, "metrics": _metrics(healthy), "diverged": len(group) - len(healthy)}

    policies = tuple(Score(name, **figures(group)) for name, group in by_policy(records).items())
    conditions = []
    for (name, condition), group in _by_condition(records).items():
        endings = [record.ending for record in group if not record.cause]
        if condition and _has_score(group):
            rate = endings.count("terminated") / len(endings)
            conditions.append(ConditionScore(name, json.loads(condition), termination_rate=rate, **figures(group)))
        elif condition:
            conditions.append(ConditionScore(name, json.loads(condition), len(group), len(group) - len(endings)))
    return Evaluation(**figures(records), policies=policies, conditions=tuple(conditions))


def _by_condition(records: Sequence[Record]) -> dict[tuple[str, str | None], list[Record]]:
    groups: dict[tuple[str, str | None], list[Record]] = {}
    for record in records:
        groups.setdefault((record.policy, record.condition), []).append(record)
    return groups


def _has_score(records: Sequence[Record]) -> bool:
    """Where many episodes diverge, the mean of the others would mislead."""
    diverged = sum(bool(record.cause) for record in records)
    return diverged < len(records) and diverged <= max(_MAX_DIVERGED_SHARE * len(records), _ALWAYS_TOLERATED)


def _metrics(records: Sequence[Record]) -> dict[str, float]:
    episodes = (
        {name: Total(record.metrics[name] * count, count) for name, count in record.metric_counts.items()}
        for record in records
    )
    metrics = dict(sorted(means(add_totals(*episodes)).items()))
    if successes := [record.success for record in records if record.success is not None]:
        metrics["success_rate"] = fmean(successes)
    return metrics
