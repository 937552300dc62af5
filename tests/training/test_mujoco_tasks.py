"""Batched MuJoCo against Gymnasium's own environments."""

from pathlib import Path

import mujoco
import numpy as np
import pytest

from longrein_training.envs.kinds import make_env
from longrein_training.envs.mujoco.builtin import TASKS
from trainers import source_of

CHANGED = [
    ("Hopper-v5", {"healthy_z_range": [0.9, 2], "frame_skip": 2, "ctrl_cost_weight": 0.3, "healthy_reward": 2}),
    ("Walker2d-v5", {"terminate_when_unhealthy": False, "exclude_current_positions_from_observation": False}),
    ("Hopper-v5", {"terminate_when_unhealthy": False, "reset_noise_scale": 1.5}),  # It folds up and touches itself.
    ("Ant-v5", {"terminate_when_unhealthy": False, "reset_noise_scale": 1}),
    ("HalfCheetah-v5", {"forward_reward_weight": 3, "max_episode_steps": 70, "reset_noise_scale": 0.3}),
    ("Ant-v5", {"include_cfrc_ext_in_observation": False, "contact_force_range": [-9, 9], "main_body": "aux_1"}),
    ("Humanoid-v5", {"include_cvel_in_observation": False, "contact_cost_range": [0, 0.01]}),
    ("InvertedDoublePendulum-v5", {"healthy_reward": 3}),
]


@pytest.mark.parametrize(("name", "kwargs"), [(name, {}) for name in TASKS] + CHANGED)
def test_batched_mujoco_matches_gymnasium_step_for_step(name, kwargs):
    source = source_of(name, kwargs, 2, 2)
    assert "batched MuJoCo on" in source.spec.route
    ours, theirs = source.open(0), make_env(name, kwargs)
    theirs.action_space.seed(0)

    def start_from_our_state(obs):
        theirs.reset()
        mujoco.mj_resetData(theirs.unwrapped.model, theirs.unwrapped.data)
        theirs.unwrapped.set_state(ours.sim.qpos[1], ours.sim.qvel[1])
        np.testing.assert_array_equal(obs[1], theirs.unwrapped._get_obs().astype(np.float32))

    start_from_our_state(ours.reset())
    contacts = ends = 0
    for _ in range(300):
        actions = np.array([theirs.action_space.sample() for _ in range(2)])
        step = ours.step(actions)
        observation, reward, terminated, truncated, info = theirs.step(actions[1])
        metrics = {name: values[1] for name, values in ours._metrics.take().items()}
        assert metrics == pytest.approx({name: info[name] for name in metrics}, abs=1e-6)
        assert {name for name in info if name.startswith("reward_")} <= metrics.keys()
        np.testing.assert_array_equal(step.next_obs[1], observation.astype(np.float32))
        assert step.reward[1] == pytest.approx(reward, abs=1e-6)
        assert (step.terminated[1], step.done[1]) == (terminated, terminated or truncated)
        contacts += theirs.unwrapped.data.ncon
        if step.done[1]:
            ends += 1
            start_from_our_state(step.obs)
    assert contacts or name.startswith(("Swimmer", "Inverted"))
    assert ends or name.startswith(("Swimmer", "HalfCheetah", "Ant")) or "terminate_when_unhealthy" in kwargs


@pytest.mark.parametrize("name", TASKS)
def test_episodes_start_from_the_same_distribution_as_gymnasium(name):
    ours, theirs = source_of(name, {}, 400, 1).open(0), make_env(name, {}).unwrapped
    ours.reset()
    expected = np.array([(theirs.reset(seed=seed), theirs.state_vector())[1] for seed in range(400)])
    states = np.hstack([ours.sim.qpos, ours.sim.qvel])
    np.testing.assert_allclose(states.std(0), expected.std(0), rtol=0.2)
    assert (np.abs(states.mean(0) - expected.mean(0)) < 0.3 * expected.std(0)).all()


def test_a_model_file_of_the_users_keeps_its_own_contact_rules(tmp_path):
    xml = Path(make_env("Hopper-v5", {}).unwrapped.fullpath).read_text()
    (tmp_path / "icy.xml").write_text(xml.replace('name="floor"', 'name="floor" priority="1" friction="0.01"'))
    model = source_of("Hopper-v5", {"xml_file": str(tmp_path / "icy.xml")}, 2, 1).open(0).task.model
    assert (model.npair, model.geom("floor").priority[0]) == (0, 1)
    assert source_of("Hopper-v5", {}, 2, 1).open(0).task.model.npair


def test_training_stops_mujocos_timers():
    def is_timed():
        data = mujoco.MjData(model := make_env("Hopper-v5", {}).unwrapped.model)
        mujoco.mj_step(model, data)
        return data.timer[mujoco.mjtTimer.mjTIMER_STEP].duration > 0

    mujoco.set_mjcb_time(None)  # The bindings' own clock.
    assert is_timed()
    source_of("Hopper-v5", {}, 2, 1).open(0)
    assert not is_timed()


def test_an_argument_that_batched_mujoco_cannot_honour_goes_to_gymnasium():
    route = source_of("Hopper-v5", {"width": 64}, 2, 1).spec.route
    assert "Gymnasium's interface" in route
    assert "env_kwargs.width" in route


@pytest.mark.parametrize("name", ["Ant-v5", "Humanoid-v5", "InvertedDoublePendulum-v5"])
def test_a_restored_simulation_goes_on_bit_for_bit_on_other_threads(name):
    kwargs = {"max_episode_steps": 40}
    first, second = source_of(name, kwargs, 4, 2).open(3), source_of(name, kwargs, 4, 1).open(3)
    actions = np.random.default_rng(0).uniform(-0.4, 0.4, (90, 4, first.task.model.nu)).astype(np.float32)
    first.reset()
    for action in actions[:25]:
        first.step(action)
    if name == "Ant-v5":
        assert first.sim.cfrc_ext.any()
    second.reset()
    assert second.restore(first.save(), first.sim.steps) == {}
    for action in actions[25:]:
        for expected, found in zip(first.step(action), second.step(action), strict=True):
            np.testing.assert_array_equal(found, expected)
