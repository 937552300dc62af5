"""Delay lines, writes to the model and wrong hooks in a MujocoTask, and the control period of any environment."""

from types import SimpleNamespace

import gymnasium
import mujoco
import numpy as np
import pytest
from gymnasium.envs.classic_control import PendulumEnv
from gymnasium.wrappers import MaxAndSkipObservation

import longrein
from longrein import InputError
from longrein.robots import Go1Walk
from longrein_training.envs.control_period import step_seconds
from longrein_training.envs.interface import EnvRequest
from longrein_training.envs.kinds import make_env, prepare_env
from trainers import settings

ARM = """
<mujoco>
  <option timestep="0.005" gravity="0 0 0" integrator="implicitfast"/>
  <asset><hfield name="ground" nrow="200" ncol="200" size="1 1 1 1"/></asset>
  <worldbody><body name="arm"><joint name="j"/><geom size="0.1" mass="1"/></body></worldbody>
  <actuator><position joint="j" kp="30" kv="0.5" nsample="6" delay="0.02"/></actuator>
  <sensor><jointpos joint="j" nsample="6" delay="0.02"/></sensor>
  <keyframe><key qpos="-1.8"/></keyframe>
</mujoco>"""


class Arm(longrein.MujocoTask):
    frame_skip, max_steps = 2, 4

    def __init__(self):
        self.model = mujoco.MjModel.from_xml_string(ARM)

    def reset(self, sim, ids, rng):
        sim.qpos[ids] = -1.8

    def observe(self, sim):
        return np.hstack([sim.qpos, sim.qvel, sim.sensordata])

    def reward(self, sim, action):
        return np.zeros(sim.nsim)


def arm(**members):
    return type("Mine", (Arm,), members)


def source(maker):
    return prepare_env(EnvRequest(settings("env=mine num_envs=2"), maker=maker))


def reset_to(angle, ctrl):
    def reset(self, sim, ids, rng):
        sim.qpos[ids], sim.ctrl[ids] = angle, ctrl

    return reset


def step_in_control(self, sim, action):
    sim.ctrl[:] = action
    sim.step(nstep=6)


@pytest.mark.parametrize(
    "members",
    [{}, {"control": step_in_control}, {"reset": lambda self, sim, ids, rng: sim.reset(ids, keyframe=0)}],
)
def test_a_delayed_servo_holds_its_place_and_a_delayed_sensor_shows_it(members):
    envs, resumed = (source(arm(**members)).open(0) for _ in range(2))
    seen = [envs.reset()]
    resumed.reset()
    resumed.restore(envs.save(), 0)
    seen += [one.step(np.full((2, 1), -1.8)).obs for one in (envs, resumed) for _ in range(6)]
    assert envs.step(np.full((2, 1), np.nan)).diverged or envs.step(np.zeros((2, 1))).done.all()
    seen += [envs.step(np.full((2, 1), -1.8)).obs for _ in range(2)]
    env = make_env("mine", {}, maker=arm(**members))
    seen += [[env.reset(seed=0)[0], env.step(np.array([-1.8]))[0]]]
    np.testing.assert_allclose(seen, np.broadcast_to([-1.8, 0, -1.8], np.shape(seen)), atol=1e-6)


@pytest.mark.parametrize("angle", [-1.8, 0.0])
def test_the_resets_ctrl_holds_until_the_first_action_has_passed_the_delay(angle):
    env = make_env("mine", {}, maker=arm(reset=reset_to(angle, angle)))
    env.reset(seed=0)
    speeds = [env.step(np.ones(1))[0][1] for _ in range(3)]
    assert speeds[:2] == pytest.approx([0, 0])
    assert speeds[2] > 1


def test_only_the_first_action_fills_a_delay_line():
    env = make_env("mine", {}, maker=Arm)
    env.reset(seed=0)
    speeds = [env.step(np.array([target]))[0][1] for target in (-1.8, 1, 1, 1)]
    assert speeds[:3] == pytest.approx([0, 0, 0])
    assert speeds[3] > 1


def test_a_delay_does_not_jerk_the_go1s_legs():
    def speeds(delay):
        env = make_env("mine", {"delay": delay}, maker=Go1Walk)
        env.reset(seed=0)
        return env.step(np.zeros(12))[0]["joint_speeds"]

    np.testing.assert_allclose(speeds(0.04), speeds(0))


WRITES = {
    "model.opt.gravity[2] = -3": r'sim.expand\("opt.gravity"\)',
    "model.opt.timestep = 0.001": r'sim.expand\("opt.timestep"\)',
    "model.body('arm').mass = 2": r'sim.expand\("body_mass"\)',
    "model.hfield_data[77] = 0.5": "hfield_data.*build every variant",
    "task.model = model.__copy__()": "replaces self.model",
}


@pytest.mark.parametrize(("write", "way"), WRITES.items())
@pytest.mark.parametrize("hook", ["reset", "after_step"])
def test_a_write_to_the_model_is_refused_with_the_way_to_do_it(hook, write, way):
    def writing(start):
        def write_late(task, sim, *_):
            if sim.steps >= start:
                exec(write, {"task": task, "model": task.model})

        return arm(**{hook: write_late})

    with pytest.raises(InputError, match=way):
        source(writing(0))
    envs = source(writing(10)).open(0)
    envs.reset()
    with pytest.raises(InputError, match=way):
        for _ in range(50):
            envs.step(np.zeros((2, 1)))


def test_gravity_changes_in_the_way_that_the_refusal_names():
    def reset(self, sim, ids, rng):
        sim.expand("opt.gravity")[ids, 2] = -3

    env = make_env("mine", {}, maker=arm(reset=reset))
    env.reset(seed=0)
    assert env.model.opt.gravity[2] == -3


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"after_step": lambda self, sim, action: None}, r"must be the method after_step\(self, sim\)"),
        ({"metrics": lambda self: {}}, r"must be the method metrics\(self, sim\)"),
        ({"metrics": {"a": 1}}, r"must be the method metrics\(self, sim\)"),
        ({"reset": lambda self, sim, ids: None}, r"reset\(self, sim, ids, rng\)"),
        ({"terminated": lambda self, sim, action: None}, r"terminated\(self, sim\)"),
        ({"metrics": lambda self, sim: [1]}, "must give a dict.*gave a list"),
        ({"metrics": lambda self, sim: {"a": sim.qpos}}, r"metrics\(self, sim\).*'a' has shape \(3, 1\)"),
        ({"metrics": lambda self, sim: {"a": "text"}}, "'a' has shape"),
        ({"control": lambda self, sim, action: 2 * action}, "must write to sim.ctrl"),
        ({"persistent": True}, "persistent must be a dict of names and shapes"),
        ({"memory": {"goal": 3}}, "memory must be a dict of names and shapes"),
        ({"noise": 0.1}, "noise must be a dict"),
        ({"frame_skip": 0.02 / 0.005}, "frame_skip must be a whole number"),
        ({"afterstep": lambda self, sim: None}, r"afterstep is never used. Did you mean after_step\(self, sim\)"),
        ({"is_terminated": lambda self, sim: None}, r"Did you mean terminated\(self, sim\)"),
        ({"reward_weight": {}}, "Did you mean reward_weights"),
    ],
)
def test_a_wrong_hook_is_refused_with_the_right_one(members, message):
    with pytest.raises(InputError, match=message):
        source(arm(**members))


def test_a_helper_may_have_a_name_like_a_hooks():
    helpers = {"metric": lambda self, sim: sim.time, "reward_x": lambda self, sim: 0, "yaw_reward": lambda self, sim: 0}
    assert source(arm(**helpers, terminated=lambda self, sim: self.metric(sim) > 1)).spec.warnings == ()


class Twice(PendulumEnv):
    def step(self, action):
        super().step(action)
        return super().step(action)


class HoldsARobot(PendulumEnv):
    """Its `dt` is not the time of a step."""

    def __init__(self):
        super().__init__()
        model = mujoco.MjModel.from_xml_string(ARM)
        self.robot = SimpleNamespace(model=model, mj_data=mujoco.MjData(model))

    def step(self, action):
        mujoco.mj_step(self.robot.model, self.robot.mj_data, 4)
        return super().step(action)


class Jittery(gymnasium.Wrapper):
    def step(self, action):
        return [self.env.step(action) for _ in range(self.np_random.integers(1, 4))][-1]


@pytest.mark.parametrize(
    ("maker", "period"),
    [
        (lambda: MaxAndSkipObservation(gymnasium.make("Hopper-v5"), 4), 0.032),
        (lambda: MaxAndSkipObservation(gymnasium.make("CartPole-v1"), 3), 0.06),
        (Twice, 0.1),
        (HoldsARobot, 0.02),
        (arm(control=step_in_control), 0.04),
        (Arm, 0.01),
    ],
)
def test_the_control_period_is_the_time_that_a_step_really_takes(maker, period):
    assert source(maker).spec.control_period == period
    assert step_seconds(make_env("mine", {}, maker=maker)) == period


def random_timestep(self, sim, ids, rng):
    sim.expand("opt.timestep")[ids] = rng.uniform(0.002, 0.005, len(ids))


@pytest.mark.parametrize("maker", [lambda: Jittery(PendulumEnv()), arm(reset=random_timestep)])
def test_a_step_of_varying_length_has_no_control_period(maker):
    assert source(maker).spec.control_period is None
