"""Read the robot from Unitree's deploy.yaml or mjlab's ONNX metadata. What does not fit the network is left out."""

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


def with_robot(actor: Actor, job: Conversion, metadata: Mapping[str, str] | None = None) -> Actor:
    """Add the robot's description. deploy.yaml overrides the metadata, because the maker's controller uses it."""
    if actor.head == "argmax" or job.options.head == "argmax":
        return actor
    takes, gives = actor.sizes
    deploy = job.settings(_DEPLOY_FILES, lambda node: "joint_ids_map" in node, folders=2)
    stated = metadata or {}

    def read(what: str, function: Callable[..., list[Item]], *arguments: Any) -> list[Item]:
        try:
            return function(*arguments)
        except MALFORMED as error:
            problem = f"{error} is missing" if isinstance(error, KeyError) else str(error).rstrip(".")
            job.warnings.append(f"The {what} are left out: {problem[:300]}.")
            return []

    actuators = read("joints in the metadata", _mjlab_actuators, stated, gives) if "joint_names" in stated else []
    parts: list[Part] = []
    period = actor.control_period
    if deploy:
        job.assumptions.append("deploy.yaml describes this policy's robot.")
        names = [actuator.joint for actuator in actuators] or [None] * gives
        deployed = read("joints in deploy.yaml", _unitree_actuators, deploy, names)
        actuators = deployed or actuators
        parts = read("observations in deploy.yaml", _unitree_parts, deploy, takes, job)
        with suppress(*MALFORMED):
            step = float(deploy["step_dt"])  # YAML reads 2e-2 as text.
            if (deployed or parts) and 0 < step < 1e3:  # If nothing else fits, the file is another robot's.
                period = step
    if not parts and "observation_names" in stated:
        parts = read("observation's parts", _mjlab_parts, _listed(stated["observation_names"]), takes, gives, job)
    robot = Robot(tuple(actuators), tuple(parts)) if actuators or parts else None
    return replace(actor, robot=robot, control_period=period)


def _listed(text: str) -> list[str]:
    return [word.strip() for word in text.split(",")]


def _for_each(values: Any, count: int, name: str) -> list[Any]:
    """Return one value for each action, from a list or from a single value for all."""
    listed = values if isinstance(values, list) else [values]
    if len(listed) not in (1, count):
        raise ValueError(f"{name} has {len(listed)} values, but the action has {count}")
    return listed * count if len(listed) == 1 else listed


def _in_order(names: Sequence[str], sizes: Sequence[int], takes: int) -> list[Part]:
    if sum(sizes) != takes:
        raise ValueError(f"they have {sum(sizes)} values, but the network takes {takes}")
    return [Part(name, end - size, size) for name, size, end in zip(names, sizes, accumulate(sizes), strict=True)]


def _mjlab_actuators(metadata: Mapping[str, str], gives: int) -> list[Actuator]:
    joints = _listed(metadata["joint_names"])
    if len(joints) != gives:
        raise ValueError(f"it names {len(joints)} joints, but the action has {gives} values")
    keys = ("action_scale", "default_joint_pos", "joint_stiffness", "joint_damping")
    columns = (_for_each([float(word) for word in _listed(metadata[key])], gives, key) for key in keys)
    return [
        Actuator(joint, "position", scale, pose, stiffness=stiffness, damping=damping, default_position=pose)
        for joint, scale, pose, stiffness, damping in zip(joints, *columns, strict=True)
    ]


def _mjlab_parts(names: list[str], takes: int, gives: int, job: Conversion) -> list[Part]:
    known = _VECTORS | dict.fromkeys(_BY_JOINT, gives)
    known |= {"motion_anchor_ori_b": 6, "command": 2 * gives if "motion_anchor_ori_b" in names else 3}
    if not set(names) <= known.keys() or sum(known[name] for name in names) != takes:
        raise ValueError(f"their sizes are not stored. They are, in order, {', '.join(names)}")
    job.assumptions.append("The observation's parts have the sizes that they have in mjlab's own tasks.")
    return _in_order(names, [known[name] for name in names], takes)


def _unitree_actuators(deploy: dict[str, Any], names: Sequence[str | None]) -> list[Actuator]:
    """Read deploy.yaml's joints. It lists gains in the order of Unitree's motors, and all else in the simulator's."""
    (kind, term), *others = deploy["actions"].items()
    if others or "pos" not in kind.lower() or "relative" in kind.lower():
        raise ValueError("Longrein reads one action term, of joint positions")
    joints = term.get("joint_ids") or list(range(len(deploy["joint_ids_map"])))
    if len(joints) != len(names):
        raise ValueError(f"it has {len(joints)} joints, but the action has {len(names)} values")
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
    """Read deploy.yaml's observation terms. A term with a history holds its own past values, oldest first."""
    terms = dict(deploy["observations"])
    if terms.pop("use_gym_history", False):
        raise ValueError("use_gym_history interleaves them")
    lengths = [max(int(term.get("history_length") or 1), 1) for term in terms.values()]
    sizes = [len(term["scale"]) * length for term, length in zip(terms.values(), lengths, strict=True)]
    parts = []
    for part, term, length in zip(_in_order(list(terms), sizes, takes), terms.values(), lengths, strict=True):
        scale = tuple(map(float, term["scale"])) * length
        name = f"{part.name} (the last {length}, oldest first)" if length > 1 else part.name
        parts.append(replace(part, name=name, scale=() if set(scale) == {1} else scale))
        if term.get("clip"):
            job.warnings.append(
                f"deploy.yaml clips {part.name[:80]} to {str(term['clip'])[:80]}. Do so before scaling."
            )
    return parts
