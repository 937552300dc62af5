"""Upgrades the settings and the checkpoints' arrays that earlier versions stored. No other module does.

Checkpoints, run.json and trial.json share one format version. To change a field of the training state, or the
meaning of a setting, append a Migration. A new setting needs none if its default is what earlier versions did.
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
    """The step from one format version to the next."""

    settings: Callable[[Flat], Flat] = dict  # Gives the settings with which an older run goes on as it was.
    renamed_arrays: Mapping[str, str] = field(default_factory=dict)  # Regular expressions, applied in order.
    added_arrays: Callable[[Arrays], dict[str, Array]] = lambda old: {}  # Computed from the arrays by their old names.


_LEGACY_OF_FORMAT_1 = dict.fromkeys(
    ("legacy.actor_sees_privileged", "legacy.stores_unread_obs", "legacy.inherited_normalizer_adapts"), True
)
_LEGACY_OF_FORMAT_2 = {"legacy.crops_images": True, "legacy.obs_epsilon": 1e-8, "legacy.unscaled_scalar_critic": True}
_BEFORE_FORMAT_3 = {"optimizer": "adam", "network.symmetric": False, "stages": []}
_GPU_PRESET_BEFORE_FORMAT_3 = {"ppo.objective": "standard", "ppo.normalize_rewards": True, "episode_limit": None}


def _with_defaults_of_format_1(flat: Flat) -> Flat:
    """Keep a run from format 1 flattening its images and running MJX on JAX. That format had no such settings."""
    if not flat.keys() >= _LEGACY_OF_FORMAT_1.keys():
        return flat
    may_be_mjx = ":" in flat.get("env", "")
    if may_be_mjx and flat.get("physics", "auto") == "auto":
        flat = flat | {"physics": "jax"}
    return flat | {"network.conv": []}


def _settings_of_format_3(old: Flat) -> Flat:
    """Replace two flags, with which format 2 marked a run of format 1, by the ordinary settings that they mean."""
    dropped = ("legacy.auto_physics_is_jax", "legacy.flattens_images")
    kept = {key: value for key, value in old.items() if key not in dropped}
    return _with_defaults_of_format_1(kept) | _LEGACY_OF_FORMAT_2


def _split_counters(old: Arrays) -> dict[str, Array]:
    """Gather the counters, which each engine kept in its own way in format 1. No episode had a success then."""
    if "engine/steps" in old:
        steps, finished, recent = old["engine/steps"], old["engine/episodes"], old["engine/recent"]
    else:
        steps_per_env, finished = old["episodes/counts"]
        steps, recent = steps_per_env * len(old["episodes/lengths"]), old["episodes/recent"]
    table = np.column_stack([recent, np.full(len(recent), np.nan)])
    return {"steps": np.array(steps), "recent/finished": np.array(finished), "recent/table": table}


def _health(old: Arrays) -> dict[str, Array]:
    """Count no diverged episodes, since format 1 knew of none."""
    return {"diverged/count": np.array(0), "diverged/recent": np.zeros(0, np.int64)}


def _blow_ups(old: Arrays) -> dict[str, Array]:
    """Take the rewards' usual peak from format 2, where each engine had its own name for it. Format 1 kept none."""
    peak = np.max(old.get("reward_limit/kept", old.get("usual_reward_peak", np.array(np.nan))))
    zeros = {f"blow_ups/{name}": np.array(0) for name in ("episode_peaks", "steps_since_doubled", "has_blown_up")}
    return {"blow_ups/peak": np.array(peak), **zeros}


MIGRATIONS = [
    Migration(
        settings=lambda old: old | _LEGACY_OF_FORMAT_1,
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
        settings=_settings_of_format_3,
        renamed_arrays={
            r"^learner/(waiting|reward_scale)/": r"learner/replay/\1/",
            r"^learner/hidden_state$": "learner/actor_hidden_state",
            r"^learner/carry/(params|first_moment|second_moment|step)\b": r"learner/carry/actor/\1",
        },
        added_arrays=lambda old: (
            _blow_ups(old) | {"learner/carry/advantage_variance": np.array(0, np.float32), "shards": np.array(1)}
        ),
    ),
]
FORMAT_VERSION = len(MIGRATIONS) + 1


def upgrade_settings(resolved: Flat, version: int) -> Flat:
    """Give the settings with which a run of that format version goes on as it was."""
    for migration in MIGRATIONS[version - 1 :]:
        resolved = migration.settings(resolved)
    return resolved


def with_legacy_of(stored: Flat, resolved: Flat) -> Flat:
    """Add to newly resolved settings whatever the `stored` ones, which are upgraded, keep of an older format."""
    legacy = {key: value for key, value in stored.items() if key.startswith("legacy.")}
    if legacy:  # Today's preset may choose otherwise.
        earlier = _BEFORE_FORMAT_3 | (_GPU_PRESET_BEFORE_FORMAT_3 if stored.get("preset") == "gpu" else {})
        legacy |= {key: stored.get(key, value) for key, value in earlier.items()}
    return _with_defaults_of_format_1(resolved | legacy)


def upgrade_arrays(arrays: Arrays, version: int) -> Arrays:
    """Give a checkpoint's arrays by today's names. An array is still read only when it is asked for."""
    for migration in MIGRATIONS[version - 1 :]:
        renamed: Any = _Renamed(arrays, migration.renamed_arrays)
        arrays = ChainMap(migration.added_arrays(arrays), renamed)
    return arrays


class _Renamed(Mapping[str, Array]):
    """A view of arrays under new names."""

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
