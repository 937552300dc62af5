"""Finds the policy file's robot: what a task's `Joints` declare, or what the model and trial actions' `ctrl` show.

Unless each action sets one joint's target by a fixed scale and offset, there is none, and a sentence says why.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, Protocol, runtime_checkable

import mujoco
import numpy as np
from gymnasium.spaces import Box

from longrein_base.arrays import Array
from longrein_policy.robot import Actuator, Part, Robot
from longrein_training import process
from longrein_training.envs.actuators import Undescribed, actuators_on, described, finite
from longrein_training.envs.interface import EnvSpec
from longrein_training.envs.loading import Env
from longrein_training.health.rule import instability

_HOLD = 5  # Steps for each trial action, so that one which the task delays by up to four arrives.
_EPISODE_STARTS = (0, 4 * _HOLD, 6 * _HOLD)  # Several, as a task may draw a new offset for each episode.
_UNBOUNDED = 4.0  # How far an action without bounds is tried.
_GAINS = ("stiffness", "damping", "joint_damping")


@runtime_checkable
class Declaring(Protocol):
    """Declares the robot of the task that has it as an attribute."""

    measurements: tuple[Part, ...]

    def declared_robot(self) -> Robot: ...


class Description(NamedTuple):
    robot: Robot | None = None
    measurements: tuple[Part, ...] = ()
    no_robot: str | None = None  # Why there is none, if the environment has a MuJoCo model.


def with_robot(spec: EnvSpec, env: Env) -> EnvSpec:
    """Add the description of the environment's robot to its spec."""
    return replace(spec, **describe_robot(env)._asdict())


def robot_of(make: Callable[[], Env]) -> Robot | None:
    """Give the robot of the environment that `make` gives, if it has a description."""
    return describe_robot(make()).robot


def describe_robot(env: Any) -> Description:
    """Describe the robot of an environment, which is stepped. Global generators are kept."""
    simulation = env.unwrapped
    with process.global_generators_kept():
        try:
            model = getattr(simulation, "nominal_model", getattr(simulation, "model", None))
            if not isinstance(model, mujoco.MjModel):
                return Description()
            return _declared(env, model) or Description(_derive(env, model))
        except Undescribed as reason:
            return Description(no_robot=f"The robot has no description, because {reason}.")
        except Exception as error:  # The task's faults are for its first check and the health rule to report.
            return Description(
                no_robot=f"The robot has no description, because a trial action raised {type(error).__name__}."
            )
        finally:
            instability.cause = None


def _declared(env: Any, model: mujoco.MjModel) -> Description | None:
    """Take what a part of the task declares, unless the task sets other targets than that part would."""
    attributes = getattr(getattr(env.unwrapped, "task", None), "__dict__", {}).values()
    part = next((one for one in attributes if isinstance(one, Declaring)), None)
    if not part or (len((robot := part.declared_robot()).actuators),) != env.action_space.shape:
        return None
    motors = [actuators_on(model, model.joint(one.joint).id)[0] for one in robot.actuators]
    scales, offsets = np.array([(one.scale, one.offset) for one in robot.actuators]).T
    env.reset(seed=0)
    for action in _trial_actions(env.action_space)[::_HOLD]:
        env.step(action)
        if not np.allclose(env.unwrapped.data.ctrl[motors], offsets + scales * action, atol=1e-6):
            return None
    return Description(robot, part.measurements)


def _derive(env: Any, model: mujoco.MjModel) -> Robot:
    simulation, space = env.unwrapped, env.action_space
    if not (isinstance(space, Box) and space.dtype and space.dtype.kind == "f"):
        raise Undescribed("its actions are not continuous")
    if not model.nu:
        raise Undescribed("its model has no actuators")
    by_ctrl = _actuators(model)
    actions = _trial_actions(space)
    ctrl = np.array([_ctrl_after(env, action.reshape(space.shape), step) for step, action in enumerate(actions)])
    # A task randomises its gains around the model's. A model that changes in place has no values to trust.
    spread = 1 if model is simulation.model else 2
    by_ctrl = [_with_true_gains(*pair, spread) for pair in zip(by_ctrl, _actuators(simulation.model), strict=True)]

    driven: dict[int, Actuator] = {}  # By the index of its `ctrl`, in the order of the action.
    for element, column in enumerate(actions.T):
        lines = {index: line for index, values in enumerate(ctrl.T) if (line := _fit(column, values))}
        if len(lines) != 1:
            raise Undescribed(
                f"action {element} sets the ctrl of {len(lines) or 'no'} actuators by a fixed scale and offset, as "
                "when the task computes torques, or filters or mixes actions"
            )
        ((index, line),) = lines.items()
        driven[index] = _through(by_ctrl[index], *line)
    actuators = []
    for index, actuator in driven.items():
        for other in actuators_on(model, model.actuator_trnid[index, 0]):
            if other != index:
                is_clipped = bool(model.actuator_forcelimited[[index, other]].any())
                is_damper = by_ctrl[other].control == "velocity" and not ctrl[:, other].any()
                actuator = _with_second(actuator, by_ctrl[other], other in driven, is_damper and not is_clipped)
        actuators.append(actuator)
    return Robot(_with_default_pose(model, actuators))


def _with_second(actuator: Actuator, second: Actuator, is_driven: bool, only_damps: bool) -> Actuator:
    """Account for a second actuator on the joint. One that an action drives is described by itself."""
    if is_driven and actuator.force_limit is None:
        return actuator
    if only_damps and actuator.control == "position":
        is_known = actuator.damping is not None and second.damping is not None
        return replace(actuator, damping=(actuator.damping or 0) + (second.damping or 0) if is_known else None)
    raise Undescribed(f"the joint {actuator.joint!r} has several actuators, which do not add up to one servo")


def _trial_actions(space: Box) -> Array:
    """Give actions [step, element] to try, each held: the range's middle, just above it, its bounds, and a few more."""
    low, high = (np.ravel(bound).astype(np.float64) for bound in (space.low, space.high))
    low = np.where(np.abs(low) < 1e9, low, np.minimum(high, _UNBOUNDED) - 2 * _UNBOUNDED)
    high = np.where(np.abs(high) < 1e9, high, np.maximum(low, -_UNBOUNDED) + 2 * _UNBOUNDED)
    shares = [*np.outer([0.5, 0.5625, 0, 1], np.ones(len(low))), *np.random.default_rng(0).random((4, len(low)))]
    return np.repeat(low + np.array(shares) * (high - low), _HOLD, 0)


def _ctrl_after(env: Any, action: Array, step: int) -> Array:
    """Take an action and read `ctrl`. Ends of episodes are ignored, since a fallen robot still takes its targets."""
    if hasattr(env, "ctrl_for"):
        return env.ctrl_for(action, step)
    if step in _EPISODE_STARTS:
        env.reset(seed=step)
    env.step(action)
    return env.unwrapped.data.ctrl.copy()


def _fit(actions: Array, ctrl: Array) -> tuple[float, float, float, float] | None:
    """Find the scale, offset, minimum and maximum that explain each step's `ctrl` by its action or the one before."""
    rounding = 4 * float(np.finfo(ctrl.dtype).eps * np.abs(ctrl[: 2 * _HOLD]).max())
    held, arrived = actions[_HOLD - 1 :: _HOLD], ctrl[_HOLD - 1 :: _HOLD].astype(np.float64)
    distance = held[1] - held[0]
    if not distance or not np.isfinite(ctrl).all() or arrived[0] == arrived[1]:
        return None
    scale = _fewest_digits((arrived[1] - arrived[0]) / distance, rounding / distance)
    offset = _fewest_digits(arrived[0] - scale * held[0], rounding)
    line = offset + scale * held
    tolerance = 1e-5 * np.abs(line).max()
    # Where `ctrl` stops short of the line, the task clips it.
    low = _fewest_digits(arrived.min(), rounding) if arrived.min() > line.min() + tolerance else -math.inf
    high = _fewest_digits(arrived.max(), rounding) if arrived.max() < line.max() - tolerance else math.inf
    expected = np.repeat(np.clip(line, low, high), _HOLD)
    is_current = np.abs(ctrl - expected) <= tolerance
    is_late = np.abs(ctrl - np.roll(expected, _HOLD)) <= tolerance
    is_late[np.add.outer(_EPISODE_STARTS, range(_HOLD))] = True  # Until an episode's first action arrives.
    if is_current[_HOLD - 1 :: _HOLD].all() and (is_current | is_late).all():
        return scale, offset, low, high
    return None


def _fewest_digits(value: float, rounding: float) -> float:
    """Round to the fewest digits that the measurement allows, such as 0.2500000000000018 to 0.25."""
    candidates = (round(float(value), digits) + 0.0 for digits in range(18))
    return next((short for short in candidates if abs(short - value) <= rounding), float(value))


def _through(actuator: Actuator, scale: float, offset: float, low: float, high: float) -> Actuator:
    """Turn an actuator that takes `ctrl` into one that takes the action."""
    limits = [sorted(actuator.scale * limit for limit in (low, high)), actuator.target_range]
    lowest, highest = max(limit[0] for limit in limits), min(limit[1] for limit in limits)
    return replace(
        actuator,
        scale=actuator.scale * scale,
        offset=actuator.scale * offset,
        target_min=finite(lowest),
        target_max=finite(highest),
    )


def _actuators(model: mujoco.MjModel) -> list[Actuator]:
    if model.nu != model.nactuator:
        raise Undescribed("one of its actuators takes several controls")
    return [described(model, index) for index in range(model.nu)]


def _with_true_gains(nominal: Actuator, simulated: Actuator, spread: float) -> Actuator:
    """Drop the model's gains from which the simulation's differ by more than the factor `spread`."""
    if nominal.control != simulated.control or not 1 / spread <= simulated.scale / nominal.scale <= spread:
        raise Undescribed("the task replaces the model's actuators")
    pairs = {name: (getattr(nominal, name), getattr(simulated, name)) for name in _GAINS}
    untrue = [name for name, (ours, used) in pairs.items() if not _is_near(ours or 0, used or 0, spread)]
    return replace(nominal, **dict.fromkeys(untrue))  # type: ignore[arg-type]


def _is_near(ours: float, used: float, spread: float) -> bool:
    return abs(ours) / spread <= abs(used) <= abs(ours) * spread


def _with_default_pose(model: Any, actuators: list[Actuator]) -> tuple[Actuator, ...]:
    """Set the default positions, if a zero action asks for one of the model's keyframes or for its initial pose."""
    if all(actuator.control == "position" and actuator.joint for actuator in actuators):
        places = [model.joint(actuator.joint).qposadr[0] for actuator in actuators]
        for pose in (*model.key_qpos[:, places], model.qpos0[places]):
            if np.allclose(pose, [actuator.offset for actuator in actuators], atol=1e-6):
                return tuple(replace(one, default_position=at) for one, at in zip(actuators, pose, strict=True))
    return tuple(actuators)
