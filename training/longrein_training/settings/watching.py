"""The settings with which a run is watched and judged. None of them changes a weight."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from longrein_training.settings.fields import Interval, Section, Size, Whole, Word, setting


def _is_off(value: Any) -> bool:
    return value is None or value is False or (isinstance(value, str) and value.lower() in ("none", "off"))


def _names(value: Any) -> Any:
    if isinstance(value, str) and not _is_off(value):
        return [name.strip() for name in value.split(",")]
    return [] if _is_off(value) else value


def _column(value: str) -> str:
    """Strip the spaces around a column's name, and keep a leading minus sign."""
    sign = "-" if value.strip().startswith("-") else ""
    name = value.strip().removeprefix("-").strip()
    if not name:
        raise ValueError("expected the name of a column, such as eval/return_mean")
    return sign + name


Column = Annotated[str, Field(max_length=200), AfterValidator(_column)]
Trackers = Annotated[
    list[Annotated[Literal["mlflow", "wandb"], Word]],
    BeforeValidator(_names),
    AfterValidator(lambda names: list(dict.fromkeys(names))),
]


class EvaluateSettings(Section):
    every: Annotated[Interval | None, BeforeValidator(lambda value: None if _is_off(value) else value)] = setting(
        None,
        "Evaluate the deterministic policy this often, and at the end: a number of steps, or a duration such as 5m.",
    )
    episodes: Size = setting(10, "Episodes of each evaluation, always with the seeds 0, 1, ...")
    videos: Whole = setting(1, "How many of those episodes are rendered.")
    env_kwargs: dict[str, Any] = setting({}, "Changes to `env_kwargs` that apply only in evaluations.")
