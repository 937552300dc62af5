"""The setting `stages`: other settings for the first parts of a trial, such as an easier task."""

import json
from collections.abc import Mapping
from typing import Any

from longrein_base.errors import InputError
from longrein_base.redaction import redacted
from longrein_training.configure.keys import dotted, flat_settings, is_fixed
from longrein_training.migrations import Flat
from longrein_training.settings.schema import Settings


def changes_of(stage: Mapping[str, Any]) -> Flat:
    return dotted({key: value for key, value in stage.items() if key != "until"})


def changes_in(settings: Settings, number: int) -> Flat:
    """Give what the stage with this number changes, from 0. After the last stage, that is nothing."""
    return changes_of(settings.stages[number]) if number < len(settings.stages) else {}


def stage_settings(settings: Settings, number: int) -> Flat:
    """Give all settings of the stage with this number."""
    changes = changes_in(settings, number)
    allowed = ("env_kwargs", "lr", "lr_schedule", "gamma", settings.algo)
    for key in changes:
        if key.partition(".")[0] not in allowed or is_fixed(key):
            raise InputError(
                f"A stage cannot change {key!r}. It can change env_kwargs, lr, lr_schedule, gamma, and those "
                f"settings of '{settings.algo}' that a resume can."
            )
    return flat_settings(settings) | changes | {"stages": []}


def describe_stage(settings: Settings, number: int) -> list[str]:
    """Give a note on what the stage with this number changes, if the trial has stages."""
    if number >= len(settings.stages):
        return ["The last of the `stages` has ended."] if settings.stages else []
    stage = settings.stages[number]
    changes = ", ".join(f"{key}={json.dumps(value)}" for key, value in redacted(changes_of(stage)).items())
    return [f"Stage {number + 1}, until step {stage['until']:,}: {changes or 'no setting differs'}."]


def leaving_to_user(stages: list[dict[str, Any]], given: Flat) -> list[dict[str, Any]]:
    """Give a preset's stages without the settings that the user gives or sweeps. A trained actor needs no stages."""
    theirs = [f"{key.removeprefix('sweep.params.')}." for key, value in given.items() if value is not None]
    if "init_from." in theirs:
        return []

    def is_theirs(key: str) -> bool:
        return any(f"{key}.".startswith(other) or other.startswith(f"{key}.") for other in theirs)

    kept = [{key: value for key, value in stage.items() if not is_theirs(key)} for stage in stages]
    return kept if any(map(changes_of, kept)) else []


def shortened(stages: list[dict[str, Any]], share: float) -> list[dict[str, Any]]:
    """Fit a preset's stages into a `share` of its steps, so that a short run also comes to the task itself."""
    share = min(share, 1)
    return [stage | {"until": max(round(stage["until"] * share), least)} for least, stage in enumerate(stages, 1)]
