"""A user's own robot on batched MuJoCo."""

from pathlib import Path

import mujoco
import numpy as np
import pytest

import longrein
from longrein_base.errors import InputError
from longrein_training.envs.kinds import make_env
from longrein_training.envs.mujoco.runner import TaskRunner
from trainers import source_of


@pytest.fixture(autouse=True)
def in_examples(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")


def test_randomised_fields_and_memory_are_restored_bit_for_bit():
    first, second = (source_of("get_up:GetUp", {}, 4, threads).open(1) for threads in (2, 1))
    actions = np.random.default_rng(0).uniform(-1, 1, (230, 4, 12)).astype(np.float32)
    first.reset()
    masses = first.sim.expand("body_mass")[:, 1].copy()
    for action in actions[:120]:
        first.step(action)
    assert len({*masses, *first.sim.expand("body_mass")[:, 1]}) == 8
    second.reset()
    second.restore(first.save(), first.sim.steps)
    for action in actions[120:]:
        for expected, found in zip(first.step(action), second.step(action), strict=True):
            np.testing.assert_array_equal(found, expected)


def test_the_task_is_a_gymnasium_environment_whose_gains_take_effect():
    def joints_after_a_push(kp):
        env = make_env("get_up:GetUp", {"kp": kp})
        env.reset(seed=0)
        observation, *_ = env.step(np.full(12, 0.1, np.float32))
        assert env.observation_space.contains(observation)
        assert (env.data.qpos[7:] == observation["joints"][:12]).all()
        assert [env.step(np.zeros(12))[3] for _ in range(99)] == [False] * 98 + [True]
        return observation["joints"]

    assert (joints_after_a_push(12) == joints_after_a_push(12)).all()
    assert (joints_after_a_push(12) != joints_after_a_push(1)).any()


class Ball(longrein.MujocoTask):
    def __init__(self, reads="qpos", whole=False):
        body = '<body pos="0 0 1"><joint name="j" type="slide"/><geom size="1"/></body>'
        xml = f'<mujoco><worldbody>{body}</worldbody><actuator><motor joint="j"/></actuator></mujoco>'
        self.model, self.reads, self.whole = mujoco.MjModel.from_xml_string(xml), reads, whole

    def reset(self, sim, ids, rng):
        pass

    def observe(self, sim):
        return getattr(sim, self.reads)

    def reward(self, sim, action):
        return action.sum(keepdims=True)[0] if self.whole else action[:, 0]


@pytest.fixture
def ball(monkeypatch):
    monkeypatch.setattr(longrein, "Ball", Ball, raising=False)
    return "longrein:Ball"


def test_a_derived_field_is_right_from_its_first_read(ball):
    assert source_of(ball, {"reads": "xpos"}, 2, 1).open(0).reset().tolist() == [[0, 0, 0, 0, 0, 1]] * 2


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"reads": "cfrc_ext"}, "contact_forces = True"),
        ({"reads": "subtree_linvel"}, "Add a sensor"),
        ({"reads": "qposs"}, "in observe"),
        ({"whole": True}, r"reward\(\) gave shape \(1,\)"),
    ],
)
def test_a_tasks_mistake_is_named(ball, kwargs, message):
    with pytest.raises(InputError, match=message):
        source_of(ball, kwargs, 2, 1)


def test_a_push_shows_in_the_forces_of_a_body_that_touches_nothing():
    task = Ball()
    task.contact_forces = True
    runner = TaskRunner(task, 3, 1)
    runner.sim.xfrc_applied[1, 1, 0] = 5
    runner.advance(np.zeros((3, 1)))
    assert runner.sim.cfrc_ext[:, 1, 3].tolist() == [0, 5, 0]
