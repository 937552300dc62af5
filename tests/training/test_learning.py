"""Probe environments with known right values, for PPO and SAC."""

import re

import jax
import numpy as np
import pytest

from longrein_base.errors import DivergedError, InputError
from longrein_policy.file import from_bytes, to_bytes
from longrein_training.configure.memory import check_memory
from longrein_training.configure.trial import make_trial_spec
from longrein_training.envs.interface import EnvRequest
from longrein_training.envs.kinds import prepare_env
from toy_envs import ACTION_SPACES, Awkward, Nested
from trainers import advance, settings, stored_obs, trainer

SMALL_PPO = "num_envs=8 ppo.rollout=16 ppo.minibatch=64 ppo.epochs=4 network.hidden=16 lr=1e-2"
SMALL_SAC = "algo=sac sac.batch=32 sac.warmup=128 network.hidden=32 lr=1e-2"


@pytest.mark.parametrize(("truncates", "values"), [(False, [1.5, 1]), (True, [2, 2])])
@pytest.mark.slow
@pytest.mark.usefixtures("optimized")
def test_ppos_critic_learns_the_known_values(truncates, values):
    """Two steps of reward 1 at gamma 0.5. Under a time limit the observation is constant, as if it never ended."""
    env = f"env=toy_envs:{'Toy' if truncates else 'Counter'} env_kwargs.length=2 env_kwargs.truncates={truncates}"
    running = advance(trainer(f"{env} {SMALL_PPO} gamma=0.5 ppo.normalize_rewards=false steps=5000"))
    obs = stored_obs(running, [[0], [0 if truncates else 1]])
    value = running.engine.algorithm.critic(running.engine.state.critic.params, obs)
    np.testing.assert_allclose(value[:, 0], values, atol=0.03)


@pytest.mark.parametrize("critic", ["scalar", "distributional"])
@pytest.mark.parametrize(("truncates", "values"), [(False, [1.5, 1]), (True, [2, 2])])
@pytest.mark.slow
@pytest.mark.usefixtures("optimized")
def test_sacs_critics_learn_the_known_values_from_several_steps(critic, truncates, values):
    """The same values, with next to no entropy bonus."""
    env = f"env=toy_envs:{'Toy' if truncates else 'Counter'} env_kwargs.length=2 env_kwargs.truncates={truncates}"
    given = f"sac.critic={critic} sac.n_step=3 sac.initial_temperature=1e-6 sac.target_entropy=-99 sac.tau=0.1"
    running = advance(trainer(f"{env} {SMALL_SAC} {given} gamma=0.5 lr_schedule=linear steps=2000"))
    sac, state, obs = (
        running.engine.algorithm,
        running.engine.state,
        stored_obs(running, [[0], [0 if truncates else 1]]),
    )
    action, _ = sac.act(state.actor.params, obs, np.zeros((2, 1)))
    q_values = sac.critic_kind.q_values(sac.critic_outputs(state.critics.params, obs, action))
    scale = sac.replay.reward_scale.divisor
    np.testing.assert_allclose(scale * np.hstack(q_values).T, [values, values], atol=0.05)


@pytest.mark.parametrize("algo", ["steps=20000", "algo=sac steps=3000"])
@pytest.mark.slow
@pytest.mark.usefixtures("optimized")
def test_defaults_learn_an_awkward_environment_within_its_bounds(algo):
    """The environment itself asserts that each action is in its float64 space."""
    policy = advance(trainer(f"env=toy_envs:Awkward {algo}")).policy()
    actions = policy.act([[1800.1, 950], [1800.1, 1050], [1800.1, 1e9]])
    np.testing.assert_allclose(actions[:2] / [0.1, 5], np.array([[-0.1, 22], [0.1, 28]]) / [0.1, 5], atol=0.3)
    assert all(Awkward.action_space.contains(action) for action in actions)


@pytest.mark.parametrize("actions", ACTION_SPACES)
@pytest.mark.slow
@pytest.mark.usefixtures("optimized")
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
@pytest.mark.slow
@pytest.mark.usefixtures("optimized")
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
    running.engine.state.actor.params["layers_3"]["kernel"] *= 300
    assert abs(advance(running).history.rows[-1]["kl"]) < 1e-7


@pytest.mark.parametrize(("minibatch", "sizes"), [(64, [65]), (32, [32, 32]), (20, [21, 21, 21])])
def test_an_uneven_minibatch_grows_to_split_the_rollout_and_leaves_the_weights_finite(minibatch, sizes):
    running = trainer(f"env=Pendulum-v1 num_envs=5 ppo.rollout=13 ppo.minibatch={minibatch} ppo.epochs=1")
    ppo, critic_loss = running.engine.algorithm, running.engine.algorithm.critic_loss
    ppo.critic_loss = lambda params, samples: (critic_loss(params, samples)[0], {"size": 1.0 * samples.returns.size})
    assert [running.step()["size"]] * int(running.engine.state.critic.step) == sizes
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(running.engine.state))


@pytest.mark.parametrize("network", ["actor", "critic"])
def test_nan_weights_are_never_saved(network):
    running = trainer(f"env=toy_envs:Counter {SMALL_PPO}")
    state = running.engine.state
    getattr(state, network).params["layers_0"]["bias"] = np.full(16, np.nan)
    with pytest.raises(DivergedError, match="lower lr"):
        running.snapshot()
    if network == "actor":
        with pytest.raises(DivergedError):
            running.step()


def test_fractional_updates_add_up():
    running = advance(trainer(f"env=toy_envs:Toy {SMALL_SAC} sac.updates_per_step=0.3 sac.actor_every=3 steps=640"))
    carry = running.engine.state
    assert (carry.critics.step, carry.actor.step) == (int(0.3 * (640 - 128)), 51)


@pytest.mark.parametrize(
    ("env", "public"),
    [("released_envs:Slider", "state"), ("released_envs:Drift", "position"), ("toy_mjx:Groups", "state")],
)
def test_only_the_critic_sees_privileged_groups_whatever_the_source(env, public):
    running = trainer(f"env={env} num_envs=2")
    everything = [group.name for group in running.trial.env.inputs]
    assert [group.name for group in running.trial.obs.actor.groups] == [public]
    assert [group.name for group in running.trial.obs.critic.groups] == everything
    running.describe()
    assert "the actor does not see privileged" in running.told[-1]
    chosen = make_trial_spec(settings(f"env={env} network.actor_obs={','.join(everything)}"), running.trial.env)
    assert chosen.obs.actor.groups == chosen.obs.critic.groups


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("env=CartPole-v1 algo=sac", "SAC needs continuous actions"),
        ("env=Pendulum-v1 algo=sac sac.buffer=1e12", "Lower 'sac.buffer'"),
        ("env=Pendulum-v1 network.hidden=65536,65536", "a policy file holds 268,435,456. Lower 'network.hidden'"),
        ("env=Pendulum-v1 network.critic_hidden=65536,65536", "Lower 'network.hidden' or 'network.critic_hidden'"),
        ("env=Pendulum-v1 num_envs=65536 ppo.rollout=1M", "Lower 'num_envs' or 'ppo.rollout'"),
        ("env=toy_envs:Nested network.actor_obs=secrets", "Did you mean 'secret'?"),
    ],
)
def test_an_impossible_trial_is_refused(text, message):
    wanted = settings(text)
    with pytest.raises(InputError, match=re.escape(message)):
        check_memory(make_trial_spec(wanted, prepare_env(EnvRequest(wanted)).spec), 64e9)
