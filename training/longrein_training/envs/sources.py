"""The registry of sources. Each is a folder, whose source.py takes one kind of thing that `env` can name."""

from collections.abc import Mapping
from dataclasses import replace
from importlib import import_module
from typing import Any, Protocol, cast

from longrein_base.errors import InputError
from longrein_base.redaction import redacting_errors
from longrein_training.envs.interface import EnvMaker, EnvRequest, EnvSource
from longrein_training.envs.loading import Env, load
from longrein_training.envs.mjx import source as mjx_source
from longrein_training.identity import identify

_FOLDERS = ("gym", "mujoco", "mjx")
# It has no state, and another would be compiled anew for each evaluation task.
_last_mjx_env: dict[tuple[str, EnvMaker | None], object] = {}


class Source(Protocol):
    """The functions of a source.py. `made` is what the user's class, function or id gave."""

    def accepts(self, made: object) -> bool: ...

    def single(self, made: object, name: str) -> Env:
        """One environment with Gymnasium's interface, for evaluation and the RLlib engine."""

    def batched(self, made: object, request: EnvRequest) -> EnvSource:
        """Many, for training. It checks the environment on the way."""


def make_env(
    env: str,
    env_kwargs: Mapping[str, Any],
    render_mode: str | None = None,
    maker: EnvMaker | None = None,
    physics: str = "auto",
) -> Env:
    """One Gymnasium environment. This imports the module that `env` names."""
    key = repr((env, env_kwargs)), maker
    with redacting_errors(env_kwargs):
        made = _last_mjx_env.get(key) or load(env, env_kwargs, render_mode, maker)
        if not mjx_source.accepts(made):
            return _source_for(made, env).single(made, env)
        _last_mjx_env.clear()
        _last_mjx_env[key] = made
        return mjx_source.single(made, env, "jax" if physics == "auto" and env_kwargs.get("impl") == "jax" else physics)


def env_source(request: EnvRequest) -> EnvSource:
    settings, env = request.settings, request.settings.env
    with redacting_errors(settings.env_kwargs):
        made = load(env, settings.env_kwargs, maker=request.maker)
        kind = _source_for(made, env)
        task = identify(settings, made, request.maker)  # Before any reset, which may change the model.
        source = kind.batched(made, request)
    if source.spec.on_device and settings.engine != "jax":
        raise InputError(f"{env} is stepped on the device, which needs engine=jax.")
    if settings.domain_randomization and not source.spec.on_device:
        raise InputError(f"'domain_randomization' is for MJX environments, and {env} is none. Randomise in its reset.")
    # The migration from format 1 cannot tell whether MODULE:NAME is an MJX environment, and sets `physics` for each.
    if settings.physics != "auto" and not (source.spec.on_device or settings.legacy.began_in_format_1):
        raise InputError(f"'physics' is for MJX environments, and {env} is none.")
    return replace(source, spec=replace(source.spec, task=task))


def _source_for(made: object, env: str) -> Source:
    for folder in _FOLDERS:
        source = cast(Source, import_module(f"{__package__}.{folder}.source"))
        if source.accepts(made):
            return source
    raise InputError(
        f"{env} gave a {type(made).__name__}, not a gymnasium.Env, a longrein.MujocoTask or an MjxEnv. "
        "An environment for the old Gym must be ported to Gymnasium."
    )
