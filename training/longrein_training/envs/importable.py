"""Finds out whether another process would find an environment by its name."""

import inspect
import subprocess
import sys
from functools import cache

import gymnasium

from longrein_base.errors import InputError
from longrein_training.envs.loading import module_name
from longrein_training.envs.playground import PREFIX

_NOT_REGISTERED = 3
_LOOK_UP = f"""
import importlib, sys
module, name, *sys.path[:] = sys.argv[1:]
import gymnasium
importlib.import_module(module)
sys.exit(0 if name in gymnasium.registry else {_NOT_REGISTERED})
"""


def check_importable_env(env: str) -> None:
    """Refuse an environment that Ray's workers would not find. Call this before its module is imported."""
    if not is_importable(env):
        raise InputError(
            f"{env} is defined or registered only in this process, so Ray's workers would not find it. Put it in a "
            "module, and give MODULE:NAME or, if importing the module registers it, MODULE:ID. "
            "To train in this process, use longrein.Trainer."
        )


def is_importable(env: str) -> bool:
    """Tell whether a new process would find the environment. An unknown name passes, and fails when it is made."""
    module, name = module_name(env), env.rpartition(":")[2]
    if module == "__main__":
        return False
    if env.startswith(PREFIX) or name not in gymnasium.registry or hasattr(sys.modules.get(module), name):
        return True
    entry_point = gymnasium.registry[name].entry_point
    home = entry_point.partition(":")[0] if isinstance(entry_point, str) else getattr(entry_point, "__module__", "")
    if home == "__main__":
        return False
    is_gymnasiums = f'"{name}"' in inspect.getsource(gymnasium.envs)  # This spares the usual ids a subprocess.
    return is_gymnasiums or _registers(module or "gymnasium", name)


@cache
def _registers(module: str, name: str) -> bool:
    """Tell whether importing a module registers an id. The registry does not say, so a new process tries it."""
    command = [sys.executable, "-c", _LOOK_UP, module, name, "", *sys.path]
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True).returncode != _NOT_REGISTERED
