"""From the `env` setting to an environment: `Hopper-v5`, `my_module:MyEnv-v0`, `my_module:make_env`, `playground:X`."""

import importlib
import importlib.machinery
import inspect
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium
from gymnasium.envs.registration import load_env_creator

from longrein_policy.errors import InputError, did_you_mean, missing_extra
from longrein_training.envs import playground
from longrein_training.envs.task import MujocoTask
from longrein_training.envs.user_code import user_code

Env = gymnasium.Env[Any, Any]
_QUOTED = re.compile(r"true|false|[-+]?[\d.][\d._e+-]*", re.IGNORECASE)  # As text, even "false" would count as true.
_mjx_envs: dict[str, Any] = {}  # The last one. It has no state, and another would be compiled anew.


def make_env(env: str, env_kwargs: Mapping[str, Any], render_mode: str | None = None) -> Env:
    """One Gymnasium environment. This imports the module that `env` names."""
    made = load(env, env_kwargs, render_mode)
    if isinstance(made, MujocoTask):
        from longrein_training.envs.task_env import TaskEnv

        return TaskEnv(made)
    return made


def is_local(env: str) -> bool:
    """Whether the environment is defined in the working folder. Imports nothing."""
    package = "" if env.startswith(playground.PREFIX) else _module_name(env).partition(".")[0]
    return bool(package and importlib.machinery.PathFinder.find_spec(package, [str(Path.cwd())]))


def control_period(env: Env) -> float | None:
    """Seconds between actions, where the environment tells."""
    # CartPole calls it `tau`, which elsewhere is as likely a torque.
    period = getattr(env.unwrapped, "tau" if type(env.unwrapped).__name__ == "CartPoleEnv" else "dt", None)
    return float(period) if isinstance(period, float) else None


def load(env: str, env_kwargs: Mapping[str, Any], render_mode: str | None = None) -> Env | MujocoTask:
    key = repr((env, env_kwargs))
    if key in _mjx_envs:
        made = _mjx_envs[key]
    elif env.startswith(playground.PREFIX):
        made = playground.registered_env(env, env_kwargs)
    else:
        made = _make(env, env_kwargs, render_mode)
    if playground.is_mjx(made):
        _mjx_envs.clear()
        _mjx_envs[key] = made
        from longrein_training.envs.mjx_env import MjxEnv

        with user_code(f"Resetting the environment {env!r}"):
            return MjxEnv(playground.task_of(made, env))
    if not isinstance(made, gymnasium.Env | MujocoTask):
        raise InputError(
            f"{env} gave a {type(made).__name__}, not a gymnasium.Env, a longrein.MujocoTask or an MjxEnv. "
            "An environment for the old Gym must be ported to Gymnasium."
        )
    return made


def load_function(name: str, key: str) -> Callable[..., Any]:
    """The function that the setting `key` gives as MODULE:NAME."""
    module, function = _import(name, key), name.rpartition(":")[2]
    if not callable(getattr(module, function, None)):
        raise InputError(
            f"The setting {key!r} names {name!r}, which is no function.{did_you_mean(function, vars(module))}"
        )
    return getattr(module, function)


def _make(env: str, env_kwargs: Mapping[str, Any], render_mode: str | None) -> Any:
    name = env.rpartition(":")[2]
    module = _import(env, "env") if ":" in env else None
    maker: Callable[..., Any]
    if playground.takes_overrides(kind := getattr(module, name, None)):
        return playground.own_env(kind, env, env_kwargs)
    if module and callable(getattr(module, name, None)):
        maker = creator = getattr(module, name)
    elif name in gymnasium.registry:
        entry: Any = gymnasium.spec(name).entry_point
        with user_code(f"Importing the environment {env!r}"):
            creator = entry if callable(entry) else load_env_creator(entry)
        maker = partial(gymnasium.make, name, disable_env_checker=True)
    else:
        raise InputError(f"Unknown environment {env!r} in the setting 'env'.{_nearest(name, module)}")

    kwargs = dict(env_kwargs)
    parameters: dict[str, Any] = {}
    with suppress(ValueError):  # Compiled code may have no signature.
        parameters = {name: one.default for name, one in inspect.signature(creator).parameters.items()}
    defaults = {"max_episode_steps": 0, **parameters}  # Gymnasium takes the first for itself.
    for key, value in kwargs.items():
        if isinstance(defaults.get(key), int | float) and isinstance(value, str) and _QUOTED.fullmatch(value):
            raise InputError(f"The setting 'env_kwargs.{key}' is the text {value!r}. Write it without quotes.")
    is_task = isinstance(creator, type) and issubclass(creator, MujocoTask)
    if render_mode and not is_task and ("render_mode" in parameters or _renders(creator)):
        kwargs["render_mode"] = render_mode
    with user_code(f"Making the environment {env!r}"), quiet_mujoco() if "mujoco" in sys.modules else nullcontext():
        try:
            return maker(**kwargs)
        except TypeError as error:
            unknown = re.search(r"unexpected keyword argument '(.+?)'", str(error))
            if not unknown or unknown[1] not in kwargs:
                raise
            hint = did_you_mean(f"env_kwargs.{unknown[1]}", [f"env_kwargs.{key}" for key in parameters])
            raise InputError(f"{env} does not take the setting 'env_kwargs.{unknown[1]}'.{hint}") from None


def _renders(creator: Any) -> bool:
    return bool(getattr(creator, "metadata", {}).get("render_modes"))


def _module_name(env: str) -> str:
    """People also write the module as its file: `robots/walker.py:Walk-v0`."""
    return env.rpartition(":")[0].removeprefix("./").removesuffix(".py").replace("/", ".")


def _import(value: str, key: str) -> ModuleType:
    name = _module_name(value)
    if not all(name.split(".")):
        raise InputError(f"The setting {key!r} is {value!r}. Give MODULE:NAME, with a module below the working folder.")
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))
    with user_code(f"Importing the module {name!r}"):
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


@contextmanager
def quiet_mujoco() -> Iterator[None]:
    """MuJoCo writes its warnings, such as one about HalfCheetah's model, to a file in the working folder."""
    import mujoco

    before = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(lambda text: "settotalmass" in text or print(f"MuJoCo: {text}", file=sys.stderr))
    try:
        yield
    finally:
        mujoco.set_mju_user_warning(before)
