"""The folder for Unitree's controller. tests/systems runs it in Unitree's own code."""

from dataclasses import replace

import numpy as np
import pytest
import yaml

import longrein
from longrein import InputError
from longrein_policy.file import to_bytes
from longrein_policy.heads import BoxHead
from longrein_policy.inputs import Input
from longrein_policy.probes import episode_actions
from longrein_policy.robot import Actuator, Part, Robot, lay_out
from policies import random_policy

onnxruntime = pytest.importorskip("onnxruntime")
HIP = Actuator("hip", "position", 0.25, 0.5, -1, 2, stiffness=30, damping=1, default_position=0.5)
KNEE = Actuator("knee", "position", 0.5, -1, stiffness=40, damping=2)
NECK = Actuator("neck", "position", 0, 0.25, stiffness=5, damping=0.5)
PARTS = [
    Part("clock", 0, 2, measures="clock", period=0.8, zero_below=0.1),
    Part("angles", 0, 2, [2, 3], "joint_position", ["neck", "hip"], [0, 0.25]),
    Part("command", 0, 3, measures="command", ranges=[(-0.5, 1), (-0.25, 0.25), (-1, 1)]),
    Part("last", 0, 2, measures="last_action"),
]
MOTORS = "knee,-,neck,hip"


@pytest.fixture
def export(tmp_path):
    def exported(parts=PARTS, actuators=(HIP, KNEE), motors=MOTORS, **facts):
        inputs = tuple(Input((part.size,), (part.name,)) for part in parts)
        robot, head = Robot(actuators, lay_out(inputs, parts), [NECK]), BoxHead("clip", [-9, -9], [9, 9])
        policy = random_policy(inputs, (8,), head, history=2, **{"robot": robot, "control_period": 0.02, **facts})
        (tmp_path / "source").write_bytes(to_bytes(policy))
        longrein.export(tmp_path / "source", unitree=tmp_path / "folder", motors=motors)
        return policy

    return exported


def test_deploy_yaml_lists_gains_by_motor_and_holds_the_other_joints(export, tmp_path):
    export()
    deploy = yaml.safe_load((tmp_path / "folder/params/deploy.yaml").read_text())
    assert (deploy["joint_ids_map"], deploy["stiffness"], deploy["damping"]) == (
        [3, 0, 2],
        [40, 0, 5, 30],
        [2, 0, 0.5, 1],
    )
    action = deploy["actions"]["JointPositionAction"]
    assert (action["scale"], action["offset"], action["clip"][0]) == ([0.25, 0.5, 0], [0.5, -1, 0.25], [-1, 2])
    assert deploy["commands"]["base_velocity"]["ranges"]["lin_vel_y"] == [-0.25, 0.25]
    assert list(deploy["observations"]) == ["gait_phase", "joint_pos_rel", "velocity_commands", "last_action"]
    assert (deploy["step_dt"], deploy["observations"]["gait_phase"]["params"]) == (0.02, {"period": 0.8})


def test_the_graph_takes_the_controllers_buffers_term_by_term(export, tmp_path):
    policy = export()
    clock, command = np.array([[0.6, 0.8], [1, 0]]), np.array([[0.05, 0, 0.05], [0.5, 0.2, 0]])
    angles, last = np.array([[1, 2, 3], [0.1, 0.2, 0.3]]), np.array([[1, -1, 0], [0.5, 0.7, 0]])  # Hip, knee, neck.
    buffer = np.float32([np.concatenate([term.ravel() for term in (clock, angles - [0.5, -1, 0.25], command, last)])])
    seen = {"clock": clock * [[0], [1]], "angles": (angles[:, [2, 0]] - [0, 0.25]) * [2, 3]}
    expected = episode_actions(policy, seen | {"command": command, "last": last[:, :2]})[-1]
    session = onnxruntime.InferenceSession(tmp_path / "folder/exported/policy.onnx")
    np.testing.assert_allclose(session.run(None, {"obs": buffer})[0], [[*expected, 0]], atol=1e-5)
    assert np.isnan(session.run(None, {"obs": buffer * np.nan})[0][0, :2]).all()


def test_importing_the_folder_gives_the_same_actions_and_names_an_edited_gain(export, tmp_path, load):
    policy, file = export(), tmp_path / "folder/params/deploy.yaml"
    back, told = load(tmp_path / "folder")
    np.testing.assert_allclose(episode_actions(back, policy.probes.observations), policy.probes.actions, atol=1e-6)
    assert ([joint.motor_id for joint in back.robot.actuators], "Warning" in told) == ([3, 0], False)
    file.write_text(file.read_text().replace("[40.0,", "[60.0,"))
    assert "knee 60 against 40" in load(tmp_path / "folder")[1]


def test_only_our_own_files_are_replaced(export, tmp_path):
    export()
    export(motors="hip,knee,neck")
    (tmp_path / "folder/params/deploy.yaml").write_text("step_dt: 0.02")
    with pytest.raises(InputError, match="would be lost"):
        export()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"memory": "gru"}, "it is recurrent"),
        ({"parts": [*PARTS, Part("height scan", 0, 4)]}, "cannot supply 'height scan'"),
        ({"parts": [*PARTS, replace(PARTS[0], name="slow", period=2)]}, "one clock, but 'clock' and 'slow' differ"),
        ({"parts": [replace(PARTS[1], joints=["toe", "hip"])]}, "'toe', which has no motor"),
        ({"robot": None, "origin": {"no_robot": "It has a tendon."}}, "It has a tendon"),
        ({"actuators": (HIP, replace(KNEE, control="force"))}, "'knee' has force control"),
        ({"actuators": (HIP, replace(KNEE, damping=0, joint_damping=2))}, "its motor would get none"),
        ({"motors": None}, "Give --motors(.|\n)*hip, knee, neck"),
        ({"motors": "hip,knee"}, "must name neck once"),
        ({"motors": "hip,knee,nek"}, "Did you mean 'neck'"),
        ({"motors": "-," * 33 + "hip,knee,neck"}, "numbered below 35"),
        ({"actuators": (replace(HIP, motor_id=1), KNEE)}, "makes hip motor 3, but its task says 1"),
    ],
)
def test_what_the_controller_cannot_run_is_refused_by_name(change, message, export, tmp_path):
    with pytest.raises(InputError, match=message):
        export(**change)
    assert not (tmp_path / "folder").exists()
