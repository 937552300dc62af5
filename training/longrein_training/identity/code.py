"""Finds the user's code that a task can run."""

import importlib.util
import re
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

from longrein_training.envs.reads import is_installed
from longrein_training.identity.script import script_code
from longrein_training.identity.syntax import parsed
from longrein_training.identity.values import SCRIPT

CODE = "the code of "
_PROVIDED = re.compile(r"longrein(_(base|cluster|experiments|policy|serving|training))?|gymnasium|mujoco_playground")
_MODULE_NAME = re.compile(r"[A-Za-z_]\w*(\.\w+)*")
_first_seen: dict[str, tuple[object, str]] = {}  # By part, the spec of an imported module, and its digest back then.


def user_code_of(named: list[str], others: list[str], objects: Iterable[object] = ()) -> dict[str, bytes]:
    """Give the syntax of these modules, of those that define the `objects` or what they hold, and of all they import.

    An import counts whether it runs or not. An installed package counts only if it holds one of the `named` modules.
    """
    homes = {name.partition(".")[0] for name in named}
    definitions, waiting = script_code(objects)
    parts = {CODE + name: content for name, content in definitions.items()}
    waiting += named + others
    seen = {SCRIPT}
    while waiting:
        name = waiting.pop()
        if name in seen or not _MODULE_NAME.fullmatch(name):
            continue
        seen.add(name)
        package = name.rpartition(".")[0]
        waiting.append(package)
        if file := _users_file(name, homes):
            parts[CODE + name], imported = parsed(file.read_bytes(), name if file.stem == "__init__" else package)
            waiting += imported
    return dict(sorted(parts.items()))


def as_imported(task: Mapping[str, str]) -> dict[str, str]:
    """Give the digests of the code that this process runs, which an edit reaches only by a reload."""
    running = dict(task)
    for part, digest in task.items():
        if part.startswith(CODE) and (module := sys.modules.get(part.removeprefix(CODE))):
            if part not in _first_seen or _first_seen[part][0] is not module.__spec__:
                _first_seen[part] = module.__spec__, digest
            running[part] = _first_seen[part][1]
    return running


def _users_file(name: str, homes: set[str]) -> Path | None:
    """Find a module's source without importing it, unless it is installed and not in one of the `homes`."""
    top, *below = name.split(".")
    try:
        spec = None if _PROVIDED.fullmatch(top) else importlib.util.find_spec(top)
    except ValueError:  # A module that was made in memory.
        return None
    if not spec:
        return None
    folders = [Path(folder, *below) for folder in spec.submodule_search_locations or ()]
    files = [folder / "__init__.py" for folder in folders]
    files += [folder.with_suffix(".py") for folder in folders] if below else [Path(spec.origin or "")]
    file = next((file for file in files if file.suffix == ".py" and file.is_file()), None)
    return file if file and (top in homes or not is_installed(file)) else None
