"""The robot in a trained policy's file says what the simulator really does with each action."""

import gymnasium
import mujoco
import numpy as np
import pytest

import longrein
from longrein_training.configure.resolve import validate
from longrein_training.envs.interface import EnvRequest
from longrein_training.envs.kinds import make_env, prepare_env
from trainers import source_of, trainer

XML = """
<mujoco>
  <worldbody>
    <body><joint name="hip" damping=".1" actuatorfrcrange="-9 9"/><geom size=".1" pos=".3 0 0" mass="30"/></body>
    <body pos="0 1 0"><joint name="knee"/><geom size=".1" pos=".3 0 0" mass="30"/></body>
    <body pos="0 2 0"><joint name="wheel"/><geom size=".1" pos=".3 0 0" mass="30"/></body>
  </worldbody>
  <actuator>
    <position joint="hip" kp="35" kv=".5" ctrlrange="-1 1.1"/>
    <position joint="knee" kp="5" kv=".25" gear="-2" forcerange="-8 8"/>
    <velocity joint="wheel" kv="3"/>
  </actuator>
</mujoco>
"""
POSE, SCALES = np.array([0.9, -1.8, 0]), np.array([0.25, 1 / 3, 2])


class Leg(longrein.MujocoTask):
    """Its actions are in another order than its actuators."""

    action_space, memory = gymnasium.spaces.Box(-1, 1, (3,)), {"last": (3,), "error": (3,)}

    def __init__(self):
        self.model = mujoco.MjModel.from_xml_string(XML)

    def reset(self, sim, ids, rng):
        sim.memory["error"][ids] = rng.uniform(-0.02, 0.02, (len(ids), 3))

    def control(self, sim, action):
        sim.ctrl[:] = self.targets(sim, POSE + SCALES * action[:, ::-1])

    def targets(self, sim, asked):
        return asked

    def observe(self, sim):
        return sim.qpos

    def reward(self, sim, action):
        return sim.qpos[:, 0]


class Clipped(Leg):
    def targets(self, sim, asked):
        return asked.clip(-1.9, 1.5)


class Delayed(Leg):
    def targets(self, sim, asked):
        earlier, sim.memory["last"][:] = sim.memory["last"].copy(), asked
        return earlier


class Randomised(Leg):
    least, most = 0.8, 1.2

    def reset(self, sim, ids, rng):
        factor = rng.uniform(self.least, self.most, (len(ids), 1, 1))
        sim.expand("actuator_gainprm")[ids] = factor * self.model.actuator_gainprm
        sim.expand("actuator_biasprm")[ids] = factor * self.model.actuator_biasprm


class Stiffer(Randomised):
    least, most = 3, 4


def robot(maker):
    return prepare_env(EnvRequest(validate({"env": "own:Task", "num_envs": 2}), maker=maker)).spec.robot


def forces(actuators, action, model, data):
    """What a controller would apply to each joint, from the description alone."""
    by_dof = np.zeros(model.nv)
    for one, value in zip(actuators, action, strict=True):
        joint, target = data.joint(one.joint), np.clip(one.offset + one.scale * value, *one.target_range)
        if one.control == "position":
            force = one.stiffness * (target - joint.qpos[0]) - one.damping * joint.qvel[0]
        else:
            force = one.damping * (target - joint.qvel[0]) if one.control == "velocity" else target
        by_dof[model.joint(one.joint).dofadr] = np.clip(force, *one.force_range)
    return by_dof


def assert_gives_mujocos_forces(actuators, env):
    env.reset(seed=0)
    env.action_space.seed(0)
    model, data = env.unwrapped.model, env.unwrapped.data
    for _ in range(30):
        env.step(action := env.action_space.sample())
        mujoco.mj_forward(model, data)
        np.testing.assert_allclose(forces(actuators, action, model, data), data.qfrc_actuator, atol=1e-4)


@pytest.mark.parametrize("task", [Leg, Clipped])
def test_a_tasks_description_gives_mujocos_own_forces(task):
    assert_gives_mujocos_forces(robot(task).actuators, make_env("own:Task", {}, maker=task))


@pytest.mark.parametrize("name", ["Ant-v5", "Humanoid-v5", "Reacher-v5"])
def test_a_gymnasium_robots_description_gives_mujocos_own_forces(name):
    assert_gives_mujocos_forces(source_of(name, {}, 2, 1).spec.robot.actuators, make_env(name, {}))


def test_the_numbers_are_the_tasks_own_whatever_it_delays_or_randomises():
    wheel, knee, hip = robot(Leg).actuators
    assert (hip.joint, hip.scale, hip.offset, hip.target_range) == ("hip", 0.25, 0.9, (-1, 1.1))
    assert (hip.stiffness, hip.damping, hip.joint_damping, hip.force_limit) == (35, 0.5, 0.1, 9)
    assert (knee.scale, wheel.control) == (pytest.approx(-1 / 6, abs=1e-13), "velocity")
    assert robot(Delayed) == robot(Randomised) == robot(Leg)


def test_gains_that_the_task_replaces_are_left_out():
    hip = robot(Stiffer).actuators[2]
    assert (hip.scale, hip.stiffness, hip.damping, hip.force_limit) == (0.25, None, None, 9)


def filtered(sim, asked):
    sim.memory["last"][:] += (asked - sim.memory["last"]).clip(-0.9, 0.9)
    return sim.memory["last"]


@pytest.mark.parametrize(
    "targets",
    [
        lambda sim, asked: sim.qpos + asked,
        lambda sim, asked: np.tanh(asked),
        lambda sim, asked: asked + sim.memory["error"],
        lambda sim, asked: asked + np.roll(asked, 1, 1),
        lambda sim, asked: 0 * asked,
        filtered,
    ],
    ids=["relative", "curved", "random offset", "mixed", "unused", "rate-limited"],
)
def test_a_task_whose_targets_are_no_fixed_line_has_no_description(targets):
    assert robot(type("Other", (Leg,), {"targets": staticmethod(targets)})) is None


def test_the_trial_actions_touch_neither_the_task_nor_the_global_generators():
    class Counting(Leg):
        steps = 0

        def control(self, sim, action):
            self.steps += 1
            np.random.random()
            super().control(sim, action)

    task = Counting()
    np.random.seed(0)
    assert robot(lambda: task)
    assert task.steps == 0
    assert np.random.random() == np.random.RandomState(0).random()


def test_a_trained_policy_carries_its_robot():
    made = trainer("env=InvertedPendulum-v5 num_envs=2")
    (cart,) = made.policy().robot.actuators
    made.close()
    assert (cart.joint, cart.control, cart.scale, cart.target_range) == ("slider", "force", 100, (-300, 300))


def test_an_mjx_task_is_described_without_a_step():
    (ball,) = source_of("toy_physics:Slide", {}, 2, 1).spec.robot.actuators
    assert (ball.joint, ball.control, ball.scale, ball.offset) == ("x", "force", 10, 0)


def with_actuators(actuators, control=None, more=""):
    """Make a task with one action, which sets the first actuator's ctrl."""
    xml = XML[: XML.index("<actuator>")] + f"{more}<actuator>{actuators}</actuator></mujoco>"

    class Task(Leg):
        action_space = gymnasium.spaces.Box(-1, 1, (1,))

        def __init__(self):
            self.model = mujoco.MjModel.from_xml_string(xml.replace('name="wheel"', 'name="wheel" type="ball"'))

        def control(self, sim, action):
            sim.ctrl[:, :1] = control(sim, action) if control else action

    return Task


def test_a_position_and_a_velocity_actuator_on_one_joint_are_one_servo():
    task = with_actuators('<position joint="hip" kp="20"/><velocity joint="hip" kv="4"/>')
    (hip,) = robot(task).actuators
    assert (hip.stiffness, hip.damping, hip.force_limit) == (20, 4, 9)
    assert_gives_mujocos_forces([hip], make_env("own:Task", {}, maker=task))


def test_a_force_range_is_the_models_even_if_it_is_lopsided_or_varied():
    lopsided = with_actuators('<position joint="knee" kp="20" forcerange="-3 2"/>')
    assert_gives_mujocos_forces(robot(lopsided).actuators, make_env("own:Task", {}, maker=lopsided))

    class Varied(lopsided):
        def reset(self, sim, ids, rng):
            sim.expand("actuator_forcerange")[ids] = rng.uniform(0.1, 0.3) * self.model.actuator_forcerange

    assert robot(Varied).actuators[0].force_range == robot(lopsided).actuators[0].force_range == (-3, 2)


TENDON = '<tendon><fixed name="belt"><joint joint="hip" coef="1"/></fixed></tendon>'


@pytest.mark.parametrize(
    ("task", "reason"),
    [
        (with_actuators('<motor tendon="belt"/>', more=TENDON), "through a tendon"),
        (with_actuators('<motor joint="wheel"/>'), "a ball joint"),
        (with_actuators('<motor joint="hip"/>', lambda sim, action: action - sim.qpos[:, :1]), "computes torques"),
        (with_actuators('<position joint="hip" forcerange="-1 1"/><velocity joint="hip"/>'), "several actuators"),
    ],
)
def test_a_robot_without_a_description_has_a_reason(task, reason):
    spec = prepare_env(EnvRequest(validate({"env": "own:Task", "num_envs": 2}), maker=task)).spec
    assert spec.robot is None
    assert reason in spec.no_robot


def test_training_and_its_policy_give_the_reason(capsys):
    with longrein.Trainer({"env": with_actuators('<motor joint="wheel"/>'), "num_envs": 2}) as made:
        assert "a ball joint" in made.policy().origin["no_robot"]
    assert "a ball joint" in capsys.readouterr().err
