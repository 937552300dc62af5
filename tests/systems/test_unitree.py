"""Trained policies, exported with --unitree and run by Unitree's own headers, with MuJoCo as the robot."""

import os
import re
import subprocess
from pathlib import Path

import mujoco
import numpy as np
import pytest

import longrein

HERE, MUJOCO = Path(__file__).parent, Path(mujoco.__path__[0])
SHARED = HERE.parents[2] / "shared"
STEPS, SETTLING = 500, 100
pytestmark = pytest.mark.skipif(
    not (SHARED / "unitree-controller").is_dir(),
    reason="Unitree's controller and models are not beside the repository.",
)
GO2_MOTORS = [f"{leg}_{part}_joint" for leg in ("FR", "FL", "RR", "RL") for part in ("hip", "thigh", "calf")]


@pytest.fixture(scope="module")
def controller(tmp_path_factory):
    prefix = Path(os.environ.get("ONNXRUNTIME_ROOT", "/usr"))
    header = next((prefix / "include").glob("**/onnxruntime_cxx_api.h"), None)
    if not header or not all(Path("/usr/include", name).is_dir() for name in ("eigen3", "yaml-cpp", "spdlog")):
        pytest.fail(
            "These tests need: apt-get install g++ libeigen3-dev libyaml-cpp-dev libspdlog-dev, and "
            "micromamba create -p DIR -c conda-forge onnxruntime-cpp, with ONNXRUNTIME_ROOT=DIR",
            pytrace=False,
        )
    program = tmp_path_factory.mktemp("unitree") / "controller"
    includes = [f"-I{path}" for path in (SHARED / "unitree-controller/include", header.parent, MUJOCO / "include")]
    libraries = [next(MUJOCO.glob("libmujoco.*")), f"-L{prefix}/lib", "-lonnxruntime", "-lyaml-cpp", "-lfmt"]
    paths = f"-Wl,-rpath,{MUJOCO}:{prefix}/lib"
    subprocess.run(
        ["g++", "-std=c++17", *includes, HERE / "unitree_robot.cpp", *libraries, paths, "-o", program], check=True
    )
    return program


def robot_model(name, policy):
    """The maker's model on a floor, in the policy's pose, with torque motors in the order of their numbers."""
    spec = mujoco.MjSpec.from_file(str(SHARED / f"robots/{name}.xml"))
    spec.worldbody.add_geom(type=mujoco.mjtGeom.mjGEOM_PLANE, size=[0, 0, 1])
    joints = {joint.joint: joint for joint in (*policy.robot.actuators, *policy.robot.held)}
    if not spec.actuators:  # The G1's model has neither motors nor their inertia. Its joints are in the SDK's order.
        for joint in (joint for joint in spec.joints if joint.name in joints):
            armatures = policy.env_kwargs["armature"].items()
            joint.armature = [value for pattern, value in armatures if re.fullmatch(pattern, joint.name)][-1]
            motor = spec.add_actuator(target=joint.name, trntype=mujoco.mjtTrn.mjTRN_JOINT)
            motor.ctrlrange = joints[joint.name].force_range
    spec.add_key(name="start")
    model = spec.compile()
    data = mujoco.MjData(model)
    for joint in joints.values():
        data.joint(joint.joint).qpos = joint.offset
    mujoco.mj_forward(model, data)
    while data.ncon == 0 or 0 not in data.contact.geom1:  # Lower it until it touches the floor.
        data.qpos[2] -= 0.002
        mujoco.mj_forward(model, data)
    model.key_qpos[-1] = data.qpos
    return model


def observation(policy, model, qpos, qvel, command, last_action, phase):
    """What the policy's own description says that it must get."""
    rotation = np.zeros(9)
    mujoco.mju_quat2Mat(rotation, qpos[3:7])
    seen = {}
    for part in policy.robot.observation:
        joints = [model.joint(name) for name in part.joints]
        angle = 2 * np.pi * phase / (part.period or 1)
        measured = {
            "angular_velocity": qvel[3:6],
            "gravity": -rotation[6:],
            "command": command,
            "clock": np.array([np.sin(angle), np.cos(angle)]) * (np.linalg.norm(command) >= (part.zero_below or 0)),
            "joint_position": [qpos[joint.qposadr[0]] for joint in joints],
            "joint_velocity": [qvel[joint.dofadr[0]] for joint in joints],
            "last_action": last_action,
        }[part.measures]
        seen[part.name] = np.subtract(measured, part.offset or 0) * (part.scale or 1)
    return seen


def drive(name, command, controller, tmp_path):
    """The policy, the model and the motors' joints, then each step's qpos, qvel, actions and targets."""
    source = HERE.parent / f"fixtures/{name}-walk.safetensors"
    policy = longrein.load_policy(source)
    model = robot_model(name, policy)
    motors = [model.joint(joint).name for joint in model.actuator_trnid[:, 0]]
    assert name != "go2" or motors == GO2_MOTORS
    longrein.export(source, unitree=tmp_path / "folder", motors=motors)
    mujoco.mj_saveModel(model, str(tmp_path / "robot.mjb"))
    output = subprocess.check_output(
        [controller, tmp_path / "folder", tmp_path / "robot.mjb", *map(str, (STEPS, *command))]
    )
    rows = np.frombuffer(output).reshape(STEPS, -1)
    return policy, model, motors, *np.split(rows, np.cumsum([model.nq, model.nv, model.nu]), 1)


@pytest.mark.parametrize("command", [(0.3, 0.2, -0.5), (0, 0, 0)], ids=["curve", "stand"])
@pytest.mark.parametrize("name", ["go2", "g1"])
def test_the_controller_sends_the_policys_own_actions_to_the_right_motors(name, command, controller, tmp_path):
    policy, model, motors, qpos, qvel, actions, targets = drive(name, command, controller, tmp_path)
    driven = policy.robot.actuators
    actions = actions[:, : len(driven)]
    last_actions = np.vstack([np.zeros(len(driven)), actions])
    # The controller's reset fills the history and moves the clock, as one more step in the first state would.
    _, state = policy.step(
        observation(policy, model, qpos[0], qvel[0], command, last_actions[0], policy.control_period)
    )
    for step in range(STEPS):
        seconds = (step + 2) * policy.control_period
        action, state = policy.step(
            observation(policy, model, qpos[step], qvel[step], command, last_actions[step], seconds), state
        )
        np.testing.assert_allclose(actions[step], action, atol=2e-3)
    for index, joint in enumerate((*driven, *policy.robot.held)):
        expected = np.clip(joint.offset + joint.scale * actions[:, index % len(driven)], *joint.target_range)
        np.testing.assert_allclose(targets[:, motors.index(joint.joint)], expected, atol=1e-5)


@pytest.mark.parametrize("command", [(0.5, 0, 0), (0.3, 0.2, -0.5), (0, 0, 0)], ids=["ahead", "curve", "stand"])
@pytest.mark.parametrize("name", ["go2", "g1"])
def test_the_robot_walks_and_stands(name, command, controller, tmp_path):
    policy, _, _, qpos, qvel, _, _ = drive(name, command, controller, tmp_path)
    w, x, y, z = qpos[SETTLING:, 3:7].T
    heading = np.unwrap(np.arctan2(2 * (w * z + x * y), 1 - 2 * (y * y + z * z)))
    velocity = (qvel[SETTLING:, 0] + 1j * qvel[SETTLING:, 1]) * np.exp(-1j * heading)
    speeds = velocity.real.mean(), velocity.imag.mean(), np.diff(heading).mean() / policy.control_period
    print(f"{name} {command}: {np.round(speeds, 2)}")
    assert qpos[:, 2].min() > 0.75 * qpos[0, 2]
    np.testing.assert_allclose(speeds, command, atol=0.2)
