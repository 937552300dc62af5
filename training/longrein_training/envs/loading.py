"""Makes what the `env` setting names: `Hopper-v5`, `my_module:MyEnv-v0`, `my_module:make_env` or `playground:X`."""

import importlib
import importlib.machinery
import inspect
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import gymnasium
from gymnasium.envs.registration import load_env_creator

from longrein_base.errors import InputError, did_you_mean, missing_extra
from longrein_training import process
from longrein_training.envs import playground
from longrein_training.envs.interface import EnvMaker
from longrein_training.envs.reads import Reads, recording_reads
from longrein_training.envs.tasks.task import MujocoTask
from longrein_training.health.rule import instability
from longrein_training.user_code import user_code

Env = gymnasium.Env[Any, Any]
Held = TypeVar("Held")
_QUOTED = re.compile(r"true|false|[-+]?[\d.][\d._e+-]*", re.IGNORECASE)  # As text, even "false" would count as true.
TIME_LIMIT = "max_episode_steps"
CALLABLE = "<callable>"  # Stands as the module of an environment that no import can find.
_reads_at_import: dict[str, Reads] = {}  # By module.


def is_local(env: str) -> bool:
    """Tell, without importing anything, whether the environment is defined in the working folder."""
    package = "" if env.startswith(playground.PREFIX) else module_name(env).partition(".")[0]
    return bool(package and importlib.machinery.PathFinder.find_spec(package, [str(Path.cwd())]))


def name_of(env: object) -> str:
    """Give the `env` setting for an id, a class or a function."""
    if isinstance(env, str):
        return env
    if not callable(env):
        raise InputError(
            f"'env' is a {type(env).__name__} object. Give an id, or a class or function that makes environments, "
            "since training needs several."
        )
    named = env.func if isinstance(env, partial) else env
    module, name = getattr(named, "__module__", None), getattr(named, "__qualname__", type(named).__name__)
    if module != "__main__" and getattr(sys.modules.get(module or ""), name, None) is env:
        return f"{module}:{name}"
    return f"{CALLABLE}:{name}"


def is_provided(name: str) -> bool:
    """Tell whether the environment is Gymnasium's, Playground's or Longrein's, and so runs no module of the user's."""
    return ":" not in name or name.startswith(playground.PREFIX) or module_name(name) == "longrein.robots"


def is_imported(name: str) -> bool:
    """Tell whether an id or a MODULE:NAME runs nothing but an environment that this process has imported already."""
    if is_provided(name):
        return True
    module, attribute = sys.modules.get(module_name(name)), name.rpartition(":")[2]
    if module is None:
        return False
    target = getattr(module, attribute, None)
    is_env_class = isinstance(target, type) and (
        issubclass(target, gymnasium.Env | MujocoTask) or playground.is_mjx(target)
    )
    return is_env_class or target is None or is_local(name)


def load(env: str, env_kwargs: Mapping[str, Any], render_mode: str | None = None, maker: EnvMaker | None = None) -> Any:
    """Call `maker`, or else what `env` names, with the arguments. kinds.py finds out what the result is."""
    if env.startswith(playground.PREFIX) and not maker:
        return playground.registered_env(env, env_kwargs)
    return _make(env, env_kwargs, render_mode, maker)


def wrappers_of(env: Env) -> Iterator[gymnasium.Wrapper[Any, Any, Any, Any]]:
    while isinstance(env, gymnasium.Wrapper):
        yield env
        env = env.env


def held_by(env: object, kind: type[Held], *properties: str) -> dict[str, Held]:
    """Find each object of a class among an environment's attributes and theirs, by its first path.

    `properties` are names to look up as well, also on dm_control's `physics`.
    """
    found = {name: getattr(env, name, None) for name in properties} | getattr(env, "__dict__", {})
    for name, owner in list(found.items()):
        found |= {f"{name}.{key}": value for key, value in getattr(owner, "__dict__", {}).items()}
    physics = getattr(env, "physics", None)
    found |= {f"physics.{name}.ptr": getattr(getattr(physics, name, None), "ptr", None) for name in properties}
    first_paths = {id(one): path for path, one in reversed(found.items()) if isinstance(one, kind)}
    return {path: one for path, one in found.items() if isinstance(one, kind) and first_paths[id(one)] == path}


def default_arguments(env: str, maker: EnvMaker | None = None) -> dict[str, Any]:
    """Give the values that the environment's signature or its registration has for arguments that are left out."""
    if env.startswith(playground.PREFIX) and not maker:
        return {}
    maker, creator = (maker, maker) if maker else _find(env)
    defaults = {} if maker is creator else gymnasium.spec(env.rpartition(":")[2]).kwargs
    with suppress(ValueError):  # Compiled code may have no signature.
        parameters = inspect.signature(creator).parameters.values()
        defaults = {one.name: one.default for one in parameters if one.default is not one.empty} | defaults
    return defaults


def laid_over(env_kwargs: Any, changes: Any) -> Any:
    """Apply changes to arguments. A nested argument keeps the entries that the changes do not name."""
    if not (isinstance(env_kwargs, Mapping) and isinstance(changes, Mapping)):
        return changes
    return {**env_kwargs, **{name: laid_over(env_kwargs.get(name), value) for name, value in changes.items()}}


def reads_at_import(env: str) -> Reads:
    """Give what the environment's module loaded when it was imported, if Longrein was the one to import it."""
    return _reads_at_import.get(module_name(env), Reads())


def load_function(name: str, key: str) -> Callable[..., Any]:
    """Import the function that the setting `key` gives as MODULE:NAME."""
    module, function = _import(name, key), name.rpartition(":")[2]
    if not callable(getattr(module, function, None)):
        raise InputError(
            f"The setting {key!r} names {name!r}, which is no function.{did_you_mean(function, vars(module))}"
        )
    return getattr(module, function)


def _make(env: str, env_kwargs: Mapping[str, Any], render_mode: str | None, maker: EnvMaker | None) -> object:
    maker, creator = (maker, maker) if maker else _find(env)
    instability.watch_mujoco()
    if playground.takes_overrides(maker):
        return playground.own_env(maker, env, env_kwargs)

    kwargs, (parameters, takes_others) = dict(env_kwargs), _parameters(creator)
    if maker is not creator:  # `gymnasium.make` takes some for itself.
        parameters |= _parameters(gymnasium.make)[0] | {TIME_LIMIT: 0}
    time_limit = None
    if TIME_LIMIT in kwargs and TIME_LIMIT not in parameters:  # We apply the limit, as `gymnasium.make` would.
        time_limit = kwargs[TIME_LIMIT] if takes_others else kwargs.pop(TIME_LIMIT)
    for key, value in kwargs.items():
        if isinstance(parameters.get(key), int | float) and isinstance(value, str) and _QUOTED.fullmatch(value):
            raise InputError(f"The setting 'env_kwargs.{key}' is the text {value!r}. Write it without quotes.")
    is_task = isinstance(creator, type) and issubclass(creator, MujocoTask)
    if render_mode and not is_task and ("render_mode" in parameters or takes_others or _renders(creator)):
        kwargs["render_mode"] = render_mode
    with user_code(f"Making the environment {env!r}"):
        try:
            made = maker(**kwargs)
        except TypeError:
            unknown = [key for key in kwargs if key in env_kwargs and key not in parameters]
            if takes_others or not unknown:
                raise
            hint = did_you_mean(f"env_kwargs.{unknown[0]}", [f"env_kwargs.{key}" for key in parameters])
            raise InputError(f"{env} does not take the setting 'env_kwargs.{unknown[0]}'.{hint}") from None
    return made if time_limit is None else _with_time_limit(made, time_limit)


def _with_time_limit(made: object, steps: Any) -> object:
    if type(steps) not in (int, float) or steps < 1 or steps % 1:
        raise InputError(f"The setting 'env_kwargs.{TIME_LIMIT}' cannot be {steps!r}: expected a number of steps.")
    if isinstance(made, gymnasium.Env):
        return gymnasium.wrappers.TimeLimit(made, int(steps))
    if not isinstance(made, MujocoTask):
        raise InputError(f"'env_kwargs.{TIME_LIMIT}' is for a gymnasium.Env or a MujocoTask.")
    made.max_steps = int(steps)
    return made


def _find(env: str) -> tuple[EnvMaker, EnvMaker]:
    """Find what to call for `env`, and the class or function that gets the arguments in the end."""
    name = env.rpartition(":")[2]
    module = _import(env, "env") if ":" in env else None
    if module and callable(maker := getattr(module, name, None)):
        return maker, maker
    if name not in gymnasium.registry:
        raise InputError(f"Unknown environment {env!r} in the setting 'env'.{_nearest(name, module)}")
    entry_point: Any = gymnasium.spec(name).entry_point
    with user_code(f"Importing the environment {env!r}"):
        creator = entry_point if callable(entry_point) else load_env_creator(entry_point)
    return partial(gymnasium.make, name, disable_env_checker=True), creator


def _parameters(creator: EnvMaker) -> tuple[dict[str, Any], bool]:
    """Give a maker's defaults by name, and tell whether it may take other names.

    A class is assumed to pass its `**kwargs` on to its bases.
    """
    functions = [creator]
    if isinstance(creator, type):
        functions += [base for base in creator.__mro__[1:-1] if "__init__" in vars(base)]
    defaults: dict[str, Any] = {}
    for function in functions:
        try:
            parameters = inspect.signature(function).parameters.values()
        except ValueError:  # Compiled code may have no signature.
            break
        defaults = {one.name: one.default for one in parameters if one.kind is not one.VAR_KEYWORD} | defaults
        if not any(one.kind is one.VAR_KEYWORD for one in parameters):
            return defaults, False
    return defaults, True


def _renders(creator: Any) -> bool:
    return bool(getattr(creator, "metadata", {}).get("render_modes"))


def module_name(env: str) -> str:
    """Give the module of a MODULE:NAME. People also write it as a file: `robots/walker.py:Walk-v0`."""
    return env.rpartition(":")[0].removeprefix("./").removesuffix(".py").replace("/", ".")


def _import(value: str, key: str) -> ModuleType:
    name = module_name(value)
    if not all(name.split(".")):
        raise InputError(f"The setting {key!r} is {value!r}. Give MODULE:NAME, with a module below the working folder.")
    process.import_from_working_folder()
    with user_code(f"Importing the module {name!r}"), recording_reads() as reads:
        if name not in sys.modules:
            _reads_at_import[name] = reads
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError as error:
            if error.name == "mujoco_playground":
                raise missing_extra(f"The module {name!r}", "playground") from None
            if not f"{name}.".startswith(f"{error.name}."):
                raise
            hint = did_you_mean(name, [path.stem for path in Path.cwd().glob("*.py")])
            raise InputError(
                f"The setting {key!r} names the module {name!r}, which is not installed and not in {Path.cwd()}.{hint}"
            ) from None


def _nearest(name: str, module: ModuleType | None) -> str:
    newest = {spec.name.lower(): spec.id for spec in gymnasium.registry.values() if not spec.namespace}
    if (stem := re.sub(r"-v\d+$", "", name.lower())) in newest:
        return f" Did you mean {newest[stem]!r}?"
    known = [*gymnasium.registry, *(key for key, value in vars(module).items() if callable(value))] if module else []
    return did_you_mean(name, known or gymnasium.registry) or " For your own, write env=MODULE:NAME."
