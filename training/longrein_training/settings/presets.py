"""Which entries of presets.yaml apply to a trial."""

from fnmatch import fnmatchcase
from functools import cache
from importlib.resources import files
from typing import Any

import yaml

from longrein_policy.errors import InputError
from longrein_training.settings.schema import Settings


def preset_layers(settings: Settings) -> list[dict[str, Any]]:
    """Nested settings, of which the later win."""
    if settings.preset == "none":
        return []
    name = "-".join(word for word in (settings.engine, settings.algo, settings.preset) if word not in ("jax", "auto"))
    if settings.preset != "auto" and name not in _presets():
        raise InputError(f"'preset' is {settings.preset}, which only algo=sac on engine=jax has.")
    return [entry for pattern, entry in _presets().get(name, {}).items() if fnmatchcase(settings.env, pattern)]


@cache
def _presets() -> dict[str, Any]:
    return yaml.safe_load(files(__package__).joinpath("presets.yaml").read_text())
