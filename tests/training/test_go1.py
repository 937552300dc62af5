"""`longrein.robots`."""

from pathlib import Path

import mujoco
import numpy as np
import pytest

from longrein.robots import Go1Walk, gravity_direction, to_local
from longrein_base.errors import InputError
from longrein_training.envs.kinds import make_env
from longrein_training.envs.mujoco.runner import TaskRunner
from trainers import source_of, trainer

GO1 = "longrein.robots:Go1Walk"
MENAGERIE = Path(__file__).parents[3] / "shared/menagerie/unitree_go1/scene.xml"
needs_menagerie = pytest.mark.skipif(not MENAGERIE.exists(), reason="Menagerie's Go1 is not beside the repository.")


def started(count=1, **kwargs):
    task = Go1Walk(**kwargs)
    runner = TaskRunner(task, count, 1)
    runner.dry_run()
    runner.start_episodes(np.arange(count), np.random.default_rng(0))
    return task, runner.sim, runner


def test_rotations_agree_with_mujocos():
    rng, matrix = np.random.default_rng(0), np.zeros(9)
    quaternions, vectors = rng.normal(size=(20, 4)), rng.normal(size=(20, 3))
    quaternions /= np.linalg.norm(quaternions, axis=1, keepdims=True)
    results = zip(quaternions, vectors, to_local(quaternions, vectors), gravity_direction(quaternions), strict=True)
    for quaternion, vector, local, down in results:
        mujoco.mju_quat2Mat(matrix, quaternion)
        np.testing.assert_allclose(local, matrix.reshape(3, 3).T @ vector, atol=1e-12)
        np.testing.assert_allclose(down, matrix.reshape(3, 3).T @ [0, 0, -1], atol=1e-12)


def test_feet_report_their_time_in_the_air_once_as_they_land():
    task, sim, runner = started()
    sim.qpos[:, 2] += 0.2
    air_time, landings = np.zeros((1, 4)), []
    for _ in range(13):
        runner.advance(np.zeros((1, 12)))
        landings.append(task.feet.update_air_time(sim, air_time, 0.02)[0])
    assert np.count_nonzero(landings, axis=0).tolist() == [1] * 4
    np.testing.assert_allclose(np.max(landings, axis=0), np.sqrt(2 * 0.21 / 9.81), atol=0.03)


@pytest.mark.parametrize("model", [None, pytest.param(str(MENAGERIE), marks=needs_menagerie)])
def test_it_stands_on_four_feet_with_no_action(model):
    task, sim, runner = started(model=model, command=[0, 0, 0], payload=0)
    for _ in range(75):
        _, terminated, metrics = runner.advance(np.zeros((1, 12)))
        assert not terminated.any()
    assert task.feet.contact(sim).all()
    assert metrics["tracking_error"] < 0.1
    assert task.model.body_subtreemass[task.trunk] == pytest.approx(12.74, abs=0.01)
    assert task.frame_skip * task.model.opt.timestep == pytest.approx(0.02)


def test_the_given_conditions_reach_the_physics():
    def knee(last_action, **kwargs):
        _, sim, runner = started(**{"delay": 0, "friction": 1, "payload": 0} | kwargs)
        for step in range(12):
            runner.advance(np.full((1, 12), last_action * (step == 11)))
        return sim.qpos[0, 9]

    assert knee(0.5) > knee(0) + 0.01
    assert knee(0.5, delay=0.04) == knee(0, delay=0.04)
    assert knee(0) not in (knee(0, friction=0.05), knee(0, payload=5))


def test_the_actor_gets_only_what_the_robot_can_measure():
    policy = trainer(f"env={GO1} num_envs=2").policy()
    names = {"clock", "command", "gravity", "gyro", "joint_angles", "joint_speeds", "last_action"}
    assert ({group.name for group in policy.inputs}, policy.history) == (names, 3)
    assert make_env(GO1, {"command": [1, 0, 0.5]}).reset(seed=0)[0]["command"].tolist() == [1, 0, 0.5]


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"command": [1]}, "forward, sideways, yaw"),
        ({"delay": 1}, "0 to 0.05"),
        ({"reward_weights": {"slp": 1}}, "slip"),
    ],
)
def test_bad_arguments_are_named(kwargs, message):
    with pytest.raises(InputError, match=message):
        source_of(GO1, kwargs, 2, 1)
