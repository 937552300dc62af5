"""Makes environments of any kind. Each kind is a folder, whose kind.py takes one thing that `env` can name."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from importlib import import_module
from typing import Any, Protocol, cast

from longrein_base.errors import InputError
from longrein_base.redaction import redacting_errors
from longrein_training.envs.interface import EnvMaker, EnvRequest, PreparedEnv
from longrein_training.envs.loading import Env, load
from longrein_training.envs.mjx import kind as mjx_kind
from longrein_training.settings.schema import Settings

Identify = Callable[[Settings, object, EnvMaker | None], Mapping[str, str]]
_FOLDERS = ("gym", "mujoco", "mjx")
# An MJX environment has no state, so the last is reused. A new one would be compiled again for each evaluation.
_last_mjx_env: dict[tuple[str, EnvMaker | None], object] = {}


class Kind(Protocol):
    """The functions of a kind.py. `made` is what the user's class, function or id gave."""

    def accepts(self, made: object) -> bool:
        """Tell whether `made` is of this kind."""

    def single(self, made: object, name: str) -> Env:
        """Make one environment with Gymnasium's interface, for evaluation and the RLlib engine."""

    def batched(self, made: object, request: EnvRequest) -> PreparedEnv:
        """Check the environment, and prepare to open many of it for training."""


def make_env(
    env: str,
    env_kwargs: Mapping[str, Any],
    render_mode: str | None = None,
    maker: EnvMaker | None = None,
    physics: str = "auto",
) -> Env:
    """Make one Gymnasium environment. This imports the module that `env` names."""
    key = repr((env, env_kwargs)), maker
    with redacting_errors(env_kwargs):
        made = _last_mjx_env.get(key) or load(env, env_kwargs, render_mode, maker)
        if not mjx_kind.accepts(made):
            return _kind_of(made, env).single(made, env)
        _last_mjx_env.clear()
        _last_mjx_env[key] = made
        return mjx_kind.single(made, env, "jax" if physics == "auto" and env_kwargs.get("impl") == "jax" else physics)


def prepare_env(request: EnvRequest, identify: Identify | None = None) -> PreparedEnv:
    """Make and check the environment of a trial. `identify` gives the spec its `task`."""
    settings, env = request.settings, request.settings.env
    with redacting_errors(settings.env_kwargs):
        made = load(env, settings.env_kwargs, maker=request.maker)
        kind = _kind_of(made, env)
        task = identify(settings, made, request.maker) if identify else {}  # Before a reset can change the model.
        prepared = kind.batched(made, request)
    spec = prepared.spec
    if spec.on_device and settings.engine != "jax":
        raise InputError(f"{env} is stepped on the device, which needs engine=jax.")
    if settings.domain_randomization and not spec.on_device:
        raise InputError(f"'domain_randomization' is for MJX environments, and {env} is none. Randomise in its reset.")
    if settings.episode_limit and not spec.on_device:
        raise InputError(f"'episode_limit' is for MJX environments, and {env} is none. Give it a time limit.")
    # The migration from format 1 cannot tell whether MODULE:NAME is an MJX environment, and sets `physics` for each.
    if settings.physics != "auto" and not (spec.on_device or settings.legacy.began_in_format_1):
        raise InputError(f"'physics' is for MJX environments, and {env} is none.")
    if spec.changes_a_class and settings.shards > 1:
        raise InputError(
            f"{env} changes an attribute of a class, which shards in different processes cannot share. "
            "Keep that value on `self`, or use shards=1."
        )
    return replace(prepared, spec=replace(spec, task=task))


def _kind_of(made: object, env: str) -> Kind:
    for folder in _FOLDERS:
        kind = cast(Kind, import_module(f"{__package__}.{folder}.kind"))
        if kind.accepts(made):
            return kind
    raise InputError(
        f"{env} gave a {type(made).__name__}, not a gymnasium.Env, a longrein.MujocoTask or an MjxEnv. "
        "An environment for the old Gym must be ported to Gymnasium."
    )
