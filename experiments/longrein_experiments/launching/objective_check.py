"""Refuses an objective that names no column: before Ray starts where that can be known, and else soon after."""

import difflib
from collections.abc import Sequence

from longrein_base.errors import InputError
from longrein_experiments.runs.objective import EVAL_PREFIX, Objective
from longrein_training.engines import ENGINES
from longrein_training.history import Row
from longrein_training.metrics import ENV_PREFIX
from longrein_training.rollout.episodes import RECENT_EPISODES
from longrein_training.settings.schema import Settings

# An algorithm or an environment may have others, so only a name that is nearly one of these is refused.
_USUAL = (
    *("steps", "seconds", "return_mean", "length_mean", "episodes", "diverged", "success_rate", "lr"),
    *("actor_loss", "critic_loss", "entropy", "kl", "explained_variance", "temperature"),
    *(EVAL_PREFIX + name for name in ("return_mean", "return_std", "length_mean", "diverged", "success_rate")),
)
_FROM_ENVIRONMENT = (ENV_PREFIX, "reward/", "success_rate")
_TYPO = 0.9  # difflib's ratio.
_ENDLESS = 10_000  # Steps of each environment.


def check_objective(settings: Settings) -> None:
    """Refuse a misspelt built-in column, and an `eval/` column in a run without evaluations."""
    objective = Objective(settings.objective)
    column = objective.column
    if column not in _USUAL and not column.startswith(_FROM_ENVIRONMENT):
        prefix, slash, name = column.rpartition("/")
        is_unknown_kind = bool(slash) and not objective.is_evaluated
        siblings = [usual.rpartition("/")[2] for usual in _USUAL if usual.rpartition("/")[0] == prefix]
        is_typo = name in ("return", "reward") or difflib.get_close_matches(name.lower(), siblings, cutoff=_TYPO)
        if is_unknown_kind or is_typo:
            kinds = [f"{kind}{name}" for kind in (ENV_PREFIX, "reward/", EVAL_PREFIX)] if is_unknown_kind else []
            raise InputError(objective.describe_missing({*_USUAL, *kinds}))
    if objective.is_evaluated and settings.evaluate.every is None:
        raise InputError(
            f"The objective {column!r} comes from evaluations. Set evaluate.every, as in evaluate.every=1M."
        )


def why_missing(settings: Settings, rows: Sequence[Row]) -> str | None:
    """Explain why a trial has no score. Gives None if the objective's column has appeared, or may yet."""
    objective = Objective(settings.objective)
    columns = {name for row in rows for name in row}
    if not rows or objective.column in columns:
        return None
    if objective.is_evaluated:
        is_due = any(name.startswith(EVAL_PREFIX) for name in columns)
    elif objective.column.startswith(_FROM_ENVIRONMENT):  # It may be reported only as an episode ends.
        has_episodes = rows[-1].get("episodes", 0) >= max(RECENT_EPISODES, settings.num_envs)
        is_due = has_episodes or rows[-1]["steps"] >= min(settings.steps, _ENDLESS * settings.num_envs)
    else:  # An engine may name its metrics only after a warm-up.
        is_due = "actor_loss" in columns or ENGINES[settings.engine].names_metrics_at_once
    return objective.describe_missing(columns) if is_due else None
