"""Derives the policy file's robot from a MuJoCo model, and from the `ctrl` that trial actions lead to.

Nothing is assumed of the task. Unless each action sets one joint's target by a fixed scale and offset, there is none.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import mujoco
import numpy as np
from gymnasium.spaces import Box

from longrein_base.arrays import Array
from longrein_policy.robot import Actuator, Robot
from longrein_training import process
from longrein_training.envs.loading import Env
from longrein_training.health.rule import instability

_HOLD = 5  # Steps for each trial action, so that one which the task delays by up to four arrives.
_EPISODE_STARTS = (0, 4 * _HOLD, 6 * _HOLD)  # Several, as a task may draw a new offset for each episode.
_UNBOUNDED = 4.0  # How far an action without bounds is tried.
_GAINS = ("stiffness", "damping", "force_limit", "joint_damping")
_FOLLOWS_CTRL = (mujoco.mjtDyn.mjDYN_NONE, mujoco.mjtDyn.mjDYN_FILTER, mujoco.mjtDyn.mjDYN_FILTEREXACT)


def robot_of(make: Callable[[], Env]) -> Robot | None:
    """Derive the robot from an environment that `make` gives, which is stepped. Global generators are kept."""
    with process.global_generators_kept():
        try:
            return _derive(make())
        except Exception:  # The task's faults are for its first check and the health rule to report.
            return None
        finally:
            instability.cause = None


def _derive(env: Any) -> Robot | None:
    simulation, space = env.unwrapped, env.action_space
    model = getattr(simulation, "nominal_model", getattr(simulation, "model", None))
    if not (isinstance(model, mujoco.MjModel) and isinstance(space, Box) and space.dtype and space.dtype.kind == "f"):
        return None
    by_ctrl = _actuators(model)
    if not by_ctrl:
        return None
    actions = _trial_actions(space)
    ctrl = np.array([_ctrl_after(env, action.reshape(space.shape), step) for step, action in enumerate(actions)])
    # A task randomises its gains around the model's. A model that changes in place has no values to trust.
    spread = 1 if model is simulation.model else 2
    by_ctrl = [_with_true_gains(*pair, spread) for pair in zip(by_ctrl, _actuators(simulation.model), strict=True)]

    driven: list[list[Actuator]] = [[] for _ in actions.T]
    for actuator, values in zip(by_ctrl, ctrl.T, strict=True):
        for element, column in enumerate(actions.T):
            if line := _fit(column, values):
                driven[element].append(_through(actuator, *line))
    if any(len(found) != 1 for found in driven):
        return None
    return Robot(_with_default_pose(model, [found[0] for found in driven]))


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
        target_min=_finite(lowest),
        target_max=_finite(highest),
    )


def _actuators(model: Any) -> list[Actuator]:
    """Describe the actuators in terms of `ctrl`, or none unless all are motors or servos on hinges and slides."""
    found = [_actuator(model, index) for index in range(model.nu)] if model.nu == model.nactuator else []
    return [actuator for actuator in found if actuator] if all(found) else []


def _actuator(model: Any, index: int) -> Actuator | None:
    joint, gear = model.actuator_trnid[index, 0], model.actuator_gear[index, 0]
    is_plain = (
        model.actuator_trntype[index] == mujoco.mjtTrn.mjTRN_JOINT
        and int(model.jnt_type[joint]) in (mujoco.mjtJoint.mjJNT_HINGE, mujoco.mjtJoint.mjJNT_SLIDE)
        and int(model.actuator_dyntype[index]) in _FOLLOWS_CTRL
        and model.actuator_gaintype[index] == mujoco.mjtGain.mjGAIN_FIXED
        and int(model.actuator_biastype[index]) in (mujoco.mjtBias.mjBIAS_NONE, mujoco.mjtBias.mjBIAS_AFFINE)
        and model.actuator_plugin[index] < 0
    )
    has_bias = model.actuator_biastype[index] == mujoco.mjtBias.mjBIAS_AFFINE
    constant, per_length, per_speed = model.actuator_biasprm[index, :3] * has_bias
    if not is_plain or constant:
        return None
    # At the joint: force = gain * ctrl - stiffness * position - damping * velocity.
    gain = gear * model.actuator_gainprm[index, 0]
    stiffness, damping = 0.0 - gear**2 * per_length, 0.0 - gear**2 * per_speed
    if stiffness:
        actuator = Actuator(None, "position", gain / stiffness, 0, stiffness=stiffness, damping=damping)
    elif damping:
        actuator = Actuator(None, "velocity", gain / damping, 0, damping=damping)
    else:
        actuator = Actuator(None, "force", gain, 0)
    limits = model.actuator_ctrlrange[index] if model.actuator_ctrllimited[index] else (-math.inf, math.inf)
    if model.opt.disableflags & mujoco.mjtDisableBit.mjDSBL_CLAMPCTRL:
        limits = (-math.inf, math.inf)
    low, high = sorted(actuator.scale * limit for limit in limits)
    return replace(
        actuator,
        joint=model.joint(joint).name or None,
        target_min=_finite(low),
        target_max=_finite(high),
        force_limit=_force_limit(model, index, joint),
        joint_damping=model.dof_damping[model.jnt_dofadr[joint]] + gear**2 * model.actuator_damping[index],
    )


def _force_limit(model: Any, index: int, joint: int) -> float | None:
    """Give an actuator's force limit at its joint, or None if it has none or the two directions differ."""
    ranges = [np.array([-math.inf, math.inf])]
    if model.actuator_forcelimited[index]:
        ranges.append(np.sort(model.actuator_gear[index, 0] * model.actuator_forcerange[index]))
    if model.jnt_actfrclimited[joint]:
        ranges.append(model.jnt_actfrcrange[joint])
    low, high = max(limits[0] for limits in ranges), min(limits[1] for limits in ranges)
    return _finite(high) if low == -high else None


def _with_true_gains(nominal: Actuator, simulated: Actuator, spread: float) -> Actuator:
    """Drop the model's gains and limits from which the simulation's differ by more than the factor `spread`."""
    if nominal.control != simulated.control or not 1 / spread <= simulated.scale / nominal.scale <= spread:
        raise ValueError("The task replaces the model's actuators.")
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


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
