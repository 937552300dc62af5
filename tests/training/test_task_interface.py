"""Reward terms, steps, randomness, lasting state and noise in a MujocoTask, and changing a task in mid-run."""

import numpy as np
import pytest

from longrein_base.errors import InputError
from longrein_experiments.evaluation.episodes import run_episode
from longrein_experiments.launching.preflight import check_same_spaces
from longrein_training.envs.kinds import make_env
from trainers import advance, assert_same_state, envs_of, restored, saved, source_of, trainer

CART = "toy_tasks:Cart"
RUN = f"env={CART} num_envs=4 steps=60 ppo.rollout=5 ppo.epochs=1 network.hidden=[4] network.history=2"


def test_terms_are_weighted_summed_and_logged_and_the_task_knows_its_place_in_training():
    running = trainer(RUN)
    rows = [running.step() for _ in range(3)]
    assert [row["env/steps"] for row in rows] == [8, 28, 48]  # The mean over each rollout's five steps.
    assert [row["env/lifetime"] for row in rows] == [3, 8, 13]  # Past two resets.
    assert (rows[0]["reward/effort"], rows[0]["reward/alive"], rows[0]["env/training"]) == (-2, 1, 1)
    assert rows[2]["return_mean"] == pytest.approx(7 * (0.5 - 2 + 1), abs=1)

    envs = source_of(CART, {}, 4, 1).open(0)
    envs.reset()
    steps = [envs.step(np.zeros((4, 1))) for _ in range(3)]
    goals = np.array([step.next_obs[:, 0] for step in steps])
    np.testing.assert_allclose([step.reward for step in steps], goals - 1, atol=1e-6)
    assert len(set(goals.ravel())) == goals.size


def test_only_the_actor_gets_the_noise():
    running = trainer(f"env={CART} num_envs=200")
    obs, trial = running.engine.sampler.rows, running.trial
    actor_place, critic_place = obs[:, trial.obs.actor.columns[1]], obs[:, trial.obs.critic.columns[1]]
    assert not critic_place.any()
    assert not obs[:, trial.obs.actor.columns[0]].any()
    assert -0.25 <= actor_place.min() < -0.2 < 0.2 < actor_place.max() <= 0.25


def test_all_of_it_resumes_bit_for_bit(tmp_path):
    unbroken = advance(trainer(RUN), 20)
    middle = saved(unbroken, tmp_path / "middle")
    resumed = advance(restored(trainer(RUN, cpus=2), middle))
    assert_same_state(saved(resumed, tmp_path / "resumed"), saved(advance(unbroken), tmp_path / "unbroken"))


def test_an_evaluation_episode_is_noisy_and_depends_on_its_seed_alone():
    policy, env = trainer(RUN).policy(), make_env(CART, {})
    first, other, again = (run_episode(policy, env, seed, 99) for seed in (1, 2, 1))
    assert first == again
    assert first.total_reward != other.total_reward
    assert (first.metrics["training"].sum, first.metrics["lifetime"].sum) == (0, sum(range(8)))
    assert 0 < abs(env.reset(seed=0)[0]["place"][0]) <= 0.25


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"weights": {"efort": 1}}, "no such term. Did you mean 'effort'"),
        ({"weights": {"effort": "1"}}, "not a number"),
        ({"noise": {"plaec": 1}}, "which the observation lacks. Did you mean 'place'"),
        ({"noise": {"place": [1, 2]}}, r"noise\['place'\] must be a number, or an array of shape \(1,\)"),
    ],
)
def test_a_mistake_is_named_before_training(kwargs, message):
    with pytest.raises(InputError, match=message):
        source_of(CART, kwargs, 2, 1)


@pytest.fixture(scope="module")
def middle(tmp_path_factory):
    return saved(advance(trainer(RUN), 20), tmp_path_factory.mktemp("cart") / "middle")


def test_changed_arguments_take_effect_in_mid_episode(middle):
    changed = restored(trainer(f"{RUN} env_kwargs.weights.effort=-1 env_kwargs.spare_mass=5"), middle)
    masses = envs_of(changed).sim.expand("body_mass")
    np.testing.assert_array_equal(masses[:, 1], middle.arrays()["envs/model/body_mass"][:, 1])
    assert masses[:, 2].tolist() == [5] * 4
    assert changed.step()["reward/effort"] == -4


def test_a_changed_form_of_state_starts_new_episodes_and_keeps_what_is_persistent(middle):
    changed = trainer(f"{RUN} env_kwargs.notes=2")
    changed.restore(middle)
    assert "4 of 4 environments could not be restored" in changed.told[0]
    assert changed.step()["env/lifetime"] == 8


@pytest.mark.parametrize(
    ("change", "now"),
    [("sensors=2", r"Now: observations goal\[1\], place\[2\]"), ("noise.goal=1", r"goal\[1\] with noise")],
)
def test_arguments_that_change_the_spaces_are_refused(change, now):
    before = [trainer(RUN).trial]
    check_same_spaces(before, [trainer(f"{RUN} env_kwargs.spare_mass=2").trial])
    with pytest.raises(InputError, match=now):
        check_same_spaces(before, [trainer(f"{RUN} env_kwargs.{change}").trial])
