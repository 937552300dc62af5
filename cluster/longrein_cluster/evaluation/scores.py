"""What an evaluation returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, pstdev
from typing import Any

from longrein_cluster.evaluation.records import Record
from longrein_policy.storage import Location


@dataclass(frozen=True)
class Score:
    """One policy's episodes."""

    name: str
    episodes: int
    return_mean: float
    return_std: float
    videos: tuple[str, ...]  # Paths or URIs.


@dataclass(frozen=True)
class Evaluation:
    """All episodes together, and those of each policy."""

    episodes: int
    return_mean: float
    return_std: float
    videos: tuple[str, ...]
    policies: tuple[Score, ...]


def by_policy(records: Sequence[Record]) -> dict[str, list[Record]]:
    groups: dict[str, list[Record]] = {}
    for record in records:
        groups.setdefault(record.policy, []).append(record)
    return groups


def summarize(records: Sequence[Record], folder: Location) -> Evaluation:
    def figures(group: Sequence[Record]) -> dict[str, Any]:
        returns = [record.total_reward for record in group]
        videos = tuple(str(folder / record.video) for record in group if record.video)
        return {"episodes": len(group), "return_mean": fmean(returns), "return_std": pstdev(returns), "videos": videos}

    policies = tuple(Score(name, **figures(group)) for name, group in by_policy(records).items())
    return Evaluation(**figures(records), policies=policies)
