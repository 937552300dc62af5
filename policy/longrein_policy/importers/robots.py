"""Read the robot from Unitree's deploy.yaml, or mjlab's or holosoma's ONNX metadata. What does not fit is left out."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate
from typing import Any, TypeVar

from longrein_policy.importers.actor import Actor
from longrein_policy.importers.conversion import Conversion
from longrein_policy.importers.readers.files import MALFORMED
from longrein_policy.robot import Actuator, Part, Robot

Item = TypeVar("Item")
_DEPLOY_FILES = ("deploy.yaml", "params/deploy.yaml")
# mjlab stores the names of its observation terms, and not their sizes.
_VECTORS = {"base_lin_vel": 3, "base_ang_vel": 3, "projected_gravity": 3, "motion_anchor_pos_b": 3}
_BY_JOINT = ("joint_pos", "joint_vel", "actions")
_COMPARED = ("scale", "offset", "stiffness", "damping", "default_position", "motor_id")


def with_robot(actor: Actor, job: Conversion, metadata: Mapping[str, str] | None = None) -> Actor:
    """Add the robot's description. deploy.yaml overrides the metadata, because the maker's controller uses it."""
    if actor.head == "argmax" or job.options.head == "argmax":
        return actor
    (takes, gives), stated, period = actor.sizes, metadata or {}, actor.control_period
    reader = _mjlab_actuators if "joint_names" in stated else _holosoma_actuators if "dof_names" in stated else None
    actuators = _read(job, "joints in the metadata", reader, stated, gives) if reader else []
    parts: list[Part] = []
    if deploy := _deploy_settings(job):
        job.assumptions.append("deploy.yaml describes this policy's robot.")
        deployed = _deployed(job, deploy, actuators, gives)
        actuators = deployed or actuators
        parts = _read(job, "observations in deploy.yaml", _unitree_parts, deploy, takes, job)
        with suppress(*MALFORMED):
            step = float(deploy["step_dt"])  # YAML reads 2e-2 as text.
            if (deployed or parts) and 0 < step < 1e3:  # If nothing else fits, the file is another robot's.
                period = step
    if parts and "observation_terms_scale" in stated:
        with suppress(*MALFORMED):
            _compare_scales(job, parts, _mjlab_parts(stated, takes, gives, replace(job, assumptions=[], warnings=[])))
    elif not parts and "observation_names" in stated:
        parts = _read(job, "observation's parts", _mjlab_parts, stated, takes, gives, job)
    robot = Robot(tuple(actuators), tuple(parts)) if actuators or parts else None
    return replace(actor, robot=robot, control_period=period)


def compare_with_deploy_yaml(robot: Robot, job: Conversion) -> None:
    """Warn of any number in deploy.yaml that differs from the robot's."""
    if deploy := _deploy_settings(job):
        joints = [*robot.actuators, *robot.held]
        _deployed(job, deploy, joints, len(joints))


def _deploy_settings(job: Conversion) -> dict[str, Any]:
    return job.settings(_DEPLOY_FILES, lambda node: "joint_ids_map" in node, folders=2)


def _read(job: Conversion, what: str, function: Callable[..., list[Item]], *arguments: Any) -> list[Item]:
    try:
        return function(*arguments)
    except MALFORMED as error:
        problem = f"{error} is missing" if isinstance(error, KeyError) else str(error).rstrip(".")
        job.warnings.append(f"The {what} are left out: {problem[:300]}.")
        return []


def _deployed(job: Conversion, deploy: dict[str, Any], stated: Sequence[Actuator], count: int) -> list[Actuator]:
    """Read deploy.yaml's joints, and name both values wherever they contradict the metadata's."""
    names = [actuator.joint for actuator in stated] or [None] * count
    deployed = _read(job, "joints in deploy.yaml", _unitree_actuators, deploy, names)
    for key in _COMPARED:
        pairs = [
            (ours.joint, getattr(ours, key), getattr(theirs, key))
            for ours, theirs in zip(deployed, stated, strict=False)
        ]
        _warn_of_differences(job, key.replace("_", " "), pairs, is_rounded=key != "motor_id")
    return deployed


def _compare_scales(job: Conversion, deployed: Sequence[Part], stated: Sequence[Part]) -> None:
    ours, theirs = (
        [(part.name, x) for part in parts for x in part.scale or [1.0] * part.size] for parts in (deployed, stated)
    )
    pairs = dict.fromkeys((name, first, second) for (name, first), (_, second) in zip(ours, theirs, strict=True))
    _warn_of_differences(job, "scale", list(pairs), is_rounded=True)


def _warn_of_differences(job: Conversion, what: str, pairs: Sequence[tuple[Any, Any, Any]], is_rounded: bool) -> None:
    """Warn where deploy.yaml and the metadata differ. Each pair holds a name, and its value in each of them."""
    differences = [
        f"{str(name)[:80]} {ours:g} against {theirs:g}"
        for name, ours, theirs in pairs
        if theirs is not None and ours != theirs and not (is_rounded and _is_rounding(ours, theirs))
    ]
    if differences:
        job.warnings.append(
            f"deploy.yaml, which the controller uses, differs from the ONNX metadata in {what}: "
            f"{', '.join(differences[:40])}."
        )


def _is_rounding(first: float, second: float) -> bool:
    """Tell whether one number is the other with fewer digits, as both tools write them."""
    digits = next((n for n in range(7) if any(round(x, n) == x for x in (first, second))), 7)
    return abs(first - second) <= min(0.51 * 10**-digits, max(0.0051, 0.04 * abs(second)))


def _listed(text: str) -> list[str]:
    return [word.strip() for word in text.split(",")]


def _for_each(values: Any, count: int, name: str) -> list[Any]:
    """Return one value for each of `count` places, from a list or from a single value for all."""
    listed = values if isinstance(values, list) else [values]
    if len(listed) not in (1, count):
        raise ValueError(f"{name} has {len(listed)} values, not {count}")
    return listed * count if len(listed) == 1 else listed


def _in_order(terms: Sequence[tuple[str, list[float], int]], takes: int) -> list[Part]:
    """Lay out terms, each a name, its scales and a history's length. A term holds its own past values, oldest first."""
    sizes = [len(scale) * length for _, scale, length in terms]
    if sum(sizes) != takes:
        raise ValueError(f"they have {sum(sizes)} values, but the network takes {takes}")
    parts = []
    for (name, scale, length), size, end in zip(terms, sizes, accumulate(sizes), strict=True):
        label = f"{name} (the last {length}, oldest first)" if length > 1 else name
        parts.append(Part(label, end - size, size, () if set(scale) == {1} else tuple(scale * length)))
    return parts


def _check_count(joints: Sequence[Any], gives: int) -> None:
    if len(joints) != gives:
        raise ValueError(f"it has {len(joints)} joints, but the action has {gives} values")


def _mjlab_actuators(metadata: Mapping[str, str], gives: int) -> list[Actuator]:
    """Read mjlab's joints. It stores its actuators' parameters, which are gains only for a position servo."""
    joints = _listed(metadata["joint_names"])
    _check_count(joints, gives)
    if _listed(metadata.get("action_names", metadata["joint_names"])) != joints:
        raise ValueError("its actions are not in the order of its joints")
    keys = ("action_scale", "default_joint_pos", "joint_stiffness", "joint_damping")
    columns = (_for_each([float(word) for word in _listed(metadata[key])], gives, key) for key in keys)
    actuators = []
    for joint, scale, pose, stiffness, damping in zip(joints, *columns, strict=True):
        if stiffness in (0, damping) or "wheel" in joint.lower():
            raise ValueError(
                f"{joint[:80]} seems to take a velocity, and the order of several action terms is not stored"
            )
        is_motor = (stiffness, damping) == (1, 0)  # Then mjlab computes the torque, with gains that are not stored.
        gains = {} if is_motor else {"stiffness": stiffness, "damping": damping}
        actuators.append(Actuator(joint, "position", scale, pose, default_position=pose, **gains))
    return actuators


def _mjlab_parts(metadata: Mapping[str, str], takes: int, gives: int, job: Conversion) -> list[Part]:
    names = _listed(metadata["observation_names"])

    def by_term(key: str, default: str) -> list[list[float]]:
        entries = _listed(metadata[key]) if key in metadata else [default] * len(names)
        if len(entries) != len(names):
            raise ValueError(f"{key} has {len(entries)} entries for {len(names)} terms")
        return [[float(word) for word in entry.split(";")] for entry in entries]

    scales, lengths = by_term("observation_terms_scale", "1"), by_term("observation_terms_history_length", "1")
    known = _VECTORS | dict.fromkeys(_BY_JOINT, gives)
    known |= {"motion_anchor_ori_b": 6, "command": 2 * gives if "motion_anchor_ori_b" in names else 3}
    terms = [
        (name, scale if len(scale) > 1 else scale * known.get(name, 0), max(int(length), 1))
        for name, scale, (length,) in zip(names, scales, lengths, strict=True)
    ]
    if not all(scale for _, scale, _ in terms) or sum(len(scale) * length for _, scale, length in terms) != takes:
        scaled = f", scaled by {metadata['observation_terms_scale']}" if "observation_terms_scale" in metadata else ""
        raise ValueError(f"their sizes are not stored. They are, in order, {', '.join(names)}{scaled}")
    for name, clip in zip(names, by_term("observation_terms_clip", "-inf;inf"), strict=True):
        if clip != [-float("inf"), float("inf")]:
            job.warnings.append(f"The metadata clips {name[:80]} to {str(clip)[:80]}. Do so before scaling.")
    job.assumptions.append("The observation's parts have the sizes that they have in mjlab's own tasks.")
    return _in_order(terms, takes)


def _holosoma_actuators(metadata: Mapping[str, str], gives: int) -> list[Actuator]:
    """Read holosoma's joints, whose entries are JSON. It stores no default pose, and so no offset."""
    joints = list(json.loads(metadata["dof_names"]))
    _check_count(joints, gives)
    columns = (_for_each(json.loads(metadata.get(key, "null")), gives, key) for key in ("action_scale", "kp", "kd"))
    return [
        Actuator(joint, "position", scale, None, stiffness=stiffness, damping=damping)
        for joint, scale, stiffness, damping in zip(joints, *columns, strict=True)
    ]


def _unitree_actuators(deploy: dict[str, Any], names: Sequence[str | None]) -> list[Actuator]:
    """Read deploy.yaml's joints. It lists gains in the order of Unitree's motors, and all else in the simulator's."""
    (kind, term), *others = deploy["actions"].items()
    if others or "pos" not in kind.lower() or "relative" in kind.lower():
        raise ValueError("Longrein reads one action term, of joint positions")
    joints = term.get("joint_ids") or [None]
    if None in joints:  # These are the arguments of a Python slice.
        joints = list(range(len(deploy["joint_ids_map"])))[slice(*joints)]
    _check_count(joints, len(names))
    if term.get("scale") is None:
        raise KeyError("scale")
    stated = {"scale": term["scale"], "offset": term.get("offset") or 0, "clip": term.get("clip") or [(None, None)]}
    columns = (_for_each(values, len(joints), key) for key, values in stated.items())
    actuators = []
    for name, joint, scale, offset, clip in zip(names, joints, *columns, strict=True):
        motor = deploy["joint_ids_map"][joint]
        low, high = (bound if bound is not None and abs(float(bound)) < 1e38 else None for bound in clip)
        gains = {key: float(deploy[key][motor]) for key in ("stiffness", "damping")}
        pose = float(deploy["default_joint_pos"][joint])
        actuator = Actuator(name, "position", float(scale), float(offset), low, high, motor_id=motor)
        actuators.append(replace(actuator, default_position=pose, **gains))  # type: ignore[arg-type]
    return actuators


def _unitree_parts(deploy: dict[str, Any], takes: int, job: Conversion) -> list[Part]:
    terms = dict(deploy["observations"])
    if terms.pop("use_gym_history", False):
        raise ValueError("use_gym_history interleaves them")
    order = "after" if terms.pop("scale_first", False) else "before"
    parts = _in_order(
        [
            (name, list(map(float, term["scale"])), max(int(term.get("history_length") or 1), 1))
            for name, term in terms.items()
        ],
        takes,
    )
    for name, term in terms.items():
        if term.get("clip"):
            job.warnings.append(f"deploy.yaml clips {name[:80]} to {str(term['clip'])[:80]}. Do so {order} scaling.")
    return parts
