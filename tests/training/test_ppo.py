"""PPO's arithmetic, against values worked out by hand."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from longrein_training.algorithms.ppo.algorithm import Samples
from longrein_training.algorithms.ppo.losses import gae, policy_loss, standardize, value_loss
from longrein_training.nn.models import Memory
from longrein_training.nn.optimizer import Adam, TrainState
from longrein_training.obs.statistics import RunningMeanStd
from longrein_training.obs.view import Observations
from longrein_training.rollout.collector import Rollout
from longrein_training.rollout.reward_scaler import RewardScaler, scale_rewards
from trainers import advance, trainer


def steps(reward, terminated, done, weight=1):
    return SimpleNamespace(reward=reward, terminated=terminated, done=done, weight=weight)


@pytest.mark.parametrize(("terminated", "target"), [(False, 5.5), (True, 1)])
@pytest.mark.parametrize("next_reward", [0, 100])
def test_truncation_bootstraps_from_the_final_observation(terminated, target, next_reward):
    reward, value, next_value = np.array([[1.0, next_reward], [0.3, -5], [5, 2]])
    advantage = gae(steps(reward, np.array([terminated, False]), np.array([True, False])), value, next_value, 0.9, 0.95)
    assert advantage[0] + value[0] == pytest.approx(target)


def test_advantages_match_their_definition():
    reward, value, next_value, never = *np.array([[1.0, 2, 3], [4, 2, 6], [2, 6, 8]]), np.zeros(3, bool)
    found = gae(steps(reward, never, never), value, next_value, 0.5, 0.5)
    np.testing.assert_allclose(found, [-2 + 0.25 * 3 + 0.0625 * 1, 3 + 0.25 * 1, 1])


@pytest.mark.parametrize(
    ("ratios", "loss", "gradient"),
    [
        ([1.1, 0.9], -(1.1 - 0.9) / 2, [-1.1 / 2, 0.9 / 2]),  # Within the clip.
        ([1.5, 0.5], -(1.2 - 0.8) / 2, [0, 0]),  # Both have moved too far the right way, and gain no more.
        ([0.5, 1.5], -(0.5 - 1.5) / 2, [-0.5 / 2, 1.5 / 2]),  # A move the wrong way is never clipped.
    ],
)
def test_the_clip_stops_only_the_gain(ratios, loss, gradient):
    """The advantages 7 and 3 are standardised to 1 and -1."""
    advantage = standardize(jnp.array([7.0, 3.0]), 1)
    (found, kl), grads = jax.value_and_grad(policy_loss, has_aux=True)(np.log(ratios), advantage, 0.2)
    assert found == pytest.approx(loss, abs=1e-6)
    np.testing.assert_allclose(grads, gradient, atol=1e-6)
    assert kl == pytest.approx(np.mean(np.array(ratios) - 1 - np.log(ratios)), abs=1e-6)


def test_a_step_that_diverged_has_no_advantage_and_no_gradient():
    reward, value, next_value = np.array([[1.0, 99], [4, 2], [2, 99]])
    never, diverged = np.zeros(2, bool), np.array([False, True])
    assert gae(steps(reward, never, diverged, ~diverged), value, next_value, 0.5, 0.5).tolist() == [-2, 0]
    np.testing.assert_allclose(jax.grad(value_loss)(jnp.zeros(2), jnp.ones(2), ~diverged), [-0.5, 0])
    ppo = trainer("env=toy_envs:Toy num_envs=1").engine.algorithm
    obs, params = Observations(np.ones((2, 1), np.float32), np.float32([[0], [1]])), ppo.initial_state.actor.params

    def actor_grads(second_action):
        actions = np.float32([[1], [second_action]])
        samples = Samples(obs, None, None, actions, np.zeros(2), 1, np.array([7.0, 0]), None, ~diverged)
        return ravel_pytree(jax.grad(ppo.actor_loss, has_aux=True)(params, samples, 0)[0])[0]

    assert actor_grads(0).any() and (actor_grads(0) == actor_grads(0.5)).all()


def test_a_minibatch_with_unusually_small_advantages_is_not_scaled_up_in_full():
    np.testing.assert_allclose(standardize(jnp.array([7.0, 3.0]), 100**2), [2 / 30, -2 / 30])


def test_the_value_loss_is_half_the_mean_squared_error():
    assert value_loss(jnp.array([1.0, 5.0]), jnp.array([2.0, 2.0]), 1) == 2.5


def test_the_actors_loss_subtracts_the_entropy_bonus_and_the_critic_learns_the_returns():
    """With all parameters zero, the policy is a standard normal and the value 0."""
    ppo = trainer("env=toy_envs:Toy num_envs=1 ppo.entropy=0.5").engine.algorithm
    actor, critic = jax.tree.map(np.zeros_like, (ppo.initial_state.actor.params, ppo.initial_state.critic.params))
    obs, raw_action = (
        Observations(np.ones((2, 1), np.float32), np.float32([[0], [1]])),
        np.array([[1.0], [2.0]], np.float32),
    )
    old_log_prob = np.array([-0.5, -2.0]) - np.log([1.5, 1.1])
    batch = Samples(obs, None, None, raw_action, old_log_prob, 1, np.array([1.0, -1.0]), np.array([2.0, 4.0]), 1)
    loss, metrics = ppo.actor_loss(actor, batch, 0)
    entropy = 0.5 * np.log(2 * np.pi * np.e)
    assert (metrics["actor_loss"], metrics["entropy"]) == pytest.approx((-0.05, entropy), 1e-5)
    assert loss == pytest.approx(-0.05 - 0.5 * entropy)
    assert ppo.critic_loss(critic, batch) == (5, {"critic_loss": 5})


def test_a_gradient_is_clipped_by_its_norm_and_adams_first_step_is_the_rate():
    state = TrainState.create({"a": np.zeros(1, np.float32), "b": np.zeros(1, np.float32)})
    state = state.apply_gradients({"a": jnp.array([30.0]), "b": jnp.array([-40.0])}, Adam(0.01, max_grad_norm=0.5))
    np.testing.assert_allclose([state.first_moment["a"], state.first_moment["b"]], [[0.03], [-0.04]], rtol=1e-5)
    np.testing.assert_allclose([state.params["a"], state.params["b"]], [[-0.01], [0.01]], rtol=1e-4)


def test_rewards_are_divided_by_the_deviation_of_the_discounted_return_across_rollouts():
    rewards, episode_start = np.array([[2.0], [-4], [3], [-2]]), np.array([[True], [False], [False], [True]])
    scaler, verdict = RewardScaler(1, 0.5), SimpleNamespace(is_record=np.zeros((2, 1), bool))
    for part in (slice(2), slice(2, 4)):
        known = {"reward": rewards[part], "actor_memory": Memory(None, episode_start[part]), "verdict": verdict}
        scaled = scaler.scale(Rollout(**dict.fromkeys(Rollout._fields) | known)).reward
    np.testing.assert_allclose(scaled, rewards[2:] / np.std([2, -3, 1.5, -2]), rtol=1e-6)


def test_a_large_constant_in_the_rewards_sets_their_scale_and_no_reward_is_clipped():
    return_rms = RunningMeanStd(np.ones(1), np.array([-30.0]), np.array([4.0]))
    assert scale_rewards(np.array([-5.0, 1000]), return_rms).tolist() == [-0.5, 100]


def test_running_statistics_match_numpy_over_uneven_batches():
    data, rms = np.random.default_rng(0).normal(1000, 50, (100, 3)), RunningMeanStd.create(3)
    for batch in np.split(data, [1, 30]):
        rms = rms.update(batch)
    np.testing.assert_allclose([rms.mean, rms.variance], [data.mean(0), data.var(0)])


def test_the_update_in_two_threads_gives_the_weights_of_one_program_and_of_plain_python():
    def weights(threads):
        running = trainer(
            f"env=toy_envs:Counter num_envs=4 ppo.rollout=4 ppo.epochs=2 resources.learner_threads={threads}"
        )
        running.step()
        return ravel_pytree(running.engine.state)[0]

    split, whole = weights(2), weights(1)
    with jax.disable_jit():
        plain = weights(2)
    np.testing.assert_allclose([split, plain], [whole, whole], atol=1e-5)


@pytest.mark.parametrize("objective", ["standard", "brax"])
def test_the_critic_catches_up_while_an_actor_is_fine_tuned_at_a_low_rate(objective):
    """Every state is worth 1. The entropy bonus gives the actor a gradient."""
    text = f"env=toy_envs:Toy ppo.objective={objective} ppo.normalize_rewards=false ppo.rollout=20 ppo.minibatch=40"
    source = trainer(text).policy()
    running = trainer(f"{text} lr=1e-7 ppo.entropy=0.1 steps=3200", init_policy=source)
    before, _ = ravel_pytree(running.engine.state.actor.params)
    advance(running, 2880)
    assert running.step()["critic_loss"] < 1e-3
    np.testing.assert_allclose(running.policy().layers[0].weight, source.layers[0].weight, atol=2e-4)
    assert 0 < abs(ravel_pytree(running.engine.state.actor.params)[0] - before).max() < 2e-4


def test_a_new_critic_gives_an_inherited_actor_no_random_advantages():
    text = "env=Pendulum-v1 num_envs=2 ppo.epochs=1"
    assert abs(trainer(text, init_policy=trainer(text).policy()).step()["explained_variance"]) < 0.01
