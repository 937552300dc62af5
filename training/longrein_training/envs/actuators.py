"""Reads the law of a MuJoCo model's actuators, in the terms of the policy file."""

import math
from dataclasses import replace

import mujoco
import numpy as np

from longrein_policy.robot import Actuator

_FOLLOWS_CTRL = (mujoco.mjtDyn.mjDYN_NONE, mujoco.mjtDyn.mjDYN_FILTER, mujoco.mjtDyn.mjDYN_FILTEREXACT)
_UNLIMITED = (-math.inf, math.inf)


class Undescribed(Exception):
    """Says why a robot has no description."""


def actuators_on(model: mujoco.MjModel, joint: int) -> list[int]:
    """List the actuators that drive a joint directly."""
    is_direct = model.actuator_trntype == mujoco.mjtTrn.mjTRN_JOINT.value
    return np.flatnonzero(is_direct & (model.actuator_trnid[:, 0] == joint)).tolist()


def gains(model: mujoco.MjModel, index: int) -> tuple[float, float, float]:
    """Give an actuator's terms at its joint: force = gain * ctrl - stiffness * position - damping * velocity."""
    gear, has_bias = model.actuator_gear[index, 0], model.actuator_biastype[index] == mujoco.mjtBias.mjBIAS_AFFINE
    _, per_length, per_speed = model.actuator_biasprm[index, :3] * has_bias
    return gear * model.actuator_gainprm[index, 0], 0.0 - gear**2 * per_length, 0.0 - gear**2 * per_speed


def force_range(model: mujoco.MjModel, joint: int) -> tuple[float, float]:
    """Give the lowest and the highest force that a joint's actuators can exert together."""
    ranges = []
    for index in actuators_on(model, joint):
        gain, stiffness, damping = gains(model, index)
        reach = _UNLIMITED if stiffness or damping or not gain else sorted(gain * np.array(_ctrl_range(model, index)))
        ranges.append(np.clip(reach, *_own_range(model, index)))
    low, high = np.clip(np.sum(ranges, 0) if ranges else _UNLIMITED, *_joint_range(model, joint))
    return float(low), float(high)


def with_force_range(actuator: Actuator, low: float, high: float) -> Actuator:
    """Give an actuator these limits, which may be infinite."""
    return replace(actuator, force_limit=finite(high), force_min=None if low == -high else finite(low))


def described(model: mujoco.MjModel, index: int) -> Actuator:
    """Describe an actuator in terms of its `ctrl`. It must be a motor or a servo on a hinge or a slide."""
    joint, name = model.actuator_trnid[index, 0], repr(model.actuator(index).name or index)
    if model.actuator_trntype[index] != mujoco.mjtTrn.mjTRN_JOINT:
        target = mujoco.mjtTrn(model.actuator_trntype[index]).name.removeprefix("mjTRN_").lower()
        raise Undescribed(f"the actuator {name} acts through a {target}, not on one joint")
    if int(model.jnt_type[joint]) not in (mujoco.mjtJoint.mjJNT_HINGE, mujoco.mjtJoint.mjJNT_SLIDE):
        raise Undescribed(f"the actuator {name} drives a ball joint or a free one, not a hinge or a slide")
    has_bias = model.actuator_biastype[index] == mujoco.mjtBias.mjBIAS_AFFINE
    is_plain = (
        int(model.actuator_dyntype[index]) in _FOLLOWS_CTRL
        and model.actuator_gaintype[index] == mujoco.mjtGain.mjGAIN_FIXED
        and (model.actuator_biastype[index] == mujoco.mjtBias.mjBIAS_NONE or has_bias)
        and not (has_bias and model.actuator_biasprm[index, 0])
        and model.actuator_plugin[index] < 0
    )
    if not is_plain:
        raise Undescribed(f"the actuator {name} is no plain motor, position servo or velocity servo")
    gain, stiffness, damping = gains(model, index)
    if stiffness:
        actuator = Actuator(None, "position", gain / stiffness, 0, stiffness=stiffness, damping=damping)
    elif damping:
        actuator = Actuator(None, "velocity", gain / damping, 0, damping=damping)
    else:
        actuator = Actuator(None, "force", gain, 0)
    low, high = sorted(actuator.scale * limit for limit in _ctrl_range(model, index))
    own_damping = model.actuator_gear[index, 0] ** 2 * model.actuator_damping[index]
    actuator = replace(
        actuator,
        joint=model.joint(joint).name or None,
        target_min=finite(low),
        target_max=finite(high),
        joint_damping=model.dof_damping[model.jnt_dofadr[joint]] + own_damping,
    )
    return with_force_range(actuator, *np.clip(_own_range(model, index), *_joint_range(model, joint)))


def finite(value: float) -> float | None:
    """Turn an infinite limit into the policy file's None."""
    return value if math.isfinite(value) else None


def _ctrl_range(model: mujoco.MjModel, index: int) -> tuple[float, float]:
    is_clamped = (
        model.actuator_ctrllimited[index] and not model.opt.disableflags & mujoco.mjtDisableBit.mjDSBL_CLAMPCTRL
    )
    return tuple(model.actuator_ctrlrange[index]) if is_clamped else _UNLIMITED


def _own_range(model: mujoco.MjModel, index: int) -> tuple[float, float]:
    limits = np.sort(model.actuator_gear[index, 0] * model.actuator_forcerange[index])
    return tuple(limits) if model.actuator_forcelimited[index] else _UNLIMITED


def _joint_range(model: mujoco.MjModel, joint: int) -> tuple[float, float]:
    return tuple(model.jnt_actfrcrange[joint]) if model.jnt_actfrclimited[joint] else _UNLIMITED
