"""Describes the value that a setting takes when the user leaves it out, for the lists of settings."""

import json
from functools import cache
from operator import attrgetter

from longrein_training.algorithms import ALGORITHMS
from longrein_training.configure.keys import FIELDS
from longrein_training.configure.resolve import resolve
from longrein_training.settings.schema import Settings


def describe_default(key: str, preset: str = "auto") -> str:
    """Give a setting's default in an environment that has no preset of its own, by algorithm if they differ."""
    if FIELDS[key].is_required():
        return "needed"
    if key in ("algo", "preset"):  # These choose the other defaults.
        return FIELDS[key].default
    section = key.partition(".")[0]
    algos = [section] if section in ALGORITHMS else list(ALGORITHMS)
    values = {algo: json.dumps(attrgetter(key)(_general_settings(algo, preset))).strip('"') for algo in algos}
    if len(set(values.values())) == 1:
        return values[algos[0]]
    return "; ".join(f"{algo}: {value}" for algo, value in values.items())


@cache
def _general_settings(algo: str, preset: str) -> Settings:
    return resolve({"env": "Any-v0", "algo": algo, "preset": preset})
