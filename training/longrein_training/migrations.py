"""The one place that upgrades what earlier versions stored: the arrays of checkpoints, and settings.

Checkpoints, run.json and trial.json share one format version. To change a field of the training state, or the name
or meaning of a setting, append a Migration. A new setting needs none if its default is what earlier versions did.
"""

import re
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from longrein_base.arrays import Array

Flat = dict[str, Any]  # Settings by dotted key.
Arrays = Mapping[str, Array]


@dataclass(frozen=True)
class Migration:
    """From one format version to the next."""

    renamed_settings: Mapping[str, str] = field(default_factory=dict)  # Users can still give the old names.
    added_settings: Flat = field(default_factory=dict)  # With the values that keep an older run as it was.
    renamed_arrays: Mapping[str, str] = field(default_factory=dict)  # Regular expressions, applied in order.
    added_arrays: Callable[[Arrays], dict[str, Array]] = lambda old: {}  # Computed from the arrays by their old names.


def _split_counters(old: Arrays) -> dict[str, Array]:
    """In version 1, each engine kept its own counters, and no episode had a success."""
    if "engine/steps" in old:
        steps, finished, recent = old["engine/steps"], old["engine/episodes"], old["engine/recent"]
    else:
        steps_per_env, finished = old["episodes/counts"]
        steps, recent = steps_per_env * len(old["episodes/lengths"]), old["episodes/recent"]
    table = np.column_stack([recent, np.full(len(recent), np.nan)])
    return {"steps": np.array(steps), "recent/finished": np.array(finished), "recent/table": table}


def _health(old: Arrays) -> dict[str, Array]:
    """In version 1, no episode diverged."""
    return {"diverged/count": np.array(0), "diverged/recent": np.zeros(0, np.int64)}


def _blow_ups(old: Arrays) -> dict[str, Array]:
    """Version 2 kept the usual peaks of the rewards, under another name in each engine. Version 1 kept none."""
    peak = np.max(old.get("reward_limit/kept", old.get("usual_reward_peak", np.array(np.nan))))
    zeros = {f"blow_ups/{name}": np.array(0) for name in ("episode_peaks", "steps_since_doubled", "has_blown_up")}
    return {"blow_ups/peak": np.array(peak), **zeros}


MIGRATIONS = [
    Migration(
        added_settings={
            "legacy.actor_sees_privileged": True,
            "legacy.stores_unread_obs": True,
            "legacy.auto_physics_is_jax": True,
            "legacy.flattens_images": True,
            "legacy.inherited_normalizer_adapts": True,
        },
        renamed_arrays={
            r"^episodes/features$": "episodes/obs",
            r"^(learner|engine)/observations/": "learner/obs_rms/",
            r"^(learner|engine)/owed_updates$": "learner/pending_updates",
            r"^engine/returns/": "learner/return_rms/",
            r"^learner/returns/": "learner/reward_scaler/return_rms/",
            r"^learner/discounted_return$": "learner/reward_scaler/discounted_return",
            r"^learner/actor_memory$": "learner/actor_hidden_state",
            r"^learner/critic_memory$": "learner/carry/critic_hidden_state",
            r"^learner/(actor|critic)/": r"learner/carry/\1/",
            r"^learner/networks/targets/": "learner/carry/target_params/",
            r"^learner/networks/": "learner/carry/",
            r"^(learner/carry/\w+)/weights/": r"\1/params/",
            r"^(learner/carry/\w+)/updates$": r"\1/step",
            r"^(learner/carry/.*)/a/": r"\1/q1/",
            r"^(learner/carry/.*)/b/": r"\1/q2/",
            r"^(learner/carry/.*)/(\d+)\.": r"\1/layers_\2/",
            r"^(learner/carry/.*)weight$": r"\1kernel",
        },
        added_arrays=lambda old: _split_counters(old) | _health(old),
    ),
    Migration(
        added_settings={"legacy.crops_images": True, "legacy.obs_epsilon": 1e-8, "legacy.unscaled_scalar_critic": True},
        renamed_arrays={
            r"^learner/(waiting|reward_scale)/": r"learner/replay/\1/",
            r"^learner/hidden_state$": "learner/actor_hidden_state",
            r"^learner/carry/(params|first_moment|second_moment|step)\b": r"learner/carry/actor/\1",
        },
        added_arrays=_blow_ups,
    ),
]
FORMAT_VERSION = len(MIGRATIONS) + 1


def current_key(key: str) -> str:
    """The name that a setting has now, also below `sweep.params`."""
    prefix = "sweep.params." if key.startswith("sweep.params.") else ""
    name = key.removeprefix(prefix)
    for migration in MIGRATIONS:
        name = migration.renamed_settings.get(name, name)
    return prefix + name


def first_key(key: str) -> str:
    """The name that a setting was released with."""
    prefix = "sweep.params." if key.startswith("sweep.params.") else ""
    names = (name for migration in MIGRATIONS for name in migration.renamed_settings)
    return next((prefix + name for name in names if current_key(prefix + name) == key), key)


def with_current_keys(flat: Flat) -> Flat:
    return {current_key(key): value for key, value in flat.items()}


def added_settings(version: int) -> Flat:
    """What keeps a run of that version as it was."""
    later = MIGRATIONS[version - 1 :]
    return with_current_keys({key: value for migration in later for key, value in migration.added_settings.items()})


def upgrade_settings(resolved: Flat, version: int) -> Flat:
    return with_current_keys(resolved) | added_settings(version)


def upgrade_arrays(arrays: Arrays, version: int) -> Arrays:
    """An array is still read only when it is asked for."""
    for migration in MIGRATIONS[version - 1 :]:
        renamed: Any = _Renamed(arrays, migration.renamed_arrays)
        arrays = ChainMap(migration.added_arrays(arrays), renamed)
    return arrays


class _Renamed(Mapping[str, Array]):
    def __init__(self, arrays: Arrays, renames: Mapping[str, str]) -> None:
        self._arrays, self._old_names = arrays, {}
        for old_name in arrays:
            name = old_name
            for pattern, replacement in renames.items():
                name = re.sub(pattern, replacement, name)
            self._old_names[name] = old_name

    def __getitem__(self, name: str) -> Array:
        return self._arrays[self._old_names[name]]

    def __iter__(self) -> Iterator[str]:
        return iter(self._old_names)

    def __len__(self) -> int:
        return len(self._old_names)
