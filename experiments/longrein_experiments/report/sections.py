"""Sorts the report's small charts under their headings."""

from collections.abc import Collection

from longrein_experiments.report.curves import SPEED
from longrein_experiments.runs.objective import EVAL_PREFIX
from longrein_training.metrics import ENV_PREFIX

_FIRST = ("success_rate", "length_mean", "kl", "entropy", "explained_variance", "actor_loss", "critic_loss")
_SHOWN_ELSEWHERE = {"steps", "seconds", "episodes", "diverged", "return_mean", SPEED, "eval/diverged"}


def by_section(columns: Collection[str]) -> dict[str, list[str]]:
    """Group the columns by section. Those that fit no other section are the learner's."""
    sections: dict[str, list[str]] = {"evaluation": [], "reward": [], "environment": [], "learner": []}
    for column in sorted(set(columns) - _SHOWN_ELSEWHERE, key=_position):
        if column.startswith(EVAL_PREFIX):
            sections["evaluation"].append(column)
        elif column.startswith("reward/"):
            sections["reward"].append(column)
        elif column.startswith(ENV_PREFIX) or column in ("success_rate", "length_mean"):
            sections["environment"].append(column)
        else:
            sections["learner"].append(column)
    return sections


def _position(column: str) -> tuple[int, str]:
    name = column.removeprefix(EVAL_PREFIX)
    return _FIRST.index(name) if name in _FIRST else len(_FIRST), name
