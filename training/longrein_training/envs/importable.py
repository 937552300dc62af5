"""Whether another process would find an environment by its name."""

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
    """Call it before the environment is made, which imports its module."""
    if not is_importable(env):
        raise InputError(
            f"{env} is defined or registered only in this process, so Ray's workers would not find it. Put it in a "
            "module, and give MODULE:NAME or, if importing the module registers it, MODULE:ID. "
            "To train in this process, use longrein.Trainer."
        )


def is_importable(env: str) -> bool:
    """A name that this process does not know either passes, so that making it can say what is wrong."""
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
    """The registry does not say who registered an id, so a new process has to try."""
    command = [sys.executable, "-c", _LOOK_UP, module, name, "", *sys.path]
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True).returncode != _NOT_REGISTERED
