"""Refuses a MujocoTask whose hooks or attributes are not those of the interface, before any of it runs."""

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
    if inspect.isfunction(hook) and not name.startswith("_") and name != "mirror"  # mirror.py checks that, if asked.
}
_VERBS = ("is_", "get_", "on_", "do_")
_OTHER_NAMES = {  # What other libraries call the hooks.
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
    members = [getattr(member, "fget", member) for kind in classes for member in vars(kind).values()]
    functions = [inspect.unwrap(member) for member in members if callable(member)]
    used = {name for function in functions if inspect.isfunction(function) for name in _names_in(function.__code__)}
    for kind in classes:
        for name, member in vars(kind).items():
            if name in used or name.startswith("_") or hasattr(MujocoTask, name) or name == "model":
                continue
            meant = _meant_by(name, member)
            if meant and meant not in vars(kind) | vars(task):
                raise InputError(
                    f"{kind.__name__}.{name} is never used. Did you mean {_signature(meant)}? "
                    "If it is something of your own, begin its name with an underscore."
                )


def _meant_by(name: str, member: object) -> str | None:
    """Find the hook or the attribute of the interface that a member's name is close to."""
    if not inspect.isfunction(member):
        known, cutoff = MujocoTask.__annotations__.keys() - {"model"}, 0.85
    elif list(inspect.signature(member).parameters)[1:2] == ["sim"]:
        known, cutoff = set(_HOOKS), 0.75
    else:
        return None
    close = difflib.get_close_matches(name.lower(), known, 1, cutoff)
    meant = _OTHER_NAMES.get(name) or next(iter(close), None)
    # A term such as `reward_air` or `yaw_reward` may be called by a name that is put together.
    is_term = name.startswith(f"{meant}_") or (name.endswith(f"_{meant}") and not name.startswith(_VERBS))
    return meant if meant in known and not is_term else None


def _names_in(code: CodeType) -> Iterator[object]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
