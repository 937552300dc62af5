"""Tells which settings applied to a run's trials, and what they were before a resume changed them."""

from collections.abc import Iterable, Sequence
from typing import Any

from longrein_base.redaction import redacted
from longrein_experiments.evaluation.conditions import Condition, value_text
from longrein_experiments.runs.ranking import by_configuration
from longrein_experiments.runs.records import Run, Trial
from longrein_training.configure.checks import settings_in_use, why_unread
from longrein_training.configure.schedule import changes_in
from longrein_training.migrations import Flat


def setting_text(key: str, value: Any, digits: int = 12) -> str:
    value = redacted({key: value})[key]
    return f"{value:.{digits}g}" if isinstance(value, float) else value_text(value)


def applied_settings(run: Run, trials: Sequence[Trial]) -> dict[str, str]:
    """List each setting that some trial reads, with all the values that the configurations have for it."""
    values: dict[str, list[Any]] = {}
    for first, *_ in by_configuration(trials).values():
        settings = run.settings_of(first)
        swept = {key: value for key, value in first.params.items() if not why_unread(settings, key)}
        for key, value in (settings_in_use(settings) | swept).items():
            if not key.startswith("sweep."):
                values.setdefault(key, []).append(value)
    for key, value in run.flat_settings.items():
        if key == "seeds" or (key.startswith("sweep.") and run.settings.sweep.params):
            values[key] = [value]
    return {key: _listed(key, found) for key, found in values.items()}


def change_texts(run: Run, trials: Sequence[Trial], index: int) -> dict[str, str]:
    """Describe each change that the launch with this index made, with the old value and the new."""
    launch = run.launches[index]
    changed = [trial for trial in trials if trial.name in launch.get("changed_at", ())] or trials
    before = [_after(run.launches[:index], trial) for trial in changed]
    texts = {}
    for key, value in launch["changes"].items():
        old = _listed(key, [settings[key] for settings in before if key in settings]) or "its default"
        texts[key] = f"{key} from {old} to {setting_text(key, value)}"
    return texts


def evaluation_arguments(run: Run, trial: Trial, steps: int) -> Condition:
    """Find the arguments of the periodic evaluation at a step: its own, its stage's, and any that a resume changes."""
    earlier = [launch for launch in run.launches if launch.get("changed_at", {}).get(trial.name, 0) < steps]
    settings = _after(earlier, trial)
    arguments = {key: settings.get(key, "its default") for key in run.changes if key.startswith("env_kwargs.")}
    planned = run.settings_of(trial)
    stage = changes_in(planned, planned.stage_before(steps))
    arguments |= {key: value for key, value in stage.items() if key.startswith("env_kwargs.")}
    arguments |= {key: value for key, value in settings.items() if key.startswith("evaluate.env_kwargs.")}
    return redacted({key.partition("env_kwargs.")[2]: value for key, value in arguments.items()})


def _after(launches: Iterable[dict[str, Any]], trial: Trial) -> Flat:
    return trial.settings | {key: value for launch in launches for key, value in launch["changes"].items()}


def _listed(key: str, values: list[Any]) -> str:
    if all(isinstance(value, int | float) for value in values):
        values = sorted(values)
    return " | ".join(dict.fromkeys(setting_text(key, value) for value in values))
