"""SAC's arithmetic, against values worked out by hand."""

import jax
import numpy as np
import pytest

from longrein import LongreinError
from longrein_training.algorithms.sac.buffer import Transitions
from longrein_training.algorithms.sac.critics import DistributionalCritic, ScalarCritic
from longrein_training.algorithms.sac.held_noise import HeldNoise
from longrein_training.algorithms.sac.losses import actor_loss
from longrein_training.algorithms.sac.replay import ReplayBatch
from longrein_training.nn.optimizer import Adam
from longrein_training.obs.view import Observations
from trainers import advance, assert_same_state, envs_of, saved, trainer

ZEROS = np.zeros((2, 1), np.float32)
OBS = Observations(ZEROS, np.float32([[0], [1]]))
BATCH = ReplayBatch(OBS, OBS, ZEROS, ZEROS + 1, np.array([[0], [1]], np.float32), ZEROS, ZEROS)


@pytest.fixture(scope="module")
def sac():
    text = "env=toy_envs:Toy algo=sac network.hidden=[] gamma=0.9 sac.tau=0.25 sac.initial_temperature=0.5"
    return trainer(text).engine.algorithm


def constant_critics(first, second):
    kernel = np.zeros((2, 1), np.float32)
    return {q: {"layers_0": {"kernel": kernel, "bias": np.float32([v])}} for q, v in (("q1", first), ("q2", second))}


def test_the_target_takes_the_lower_critic_adds_the_entropy_and_bootstraps_unless_terminated():
    q_values, terminated = (np.array([7.0, 3, 7]), np.array([5.0, 9, 5])), np.array([0, 0, 1])
    target = ScalarCritic().target(np.ones(3), 0.9 * (1 - terminated), q_values, np.ones(3))
    np.testing.assert_allclose(target, [1 + 0.9 * 6, 1 + 0.9 * 4, 1], rtol=1e-6)


def test_the_losses_match_their_definitions():
    q_values = np.array([1.0, 4]), np.array([3.0, 2])
    assert ScalarCritic().loss(q_values, np.array([1.0, 1])) == (0 + 4 + 9 + 1) / 4
    assert actor_loss(q_values, np.array([-2.0, 4]), 0.5) == (-1 - 1 + 2 - 2) / 2


def spikes(*chances):
    """Logits for one sample, from the probability of each value."""
    logits = np.full((1, 101), -1e4, np.float32)
    for value, chance in chances:
        logits[0, round(10 * value) + 50] = np.log(chance)
    return logits


@pytest.mark.parametrize(
    ("reward", "discount", "expected"),
    [
        (0.02, 0.5, {0.1: 0.2, 0.2: 0.05, 1.1: 0.6, 1.2: 0.15}),  # 0.02 + 0.5 * (value + 0.2), shared 4 to 1.
        (0.33, 0, {0.3: 0.7, 0.4: 0.3}),
        (4, 1, {4.2: 0.25, 5: 0.75}),
        (-9, 1, {-5: 1}),
    ],
)
def test_the_distributional_target_moves_the_atoms_of_the_critic_with_the_lower_mean(reward, discount, expected):
    lower, higher = spikes((0, 0.25), (2, 0.75)), spikes((-1, 0.1), (3, 0.9))
    for twins in ((lower, higher), (higher, lower)):
        target = DistributionalCritic().target(np.float32([[reward]]), discount, twins, np.float32(0.2))
        np.testing.assert_allclose(target, np.exp(spikes(*expected.items())), atol=2e-5)


def test_a_distributional_critic_gives_its_mean_and_learns_by_cross_entropy():
    twins, critic = (spikes((0, 0.25), (2, 0.75)), spikes((0, 0.5), (-4, 0.5))), DistributionalCritic()
    np.testing.assert_allclose(np.ravel(critic.q_values(twins)), [1.5, -2], atol=1e-6)
    assert critic.loss(twins, np.exp(spikes((0, 1)))) == pytest.approx(np.log(4) + np.log(2))


def test_the_critics_learn_toward_the_target_critics_which_follow_them_by_tau(sac):
    """An actor of zeros with no noise takes the action 0, whose log probability is that of a normal's mean."""
    state = sac.initial_state
    actor = state.actor._replace(params=jax.tree.map(np.zeros_like, state.actor.params))
    critics = state.critics._replace(params=constant_critics(0, 20))
    state = state._replace(actor=actor, critics=critics, target_params=constant_critics(7, 5))
    (_, critics, target_params, _), metrics = sac.gradient_step(state, {}, BATCH, Adam(0.1))

    target = np.array([1 + 0.9 * (5 + 0.5 * 0.5 * np.log(2 * np.pi)), 1])
    assert metrics["critic_loss"] == pytest.approx(0.5 * np.mean(target**2 + (20 - target) ** 2))
    for name, learnt, old_target in (("q1", 0.1, 7), ("q2", 19.9, 5)):
        assert critics.params[name]["layers_0"]["bias"][0] == pytest.approx(learnt, abs=1e-5)
        assert target_params[name]["layers_0"]["bias"][0] == pytest.approx(0.75 * old_target + 0.25 * learnt, abs=1e-5)


@pytest.mark.parametrize(("log_std", "change"), [(-1.8, -0.1), (-2.0, 0.1)])
def test_the_temperature_moves_the_entropy_toward_minus_the_actions_size(sac, log_std, change):
    """With no noise, the entropy's estimate is 0.92 + log_std."""
    state = sac.initial_state
    params = {"layers_0": {"kernel": np.zeros((1, 2), np.float32), "bias": np.float32([0, log_std])}}
    _, temperature, _ = sac.update_actor(state._replace(actor=state.actor._replace(params=params)), BATCH, Adam(0.1))
    assert temperature.params["log"] == pytest.approx(np.log(0.5) + change, abs=1e-5)


def test_the_log_probability_integrates_to_one(sac):
    noise = np.linspace(-5, 5, 2001, dtype=np.float32)[:, None]
    action, log_prob = sac.act(sac.initial_state.actor.params, OBS._replace(rows=np.ones_like(noise)), noise)
    assert np.trapezoid(np.exp(log_prob[:, 0]), action[:, 0]) == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize(("given", "std"), [("", 3**-0.5), ("sac.initial_std=0.1", 0.1)])
def test_the_warm_up_takes_uniform_actions_unless_a_first_noise_is_given(given, std):
    running = advance(trainer(f"env=Pendulum-v1 algo=sac steps=800 sac.warmup=1000 {given}"))
    stored = Transitions.from_rows(running.engine.algorithm.replay.buffer.rows[:800], 3)
    assert np.diff(stored.action.reshape(-1, 4), axis=0).std() / 2**0.5 == pytest.approx(std, rel=0.15)


def test_noise_is_held_across_rollouts_for_k_steps_with_a_chance_of_one_over_k_squared():
    rng, state, rollouts = np.random.default_rng(0), HeldNoise.create(50, 2), []
    for _ in range(200):
        noise, state = state.hold(rng, rng.standard_normal((2, 50, 2)), 3)
        rollouts.append(noise)
    lengths = np.unique(rollouts, return_counts=True)[1]
    np.testing.assert_allclose(np.bincount(lengths) / len(lengths), np.array([0, 36, 9, 4]) / 49, atol=0.015)


def test_the_actor_explores_with_the_held_noise():
    given = "env=Pendulum-v1 algo=sac steps=800 sac.warmup=1000 sac.initial_std=0.3"
    changes = []
    for longest in (1, 16):
        rows = advance(trainer(f"{given} sac.hold_noise={longest}")).engine.algorithm.replay.buffer.rows[:800]
        changes.append(np.median(np.abs(np.diff(Transitions.from_rows(rows, 3).action.reshape(-1, 4), axis=0))))
    assert changes[1] < changes[0] / 2


@pytest.mark.parametrize("where", ["collect", "sample"])
def test_after_an_iteration_is_cut_off_a_save_is_whole_or_refused(where, tmp_path, monkeypatch):
    running = advance(trainer("env=troubled_envs:Match algo=sac sac.warmup=16 sac.buffer=64 network.hidden=4"), 64)
    whole = saved(running, tmp_path / "whole")
    owner = running.engine.algorithm.replay.buffer if where == "sample" else envs_of(running)
    original = getattr(owner, name := "sample" if where == "sample" else "step")

    def interrupted(*arguments):
        original(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(owner, name, interrupted)
        running.step()
    if where == "collect":
        assert_same_state(saved(running, tmp_path / "after"), whole)
        return
    for action in (running.snapshot, running.step):
        with pytest.raises(LongreinError, match="cut off"):
            action()
