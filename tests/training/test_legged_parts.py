"""Joints, Feet and Terrain, each in a task of its own making."""

import mujoco
import numpy as np
import pytest

import longrein
from longrein.robots import Feet, Joints, Terrain
from longrein_training.envs.kinds import make_env
from longrein_training.envs.mujoco.runner import TaskRunner
from longrein_training.envs.robot import describe_robot

ARM = """<mujoco><option gravity="0 0 0" integrator="implicitfast"/><worldbody>
  <body><joint name="shoulder" armature="1"/><geom size=".1"/>
    <frame pos="0 .2 0" euler="10 20 30"><body pos=".3 0 0" euler="0 40 0">
      <joint name="elbow" pos=".1 0 0" armature="1"/><geom size=".05"/>
      <body name="hand" pos=".3 0 0"><joint name="wrist" armature="1"/><geom size=".05"/></body>
    </body></frame>
  </body></worldbody>
  <actuator>
    <motor joint="wrist" gear="-2" ctrlrange="-3 2"/><position joint="elbow"/><velocity joint="elbow"/>
    <position joint="shoulder" ctrlrange="-1 0.6"/>
  </actuator></mujoco>"""
BALL = """<mujoco><worldbody>
  <body name="ball"><freejoint/><geom name="skin" size=".02" mass="2"/></body>
</worldbody></mujoco>"""


class Arm(longrein.MujocoTask):
    def __init__(self, welded=(), **arguments):
        spec = mujoco.MjSpec.from_string(ARM)
        usual = {"kp": {".*": 20, "wrist": 30}, "kd": 0.5, "pose": {"shoulder|elbow": 0.4}}
        self.joints = Joints(spec, ["wrist", "sh.*"], **usual | arguments)
        self.joints.weld(spec, welded)
        self.model, self.action_space = spec.compile(), self.joints.action_space

    def reset(self, sim, ids, rng):
        self.joints.reset(sim, ids)

    def control(self, sim, action):
        self.joints.control(sim, action)

    def observe(self, sim):
        return self.joints.angles(sim)

    def reward(self, sim, action):
        return sim.time


class Ball(Arm):
    def __init__(self, kind="flat", boxes=False):
        spec = mujoco.MjSpec.from_string(BALL)
        self.terrain, self.feet = Terrain(spec, kind, boxes=boxes), Feet(spec, ["skin"], {"ball": [0, 0, 1]}, True)
        self.model = spec.compile()

    def reset(self, sim, ids, rng):
        sim.qpos[ids, 2] = 0.02 + self.terrain.spawn(sim, ids, rng, np.linspace(0, 1, len(ids)))

    def control(self, sim, action):
        pass


def started(task, count=1):
    runner = TaskRunner(task, count, 1)
    runner.start_episodes(np.arange(count), np.random.default_rng(0))
    return runner


def test_the_declared_servos_give_mujocos_own_forces_held_ones_too():
    env = make_env("own:Arm", {"motor_ids": {"wrist": 7}}, maker=Arm)
    robot = describe_robot(env).robot
    (shoulder, wrist), (elbow,) = robot.actuators, robot.held
    assert (shoulder.target_range, wrist.force_range, wrist.motor_id, elbow.motor_id) == ((-1, 0.6), (-4, 6), 7, None)
    env.reset(seed=0)
    for action in np.random.default_rng(0).uniform(-1, 1, (20, 2)):
        env.step(action)
        for servo, value in zip((shoulder, wrist, elbow), (*action, 0), strict=True):
            joint, target = (
                env.data.joint(servo.joint),
                np.clip(servo.offset + servo.scale * value, *servo.target_range),
            )
            force = servo.stiffness * (target - joint.qpos) - servo.damping * joint.qvel
            np.testing.assert_allclose(np.clip(force, *servo.force_range), joint.qfrc_actuator, atol=1e-9)


def test_a_task_that_changes_the_action_on_its_way_is_described_by_what_it_does():
    class Halved(Arm):
        def control(self, sim, action):
            self.joints.control(sim, action / 2)

    assert describe_robot(make_env("own:Arm", {}, maker=Halved)).robot.actuators[1].scale == 0.25


def test_a_welded_joint_stays_at_its_pose():
    free, welded = started(Arm()).sim, started(Arm(["elbow"])).sim
    assert (free.model.nv, welded.model.nv) == (3, 2)
    np.testing.assert_allclose(welded.xpos, free.xpos, atol=1e-12)
    np.testing.assert_allclose(welded.xmat, free.xmat, atol=1e-12)


@pytest.mark.parametrize(("speed", "torque"), [(0, 2), (5, 1), (-5, 2), (11, 0)])
def test_a_motor_loses_torque_as_it_speeds_up(speed, torque):
    task = Arm(kd=0, max_torque={"wrist": 2}, max_speed={"wrist": 10})
    runner = started(task)
    runner.sim.qvel[:, 2] = speed
    task.joints.torques(runner.sim)
    runner.advance(np.ones((1, 2)))
    assert task.joints.torques(runner.sim)[0, 1] == pytest.approx(torque, abs=1e-4)


def test_feet_carry_the_weight_as_geoms_and_as_bodies():
    task = Ball()
    sim = started(task).sim
    sim.step(nstep=300)
    assert task.feet.contact(sim).all()
    np.testing.assert_allclose(task.feet.force(sim), [[[0, 0, 2 * 9.81]] * 2], atol=1e-3)
    np.testing.assert_allclose(task.feet.position(sim)[0, :, 2], [0.02, 1.02], atol=1e-3)


@pytest.mark.parametrize(("kind", "boxes"), [("rough", False), ({"blocks": 0.1}, True), ({"stairs_up": 0.1}, True)])
def test_the_terrains_heights_are_where_rays_meet_the_simulated_ground(kind, boxes):
    task, count = Ball(kind, boxes), 30 if kind == "rough" else 1
    sim = started(task, count).sim
    points = np.full((count, 40, 3), 5.0)
    points[..., :2] = 0.06 * np.random.default_rng(0).integers(-60, 60, (count, 40, 2)) + 1e-6
    distance, _ = sim.ray(points, np.zeros_like(points) - [0, 0, 1], bodyexclude=1)
    heights = task.terrain.height(sim, points)
    np.testing.assert_allclose(heights, 5 - distance, atol=1e-4)
    assert np.ptp(heights) > 0.05


def test_the_scan_turns_with_the_heading():
    task = Ball({"slope_up": 45})
    sim, turned = started(task).sim, np.array([[1, 0, 0, 1]]) / np.sqrt(2)
    scan = task.terrain.scan(sim, np.array([[2.0, 0, 3]]), turned)[0]  # The slope rises to its right.
    np.testing.assert_allclose(scan - scan[0, 0], np.tile(0.15 * np.arange(5), (7, 1)), atol=0.07)
