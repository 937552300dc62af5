"""Names the state of an environment or a task that no checkpoint can hold."""

import logging
import pickle
import re
import sys
import threading
import warnings
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import Enum
from types import ModuleType

import gymnasium
import mujoco
import numpy as np

from longrein_training.envs.own_state.changes import is_number
from longrein_training.envs.own_state.parts import child_path, entries_of
from longrein_training.envs.own_state.plain_data import is_lost, label
from longrein_training.envs.own_state.state import OwnState
from longrein_training.envs.tasks.task import MujocoTask

# These keep nothing from one episode to the next that a resume would miss.
_HARMLESS = (
    *(type, ModuleType, Enum, re.Pattern, logging.Logger, type(threading.Lock()), type(threading.RLock())),
    *(gymnasium.Env, MujocoTask, mujoco.MjModel, mujoco.MjData, mujoco.MjSpec),
)


def fingerprints(own: OwnState) -> dict[str, object]:
    """Give, by path, a value for each object that cannot be saved. It differs if the object may have changed."""
    parts = own.parts
    found = {path: one for path, one in parts.named.items() if path not in parts.by_path}
    for part in parts.by_path.values():
        if isinstance(content := part.content(), dict | list):
            for key, value in entries_of(content):
                if is_lost(parts.codec().write_or_mark_lost(value)):
                    found[child_path(part.path, part.live, key)] = value
    for module in {one.__module__ for one in own.objects if isinstance(one, type)}:
        variables = getattr(sys.modules.get(module), "__dict__", {})
        found |= {f"the global {module}.{name}": one for name, one in variables.items() if is_number(one)}
    return {f"{path} ({type(one).__name__})": _fingerprint(one) for path, one in found.items() if not _is_harmless(one)}


def warnings_of_unsaved(own: OwnState, earlier: Mapping[str, object]) -> list[str]:
    """Name what cannot be saved, and may have changed since the `earlier` fingerprints were taken."""
    lost = [name for name, now in fingerprints(own).items() if earlier.get(name) != now]
    if not lost:
        return []
    names = ", ".join(lost[:5]) + (f" and {len(lost) - 5} more" if lost[5:] else "")
    return [
        f"no checkpoint can hold {names}, so a resume loses whatever lasts there from one episode to the next. "
        "Keep that in attributes: numbers, arrays, containers of them, or objects of your own classes."
    ]


def _is_harmless(value: object) -> bool:
    if isinstance(value, np.ndarray):  # It is read-only, or the simulator's.
        return not value.dtype.hasobject
    return isinstance(value, _HARMLESS) or type(value).__module__.startswith("longrein_training")


def _fingerprint(value: object) -> object:
    """Summarise a value, by a pickle that is never loaded. An iterator, and what has no pickle, equal nothing."""
    if code := getattr(value, "__code__", None):
        return code
    if not isinstance(value, Iterator):
        with suppress(Exception), warnings.catch_warnings(action="ignore"):
            return zlib.crc32(pickle.dumps(value))
    return label(value) if callable(value) else object()
