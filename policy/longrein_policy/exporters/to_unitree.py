"""Export a policy as the folder that Unitree's controller runs: params/deploy.yaml and exported/policy.onnx."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import yaml

from longrein_base.errors import InputError
from longrein_base.storage import Location
from longrein_policy.exporters.signature import CONTROLLER_KEY, METADATA_KEY, check_export, metadata
from longrein_policy.exporters.to_onnx import Builder, guarded_action, network, serialized, session_for
from longrein_policy.exporters.unitree_layout import Layout, layout_of, rest_position, trial_episode, with_motors
from longrein_policy.file import MAX_BYTES, version_of
from longrein_policy.policy import Policy, Probes
from longrein_policy.probes import episode_actions, verify

_MARK = "# Exported by Longrein"


def write_folder(policy: Policy, folder: Location, motors: Sequence[str] | None) -> Policy:
    """Write the folder, and return the policy with its motors' numbers."""
    settings, graph = folder / "params" / "deploy.yaml", folder / "exported" / "policy.onnx"
    verify(policy)
    policy = with_motors(policy, motors)
    layout = layout_of(policy)
    for file, mark in ((settings, _MARK), (graph, CONTROLLER_KEY)):
        if file.exists() and mark.encode() not in file.read_bytes(limit=MAX_BYTES):
            raise InputError(f"{file} is not one of Longrein's exports, and would be lost. Choose another folder.")
    data, text = _graph(policy, layout), _settings(policy, layout)
    if settings.exists():
        settings.remove()  # If the export is interrupted, the controller must not find old gains beside a new graph.
    graph.write_bytes(data)
    settings.write_bytes(text.encode())
    return policy


def _settings(policy: Policy, layout: Layout) -> str:
    """Write deploy.yaml. It lists the gains by motor, and all else in the order of the layout's joints."""
    joints, by_motor = layout.joints, {joint.motor_id: joint for joint in layout.joints}
    motors = [by_motor.get(number) for number in range(1 + max(number or 0 for number in by_motor))]
    ranges = [list(joint.target_range) for joint in joints]
    settings: dict[str, Any] = {
        "joint_ids_map": [joint.motor_id for joint in joints],
        "step_dt": float(policy.control_period or 0),
        "stiffness": [joint.stiffness if joint else 0.0 for joint in motors],
        "damping": [joint.damping if joint else 0.0 for joint in motors],
        "default_joint_pos": [rest_position(joint) for joint in joints],
    }
    if command := layout.terms.get("velocity_commands"):
        limits = dict(zip(("lin_vel_x", "lin_vel_y", "ang_vel_z"), map(list, command.ranges), strict=True))
        settings["commands"] = {"base_velocity": {"ranges": limits}}
    # The controller sends one action to every joint of the map, so a held joint is one whose scale is 0.
    action = {
        "clip": ranges if np.isfinite(ranges).any() else None,
        "joint_names": [joint.joint for joint in joints],
        "scale": [joint.scale for joint in joints],
        "offset": [joint.offset for joint in joints],
        "joint_ids": None,
    }
    settings["actions"] = {"JointPositionAction": action}
    settings["observations"] = {
        name: {
            "params": {"period": term.period} if name == "gait_phase" else {},
            "clip": None,
            "scale": [1.0] * term.size,
            "history_length": policy.history,
        }
        for name, term in layout.terms.items()
    }
    title = f"{_MARK}, for the policy {version_of(policy)}. The graph depends on the order of the joints and the terms."
    return f"{title}\n{yaml.safe_dump(settings, default_flow_style=None, sort_keys=False, width=120)}"


def _graph(policy: Policy, layout: Layout) -> bytes:
    """Build the graph from the controller's buffer to one action for each joint, and check it.

    Before the network it has no Sub, Div or Gemm, whose constants the importer takes for the policy's own.
    """
    g, places, actions = Builder(), layout.places(policy.history), math.prod(policy.head.shape)
    x = g("Add", g("Mul", g("Gather", "obs", places[:, layout.columns], axis=1), layout.scale), layout.offset)
    if layout.threshold.any():
        length = g("ReduceL2", g("Gather", "obs", layout.command(places), axis=1), axes=[2])
        x = g("Where", g("Less", length, layout.threshold), 0.0, x)
    y, _ = network(g, policy, g("Reshape", x, [1, -1]), "")
    action, _ = guarded_action(g, policy, y, ["obs"], [])
    held = np.zeros((1, len(layout.joints) - actions), np.float32)
    g("Concat", g.cast(action, np.float32), *([held] if held.size else []), axis=1, output="actions")
    sizes = {"obs": places.size}, {"actions": len(layout.joints)}
    ends = ({name: np.zeros((1, size), np.float32) for name, size in end.items()} for end in sizes)
    data = serialized(g, *ends, batch=1, properties={METADATA_KEY: metadata(policy), CONTROLLER_KEY: "unitree"})

    session = session_for(data)
    observations, buffers = trial_episode(policy, layout)
    given = np.array([session.run(None, {"obs": buffer[None]})[0][0, :actions] for buffer in buffers])
    expected = replace(policy, probes=Probes(observations, episode_actions(policy, observations)))
    check_export(expected, given.reshape(-1, *policy.head.shape), "ONNX Runtime")
    return data
