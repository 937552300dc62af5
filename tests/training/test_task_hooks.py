"""The hooks `truncated`, `end_episodes` and `substep`, and an action space that the constructor sets."""

import mujoco
import numpy as np
import pytest
from gymnasium.spaces import Box

import longrein
from longrein_training.configure.resolve import validate
from longrein_training.envs.interface import EnvRequest
from longrein_training.envs.kinds import make_env, prepare_env

XML = """<mujoco><option timestep="0.01"/><worldbody>
  <body><joint name="x" type="slide" axis="1 0 0"/><geom size="0.1" mass="1"/></body>
</worldbody><actuator><motor joint="x"/></actuator></mujoco>"""


class Track(longrein.MujocoTask):
    """The action is a speed, and the track ends at 0.25."""

    frame_skip, max_steps = 10, 4

    def __init__(self):
        self.model = mujoco.MjModel.from_xml_string(XML)
        self.action_space, self.persistent = Box(-2, 2, (1,)), {"last_place": (), "ends": ()}

    def reset(self, sim, ids, rng):
        pass

    def control(self, sim, action):
        sim.qvel[:] = action

    def observe(self, sim):
        return np.column_stack([sim.qpos, sim.persistent["last_place"], sim.persistent["ends"]])

    def reward(self, sim, action):
        return sim.qpos[:, 0]

    def truncated(self, sim):
        return sim.qpos[:, 0] > 0.25

    def end_episodes(self, sim, ids):
        sim.persistent["last_place"][ids] = sim.qpos[ids, 0]
        sim.persistent["ends"][ids] += 1


def opened(task, count):
    envs = prepare_env(EnvRequest(validate({"env": "own:Task", "num_envs": count}), maker=task)).open(0)
    envs.reset()
    return envs


def test_a_truncated_episode_ends_without_terminating_and_keeps_its_last_observation():
    envs = opened(Track, 2)
    *_, step = (envs.step(np.array([[1.0], [0.5]])) for _ in range(3))
    assert (step.done.tolist(), step.terminated.tolist()) == ([True, False], [False, False])
    np.testing.assert_allclose(step.next_obs, [[0.3, 0, 0], [0.15, 0, 0]], atol=1e-6)
    np.testing.assert_allclose(step.obs, [[0, 0.3, 1], [0.15, 0, 0]], atol=1e-6)


def test_end_episodes_sees_a_time_limit_but_no_episode_that_diverged():
    envs = opened(Track, 2)
    *_, step = (envs.step(np.array([[0.5], [speed]])) for speed in (0, 0, 0, np.nan))
    assert list(step.diverged) == [1]
    np.testing.assert_allclose(step.obs, [[0, 0.2, 1], [0, 0, 0]], atol=1e-6)


def test_one_simulation_has_the_same_ends():
    env = make_env("own:Task", {}, maker=Track)
    assert env.action_space == Box(-2, 2, (1,))
    env.reset(seed=0)
    assert [env.step(np.ones(1))[2:4] for _ in range(3)] == [(False, False), (False, False), (False, True)]
    np.testing.assert_allclose(env.reset()[0], [0, 0.3, 1], atol=1e-6)
    np.testing.assert_allclose(env.reset()[0], [0, 0.3, 1], atol=1e-6)


def test_substep_runs_before_each_physics_step_on_fresh_values():
    class Braked(Track):
        def substep(self, sim):
            sim.ctrl[:] = -10 * sim.qvel - 50 * sim.xpos[:, 1, :1]

    env = make_env("own:Task", {}, maker=Braked)
    env.reset(seed=0)
    place, earlier, speed = 0, 0, 1
    for _ in range(10):
        speed += 0.01 * (-10 * speed - 50 * earlier)  # A derived field is one physics step behind.
        place, earlier = place + 0.01 * speed, place
    assert env.step(np.ones(1))[0][0] == pytest.approx(place, abs=1e-9)
    assert env.dt == pytest.approx(0.1)
