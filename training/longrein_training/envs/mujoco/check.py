"""Refusing a MujocoTask whose hooks or attributes are not those of the interface, before any of it runs."""

import difflib
import inspect
from collections.abc import Iterator, Mapping
from numbers import Integral, Real
from types import CodeType

import mujoco
from gymnasium.spaces import Box

from longrein_base.errors import InputError
from longrein_training.envs.tasks.task import MujocoTask

_HOOKS = {
    name: list(inspect.signature(hook).parameters)
    for name, hook in vars(MujocoTask).items()
    if inspect.isfunction(hook) and not name.startswith("_")
}
_OTHER_NAMES = {  # Those of other libraries.
    **dict.fromkeys(("observation", "obs", "get_obs", "get_observation"), "observe"),
    **dict.fromkeys(("done", "is_done", "is_terminal"), "terminated"),
    **dict.fromkeys(("post_step", "on_step", "post_physics_step"), "after_step"),
    **dict.fromkeys(("before_step", "pre_step", "pre_physics_step", "apply_action"), "control"),
    "max_episode_steps": "max_steps",
}


def check_task(task: MujocoTask) -> None:
    name = type(task).__name__
    if not isinstance(getattr(task, "model", None), mujoco.MjModel):
        raise InputError(f"{name}.__init__ must set self.model to a mujoco.MjModel.")
    for hook, parameters in _HOOKS.items():
        try:
            inspect.signature(getattr(task, hook)).bind(*parameters[1:])
        except TypeError:
            raise InputError(
                f"{name}.{hook} must be the method {_signature(hook)}. If it is something of your own, rename it."
            ) from None
    shapes = 'a dict of names and shapes, such as {"goal": (2,), "level": ()}'
    for attribute, fits, expected in [
        ("frame_skip", isinstance(task.frame_skip, Integral) and task.frame_skip > 0, "a whole number above 0"),
        ("max_steps", isinstance(task.max_steps, Real) and task.max_steps >= 1, "a number of steps"),
        ("memory", _are_shapes(task.memory), shapes),
        ("persistent", _are_shapes(task.persistent), shapes),
        ("reward_weights", isinstance(task.reward_weights, Mapping), "a dict of reward terms and their weights"),
        ("noise", isinstance(task.noise, Mapping), "a dict of observation groups and their noise's half-widths"),
        ("action_space", isinstance(task.action_space, Box), "a gymnasium.spaces.Box"),
    ]:
        if not fits:
            raise InputError(
                f"{name}.{attribute} must be {expected}, not {getattr(task, attribute)!r}. "
                "If it is something of your own, rename it."
            )
    _check_spelling(task)


def _signature(name: str) -> str:
    return f"{name}({', '.join(_HOOKS[name])})" if name in _HOOKS else name


def _are_shapes(shapes: object) -> bool:
    return isinstance(shapes, Mapping) and all(
        isinstance(shape, tuple | list) and all(isinstance(side, Integral) for side in shape)
        for shape in shapes.values()
    )


def _check_spelling(task: MujocoTask) -> None:
    """Refuse a method or class attribute that nothing uses, and whose name is nearly one of the interface's."""
    classes = [kind for kind in type(task).__mro__ if kind not in MujocoTask.__mro__]
    members = [getattr(one, "fget", one) for kind in classes for one in vars(kind).values()]
    functions = [inspect.unwrap(one) for one in members if callable(one)]
    used = {name for one in functions if inspect.isfunction(one) for name in _names_in(one.__code__)}
    for kind in classes:
        for name, member in vars(kind).items():
            is_method = inspect.isfunction(member)
            if name in used or name.startswith("_") or hasattr(MujocoTask, name) or name == "model":
                continue
            if is_method and list(inspect.signature(member).parameters)[1:2] != ["sim"]:
                continue
            known = _HOOKS if is_method else MujocoTask.__annotations__.keys() - {"model"}
            close = difflib.get_close_matches(name.lower(), known, 1, 0.75 if is_method else 0.85)
            meant = _OTHER_NAMES.get(name) or next(iter(close), "")
            # A term such as `reward_air` may be called by a name that is put together.
            if meant in known and meant not in vars(kind) | vars(task) and not name.startswith(f"{meant}_"):
                raise InputError(
                    f"{kind.__name__}.{name} is never used. Did you mean {_signature(meant)}? "
                    "If it is something of your own, begin its name with an underscore."
                )


def _names_in(code: CodeType) -> Iterator[object]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
