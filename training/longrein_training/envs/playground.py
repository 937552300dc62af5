"""Makes MuJoCo Playground's environments and users' own `MjxEnv` classes, with their config and randomiser."""

import copy
import inspect
import io
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stdout
from functools import partial
from importlib import import_module
from typing import Any

from longrein_base.errors import InputError, did_you_mean, missing_extra
from longrein_training import process
from longrein_training.envs.menagerie import robots_on_demand
from longrein_training.user_code import user_code

PREFIX = "playground:"
_IMPLS = ("jax", "warp")
_SUITES = ("dm_control_suite", "locomotion", "manipulation")

Randomizer = Callable[[Any, Any], tuple[Any, Any]]  # (model, keys) -> (models, their vmap axes)


def is_mjx(thing: Any) -> bool:
    """Tell, without importing anything, whether this is an MjxEnv or a class of them."""
    playground = sys.modules.get("mujoco_playground")
    return playground is not None and issubclass(thing if isinstance(thing, type) else type(thing), playground.MjxEnv)


def registered_env(env: str, env_kwargs: Mapping[str, Any]) -> Any:
    registry, name = _playground().registry, env.removeprefix(PREFIX)
    if name not in registry.ALL_ENVS:
        hint = did_you_mean(env, [PREFIX + known for known in registry.ALL_ENVS])
        raise InputError(f"Unknown environment {env!r} in the setting 'env'.{hint}")
    config = registry.get_default_config(name)
    with user_code(f"Making the environment {env!r}"):
        return _make(partial(registry.load, name), config, _overrides(config, env_kwargs, env))


def own_env(kind: Any, env: str, env_kwargs: Mapping[str, Any]) -> Any:
    """Make an instance of a class with Playground's signature, `(config, config_overrides)`."""
    config = inspect.signature(kind).parameters["config"].default
    with user_code(f"Making the environment {env!r}"):
        if config in (None, inspect.Parameter.empty):
            modules = [sys.modules[base.__module__] for base in kind.__mro__]
            home = next((module for module in modules if hasattr(module, "default_config")), modules[0])
            config = home.default_config()
        return _make(kind, config, _overrides(config, env_kwargs, env))


def takes_overrides(kind: Any) -> bool:
    return is_mjx(kind) and {"config", "config_overrides"} <= inspect.signature(kind).parameters.keys()


def config_of(env: Any) -> dict[str, Any]:
    """Give an MJX task's config with its overrides, to which Playground has no public way. Any other has none."""
    return env._config.to_dict() if is_mjx(env) and hasattr(env, "_config") else {}


def registered_randomizer(env: str) -> Randomizer:
    with redirect_stdout(io.StringIO()):
        found = env.startswith(PREFIX) and _playground().registry.get_domain_randomizer(env.removeprefix(PREFIX))
    if not found:
        raise InputError(
            f"Playground has no domain randomisation for {env}. Name your own: domain_randomization=MODULE:NAME."
        )
    return found


def tasks_among(classes: Sequence[type]) -> list[str]:
    """List Playground's tasks that are made from one of these classes, as `env` names them."""
    if not any(map(is_mjx, classes)):
        return []
    makers = {name: maker for suite in _SUITES for name, maker in getattr(_playground(), suite)._envs.items()}
    return [PREFIX + name for name, maker in makers.items() if getattr(maker, "func", maker) in classes]


def tuned_ppo_config(env: str) -> Any | None:
    """Give Playground's settings for Brax's PPO, if `env` is one of its tasks."""
    if not env.startswith(PREFIX):
        return None
    playground, name = _playground(), env.removeprefix(PREFIX)
    for suite in _SUITES:
        if name in getattr(playground, suite).ALL_ENVS:
            return import_module(f"mujoco_playground.config.{suite}_params").brax_ppo_config(name)
    return None


def batched(env: Any, randomizer: Randomizer | None, keys: Any) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Give batched `reset` and `step` functions. Each key stands for a simulation, and seeds its random model.

    Each function also takes `ids`, which name the simulations if its arguments are not those of all.
    """
    import jax

    if randomizer is None:
        reset, step = jax.vmap(env.reset), jax.vmap(env.step)
        return lambda keys, ids=None: reset(keys), lambda states, actions, ids=None: step(states, actions)
    with user_code("The domain randomisation"):
        models, axes = randomizer(env.mjx_model, keys)
    using = _playground().wrapper.BraxDomainRandomizationVmapWrapper(env, lambda _: (models, axes)).v_env_fn

    def for_each(function: Callable[..., Any], *arguments: Any, ids: Any = None) -> Any:
        def chosen(axis: int | None, leaf: Any) -> Any:
            return leaf if axis is None or ids is None else jax.numpy.take(leaf, ids, axis, mode="clip")

        def call(model: Any, arguments: Any) -> Any:
            with using(model):  # The wrapper's own `reset` and `step` would skip the user's wrappers.
                return function(*arguments)

        own_models = jax.tree.map(chosen, axes, models, is_leaf=lambda axis: axis is None)
        return jax.vmap(call, (axes, 0))(own_models, arguments)

    return partial(for_each, env.reset), partial(for_each, env.step)


def _playground() -> Any:
    # Making a model starts JAX, also under `longrein.train`, whose process must leave the GPU's memory to the trials.
    process.share_gpu()
    try:
        import mujoco_playground
    except ImportError:
        raise missing_extra("MuJoCo Playground", "playground") from None
    return mujoco_playground


def _make(maker: Callable[..., Any], config: Any, overrides: dict[str, Any]) -> Any:
    """Make a task with impl=jax if it can be: every simulator runs such a model, and it is the quickest to make."""

    def make(impl: str) -> Any:
        # MjxEnv writes the overrides into the config, and a default argument is shared.
        changes = overrides | ({"impl": impl} if "impl" in config else {})
        with robots_on_demand(), redirect_stdout(sys.stderr):
            return maker(config=copy.deepcopy(config), config_overrides=changes)

    try:
        return make("jax")
    except NotImplementedError:  # The model has something that MJX's own physics lacks.
        if "impl" not in config:
            raise
        return make("warp")


def _overrides(config: Any, env_kwargs: Mapping[str, Any], env: str) -> dict[str, Any]:
    """Check the arguments and give them by dotted key. Playground's own errors do not name the nearest key."""
    known, overrides = _dotted(config.to_dict()), _dotted(env_kwargs)
    for key, value in overrides.items():
        if key not in known:
            hint = did_you_mean(f"env_kwargs.{key}", [f"env_kwargs.{name}" for name in known])
            raise InputError(f"{env} does not take the setting 'env_kwargs.{key}'.{hint}")
        kind = type(known[key])
        if kind in (int, float) and type(value) in (int, float) and kind(value) == value:
            overrides[key] = kind(value)
        elif kind in (int, float, bool, str) and type(value) is not kind:
            raise InputError(f"The setting 'env_kwargs.{key}' cannot be {value!r}: its default is {known[key]!r}.")
        if key == "impl" and value not in _IMPLS:
            raise InputError(f"'env_kwargs.impl' is jax or warp, not {value!r}.{did_you_mean(value, _IMPLS)}")
    return overrides


def _dotted(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= _dotted(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value}
    return flat
