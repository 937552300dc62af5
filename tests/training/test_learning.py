"""Probe environments with known right values, for PPO and SAC."""

import re

import jax
import numpy as np
import pytest

from longrein_policy.errors import InputError, LongreinError
from longrein_policy.file import from_bytes, to_bytes
from longrein_training.envs.interface import Rollout
from longrein_training.envs.sources import env_source
from longrein_training.learners.moments import Moments
from longrein_training.learners.ppo import advantages
from longrein_training.learners.replay import Transitions
from longrein_training.plan import make_plan
from toy_envs import ACTION_SPACES, Awkward, Nested
from trainers import advance, saved, settings, trainer

SMALL_PPO = "num_envs=8 ppo.rollout=16 ppo.minibatch=64 ppo.epochs=4 network.hidden=16 lr=1e-2"
SMALL_SAC = "algo=sac sac.batch=32 sac.warmup=128 network.hidden=32 lr=1e-2"


@pytest.mark.parametrize(("terminated", "target"), [(False, 5.5), (True, 1)])
@pytest.mark.parametrize("next_reward", [0, 100])
def test_truncation_bootstraps_from_the_final_observation(terminated, target, next_reward):
    rollout = Rollout(*[None] * 5, np.array([1.0, next_reward]), np.array([terminated, False]), np.array([True, False]))
    value, reached_value = np.array([0.3, -5]), np.array([5.0, 2])
    assert advantages(rollout, value, reached_value, 0.9, 0.95)[0] + value[0] == pytest.approx(target)


def test_advantages_match_their_definition():
    rollout = Rollout(*[None] * 5, np.array([1.0, 2, 3]), np.zeros(3, bool), np.zeros(3, bool))
    found = advantages(rollout, np.array([4.0, 2, 6]), np.array([2.0, 6, 8]), 0.5, 0.5)
    np.testing.assert_allclose(found, [-2 + 0.25 * 3 + 0.0625 * 1, 3 + 0.25 * 1, 1])


@pytest.mark.parametrize(("truncates", "values"), [(False, [1.5, 1]), (True, [2, 2])])
def test_ppos_critic_learns_the_known_values(truncates, values):
    """Two steps of reward 1 at gamma 0.5. Under a time limit the observation is constant, as if it never ended."""
    env = f"env=toy_envs:{'Toy' if truncates else 'Counter'} env_kwargs.length=2 env_kwargs.truncates={truncates}"
    ppo = advance(trainer(f"{env} {SMALL_PPO} gamma=0.5 ppo.normalize_rewards=false steps=5000")).engine.learner
    seen = ppo.senses.normalizer(ppo.state.observations)(np.array([[0], [0 if truncates else 1]], np.float32))
    np.testing.assert_allclose(ppo.critic(ppo.state.critic.weights, seen)[0][:, 0], values, atol=0.03)


def test_sacs_target_takes_the_lower_critic_and_bootstraps_unless_terminated():
    sac = trainer(f"env=toy_envs:Toy {SMALL_SAC} gamma=0.9 sac.initial_temperature=1e-9").engine.learner
    targets = jax.tree.map(np.zeros_like, sac.state.networks.targets)
    last = f"{len(sac.critic.layers) - 1}.bias"
    targets["a"][last] += 7
    targets["b"][last] += 5
    zeros = np.zeros((2, 1), np.float32)
    batch = Transitions(zeros, zeros, zeros, zeros + 1, np.array([[0], [1]]))
    np.testing.assert_allclose(
        sac.critic_target(sac.state.networks._replace(targets=targets), batch, zeros), [[5.5], [1]], rtol=1e-6
    )


def test_sacs_log_probability_integrates_to_one():
    sac = trainer(f"env=toy_envs:Toy {SMALL_SAC}").engine.learner
    noise = np.linspace(-5, 5, 2001, dtype=np.float32)[:, None]
    action, log_prob = sac.act(sac.state.networks.actor.weights, np.ones_like(noise), noise)
    assert np.trapezoid(np.exp(log_prob[:, 0]), action[:, 0]) == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("algo", ["steps=20000", "algo=sac steps=3000"])
def test_defaults_learn_an_awkward_environment_within_its_bounds(algo):
    """The environment itself asserts that each action is in its float64 space."""
    policy = advance(trainer(f"env=toy_envs:Awkward {algo}")).policy()
    actions = policy.act([[1800.1, 950], [1800.1, 1050], [1800.1, 1e9]])
    np.testing.assert_allclose(actions[:2] / [0.1, 5], np.array([[-0.1, 22], [0.1, 28]]) / [0.1, 5], atol=0.3)
    assert all(Awkward.action_space.contains(action) for action in actions)


@pytest.mark.parametrize("actions", ACTION_SPACES)
def test_ppo_learns_every_kind_of_action_from_every_kind_of_observation(actions):
    env = f"env=toy_envs:Nested env_kwargs.actions={actions} network.actor_obs=seen,pair network.critic_obs=secret"
    policy = from_bytes(to_bytes(advance(trainer(f"{env} {SMALL_PPO} steps=3000")).policy()), "policy")
    assert [spec.name for spec in policy.inputs] == ["seen.side", "seen.grid", "pair.0", "pair.1"]
    env = Nested(actions)
    for cue, answer in zip((-1, 1), env.answers, strict=True):
        env.cue = cue
        action = policy.act({key: part for key, part in env.observe().items() if key != "secret"})
        assert env.action_space.contains(action)
        np.testing.assert_array_equal(action, answer)


@pytest.mark.parametrize("kind", [SMALL_PPO, SMALL_SAC], ids=["ppo", "sac"])
def test_a_policy_takes_the_whole_observation_but_heeds_only_the_first_features(kind):
    policy = advance(trainer(f"env=Pendulum-v1 {kind} network.first_features=2 steps=256")).policy()
    same, other_speed, other_angle = from_bytes(to_bytes(policy), "policy").step([[1, 0, 0], [1, 0, 5], [1, 1, 0]])[0]
    assert same == other_speed != other_angle


@pytest.mark.parametrize(("memory", "score"), [("gru", 1), ("lstm", 1), ("none", 0.5)])
def test_only_a_policy_with_memory_recalls_the_cue(memory, score):
    """A rollout of 15 steps makes episodes straddle updates."""
    policy = advance(
        trainer(f"env=toy_envs:Recall {SMALL_PPO} ppo.rollout=15 network.memory={memory} steps=6000")
    ).policy()
    state = None
    for observation in ([[-1], [1]], *[[[0], [0]]] * 3):
        actions, state = policy.step(observation, state)
    assert np.mean(actions == [0, 1]) == score


def test_the_update_sees_what_the_rollout_saw_across_episodes_and_rollouts():
    """At rate 0 the probability ratio stays 1 only if the memory is carried and cleared alike in both."""
    frozen = "lr=0 normalize_observations=false network.memory=lstm ppo.rollout=7 steps=200"
    running = trainer(f"env=Pendulum-v1 env_kwargs.max_episode_steps=5 {SMALL_PPO} {frozen}")
    running.engine.learner.state.actor.weights["3.weight"] = (
        running.engine.learner.state.actor.weights["3.weight"] * 300
    )
    assert abs(advance(running).history[-1]["kl"]) < 1e-7


def test_an_uneven_minibatch_leaves_the_weights_finite():
    for minibatch in (64, 32):
        running = trainer(f"env=Pendulum-v1 num_envs=5 ppo.rollout=13 ppo.minibatch={minibatch}")
        assert running.engine.learner.minibatches(np.random.default_rng(0)).shape[1] in (65, 32)
    assert all(np.isfinite(array).all() for array in advance(running, 65).engine.learner.save().values())


def test_nan_from_an_environment_spares_the_normaliser_and_nan_weights_are_never_saved(tmp_path):
    running = trainer(f"env=toy_envs:Faulty env_kwargs.fault=nan env_kwargs.at=30 {SMALL_PPO}")
    with pytest.raises(LongreinError, match="at its step 30"):
        advance(running)
    assert running.engine.learner.state.observations.mean == 7.5
    running.engine.learner.state.actor.weights["0.bias"] = np.full(16, np.nan)
    with pytest.raises(LongreinError, match="diverged"):
        saved(running, tmp_path / "checkpoint")
    assert not list((tmp_path / "checkpoint").iterdir())


def test_fractional_updates_add_up():
    running = advance(trainer(f"env=toy_envs:Toy {SMALL_SAC} sac.updates_per_step=0.3 sac.actor_every=3 steps=640"))
    networks = running.engine.learner.state.networks
    assert (networks.critics.updates, networks.actor.updates) == (int(0.3 * (640 - 128)), 51)


def test_moments_match_numpy_over_uneven_batches():
    data, moments = np.random.default_rng(0).normal(1000, 50, (100, 3)), Moments.empty(3)
    for batch in np.split(data, [1, 30]):
        moments = moments.including(batch)
    np.testing.assert_allclose([moments.mean, moments.variance], [data.mean(0), data.var(0)])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("env=CartPole-v1 algo=sac", "SAC needs continuous actions"),
        ("env=Pendulum-v1 algo=sac sac.buffer=1e12", "Lower 'sac.buffer'"),
        ("env=toy_envs:Nested network.actor_obs=secrets", "Did you mean 'secret'?"),
    ],
)
def test_an_impossible_plan_is_refused(text, message):
    wanted = settings(text)
    with pytest.raises(InputError, match=re.escape(message)):
        make_plan(wanted, env_source(wanted).spec).check_memory()
