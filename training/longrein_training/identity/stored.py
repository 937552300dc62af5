"""The task that a checkpoint was trained on."""

import hashlib
import sys
from pathlib import Path

from longrein_policy.file import read_policy
from longrein_training.checkpoint import Checkpoint
from longrein_training.configure.keys import nested
from longrein_training.envs.loading import module_name
from longrein_training.identity import Task, identify_arguments
from longrein_training.identity.code import CODE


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
