"""Tracks a trial's stages. A new one starts with the first step on a task that differs from its checkpoint's."""

import hashlib
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from longrein_policy.file import read_policy
from longrein_training.checkpoint import Checkpoint
from longrein_training.configure.keys import nested
from longrein_training.envs.loading import module_name
from longrein_training.envs.reads import OpenedFiles
from longrein_training.identity import Task, changes_between, identify_arguments, identify_files, loaded_parts
from longrein_training.identity.code import CODE, as_imported


class Stages:
    def __init__(self, task: Task, identify_anew: Callable[[], Task]) -> None:
        """Track the stages that lead to today's `task`. `identify_anew` makes its environment again, to compare."""
        self._task: Task = as_imported(task)
        self._identify_anew = identify_anew
        self._trained_on: Task = self._task
        self._later: list[tuple[int, list[str]]] = []  # Each stage but the first: its first step, and what had changed.
        self.changes: list[str] = []  # How today's task differs from the one that was trained on.
        self.opened = OpenedFiles()  # By the environment, as it trains.
        self._began = time.time()  # A file that changes later is a log or a live input, and no part of the task.

    @property
    def latest_start(self) -> int | None:
        """Give the step at which the current stage started, or None in the first stage."""
        return self._later[-1][0] if self._later else None

    def start(self, steps: int) -> None:
        """Start a stage on today's task. It replaces one that started at the same step."""
        earlier = [stage for stage in self._later if stage[0] < steps]
        self._later = [*earlier, (steps, self.changes)]
        self._trained_on, self.changes = self._task, []

    def save(self) -> dict[str, Any]:
        """Give the entries for a checkpoint's manifest."""
        task = {**identify_files(self.opened.digests(self._began)), **self._trained_on}
        return {"stage_start": self.latest_start or 0, "stages": self._later, "task": task}

    def restore(self, checkpoint: Checkpoint, env: str) -> None:
        self.go_on_from({**checkpoint.manifest, "task": task_of(checkpoint, env)})

    def go_on_from(self, saved: Mapping[str, Any]) -> None:
        """Compare today's task with the one in what `save` gave."""
        trained_on = saved["task"]
        self.changes = changes_between(trained_on, self._task, self._identify_anew)
        # A second environment in one process loads no module again, and perhaps no file, so those parts are kept.
        self._trained_on = trained_on if self.changes else loaded_parts(trained_on) | dict(self._task)
        self._later = [(start, changes) for start, changes in saved.get("stages", ())]


def task_of(checkpoint: Checkpoint, env: str) -> Task:
    """Read a checkpoint's task. Before format 3, it held only the arguments and a hash of the file of `env`."""
    if "task" in checkpoint.manifest:
        return checkpoint.manifest["task"]
    settings, module = checkpoint.settings, module_name(env)
    env_kwargs = nested(settings).get("env_kwargs", {}) if settings else read_policy(checkpoint.policy).env_kwargs
    task = identify_arguments(env_kwargs)
    stored, file = checkpoint.manifest.get("env_source_hash"), getattr(sys.modules.get(module), "__file__", None)
    if stored and file and Path(file).is_file() and hashlib.sha256(Path(file).read_bytes()).hexdigest()[:16] != stored:
        task[CODE + module] = stored
    return task
