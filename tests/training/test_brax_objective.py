"""`ppo.objective=brax`, which preset=gpu takes, against Brax's own functions."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from brax.training import types
from brax.training.acme import running_statistics
from brax.training.agents.ppo import losses, networks, train
from brax.training.distribution import _NormalDistribution
from mujoco_playground import wrapper
from mujoco_playground.config import locomotion_params

import toy_mjx
from longrein_base.errors import InputError
from longrein_training.algorithms.ppo.brax import Networks
from longrein_training.algorithms.ppo.gpu_preset import from_brax
from longrein_training.configure.resolve import resolve
from longrein_training.migrations import upgrade_settings, with_legacy_of
from longrein_training.nn.distributions import TanhGaussian
from longrein_training.nn.models import Memory
from longrein_training.nn.optimizer import Adam
from longrein_training.obs.view import Observations
from longrein_training.rollout.collector import Rollout
from trainers import advance, assert_same_state, restored, saved, trainer

STEPS, ENVS, HIDDEN = 6, 5, {"policy_hidden_layer_sizes": (8, 8), "value_hidden_layer_sizes": (7,)}
BRAX = locomotion_params.brax_ppo_config("Go1JoystickFlatTerrain").to_dict() | {"reward_scaling": 3.0}
BRAX |= {"unroll_length": STEPS, "num_envs": ENVS, "batch_size": ENVS, "num_minibatches": 1, "network_factory": HIDDEN}
TOY = "env=Pendulum-v1 ppo.objective=brax network.hidden=8 num_envs=4 ppo.rollout=8 ppo.unroll=4 ppo.minibatch=16"


def in_brax_form(params):
    return {"params": {f"hidden_{index}": params[name] for index, name in enumerate(sorted(params))}}


def both_in_brax_form(params):
    return losses.PPONetworkParams(in_brax_form(params["actor"]), in_brax_form(params["critic"]))


def test_the_loss_its_gradients_and_a_step_of_adam_equal_those_of_brax():
    rng, key = np.random.default_rng(0), jax.random.PRNGKey(0)

    def draw(*shape):
        return rng.standard_normal(shape, np.float32)

    def moved(params, by):
        return jax.tree.map(lambda array: array + by * draw(*array.shape), params)

    ppo = trainer(resolve(from_brax(BRAX) | {"env": "Pendulum-v1", "episode_limit": None})).engine.algorithm
    state = ppo.initial_state
    acting = moved(state.actor.params, 0.3)
    learner = Networks(state.actor._replace(params=moved(acting, 0.15)), state.critic)
    rows, reward, stats = draw(STEPS + 1, ENVS, 3), draw(STEPS, ENVS), np.float32([[0.1, 0, -0.3], [2, 1, 0.5]])
    terminated, cut_off = np.zeros((2, STEPS, ENVS), bool)
    terminated[[1, 5], [0, 1]] = cut_off[[3, 5], [2, 3]] = True
    done = terminated | cut_off

    theirs = networks.make_ppo_networks(3, 1, running_statistics.normalize, **HIDDEN)
    normalizer, distribution = running_statistics.NestedMeanStd(*stats), theirs.parametric_action_distribution

    def of_brax(acting, params):
        logits = theirs.policy_network.apply(normalizer, acting, rows[:-1])
        raw_action = distribution.sample_no_postprocessing(logits, key)
        taken = {"raw_action": raw_action, "log_prob": distribution.log_prob(logits, raw_action)}
        extras = {
            "state_extras": {"truncation": 1.0 * cut_off},
            "policy_extras": taken | {"distribution_params": logits},
        }
        data = types.Transition(rows[:-1], raw_action, reward, 1.0 - done, rows[1:], extras)
        options = {name: BRAX[name] for name in ("entropy_cost", "discounting", "reward_scaling")}
        loss_of = jax.value_and_grad(partial(losses.compute_ppo_loss, ppo_network=theirs, **options), has_aux=True)
        (loss, _), grads = loss_of(params, normalizer, jax.tree.map(lambda array: array.swapaxes(0, 1), data), key)
        adam = optax.chain(optax.clip_by_global_norm(BRAX["max_grad_norm"]), optax.adam(BRAX["learning_rate"]))
        updates, (_, (moments, _)) = adam.update(grads, adam.init(params))
        return raw_action, loss, grads, moments.mu, optax.apply_updates(params, updates)

    def of_longrein(acting, learner):
        obs, memory = Observations(rows[:-1], stats), Memory(None, None)
        dist_params = ppo.actor(acting, obs)
        # Brax estimates the entropy with the draws of `key`. We take those of the rollout, so these are the same.
        raw_action = ppo.distribution.sample(dist_params, jax.random.normal(key, (STEPS, ENVS, 1)))
        rollout = Rollout(obs, rows[1:], memory, dist_params, raw_action, reward, terminated, done, 1.0, None)
        unrolls = ppo.unrolls(state, rollout)._replace(actor_memory=None, critic_memory=None)
        (loss, metrics), grads = jax.value_and_grad(ppo.loss, has_aux=True)(learner.params, unrolls)
        after = learner.apply_gradients(grads, Adam(BRAX["learning_rate"], ppo.settings.max_grad_norm))
        moments = {"actor": after.actor.first_moment, "critic": after.critic.first_moment}
        return (raw_action, loss, *map(both_in_brax_form, (grads, moments, after.params))), metrics["kl"]

    expected = jax.jit(of_brax)(in_brax_form(acting), both_in_brax_form(learner.params))
    found, kl = jax.device_get(jax.jit(of_longrein)(acting, learner))
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-6), found, expected)
    norm = math.sqrt(sum(np.square(array).sum() for array in jax.tree.leaves(found[2])))
    assert kl > 0.05 and norm > BRAX["max_grad_norm"]  # Both clips are at work.


class Drift(toy_mjx.Counter):
    """Pushes a point, which may leave its range. Its whole state is its observation, and it always starts alike."""

    def reset(self, rng):
        return super().reset(rng).replace(obs=jnp.array([0.3, 0]), metrics={}, info={})

    def step(self, state, action):
        place = state.obs[0] + 0.3 * action[0]
        return state.replace(obs=jnp.stack([place, action[0]]), reward=1 - place**2, done=jnp.float32(abs(place) > 1))


def test_whole_iterations_from_the_same_weights_and_noise_end_with_the_weights_of_brax(monkeypatch):
    """Cover what lies around the loss: acting, the normaliser and when it changes, resets, time limits and unrolls."""

    def noise(shape):  # Each environment keeps its own. An entropy bonus or several minibatches would need more draws.
        return np.broadcast_to(np.linspace(-1.5, 1.5, shape[-2], dtype=np.float32)[:, None], shape)

    monkeypatch.setattr(TanhGaussian, "noise", lambda _, rng, params, shape: noise((*shape, 1)))
    monkeypatch.setattr(_NormalDistribution, "sample", lambda self, seed: self.loc + self.scale * noise(self.loc.shape))
    replicated = lambda tree, _: jax.tree.map(lambda array: jnp.asarray(array)[None], tree)  # noqa: E731
    monkeypatch.setitem(vars(jax), "device_put_replicated", replicated)  # Brax calls it, and JAX has dropped it.
    config = BRAX | {"batch_size": 2 * ENVS, "entropy_cost": 0, "learning_rate": 3e-3, "episode_length": 7}
    config |= {"num_timesteps": 4 * 2 * STEPS * ENVS, "num_evals": 1, "num_resets_per_eval": 0}
    ours = trainer(resolve(from_brax(config) | {"env": f"{__name__}:Drift", "env_kwargs.episode_length": 7}))

    def weights():
        return [in_brax_form(jax.tree.map(np.array, part.params)) for part in ours.engine.state[:2]]

    _, (normalizer, *expected), _ = train.train(
        Drift(),
        **config | {"network_factory": partial(networks.make_ppo_networks, **HIDDEN)},
        wrap_env_fn=wrapper.wrap_for_brax_training,
        restore_params=[running_statistics.init_state(jnp.zeros(2)), *weights()],
        run_evals=False,
    )
    assert 3 < advance(ours).progress()["length_mean"] < 7  # Some episodes end, and some are cut off.
    np.testing.assert_allclose(ours.engine.collector.normalizer.stats, [normalizer.mean, normalizer.std], rtol=1e-4)
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-5), weights(), expected)


def test_the_initial_weights_are_drawn_like_those_of_brax():
    state = trainer(f"{TOY} network.hidden=[256,64] network.critic_hidden=[256,64]").engine.state
    theirs = networks.make_ppo_networks(3, 1, value_hidden_layer_sizes=(256, 64)).value_network
    for ours in (state.actor, state.critic):
        for name, layer in theirs.init(jax.random.PRNGKey(0))["params"].items():
            kernel = in_brax_form(ours.params)["params"][name]["kernel"]
            assert abs(kernel).max() == pytest.approx(float(abs(layer["kernel"]).max()), rel=0.1)


def test_without_reward_the_entropy_bonus_brings_the_deviation_to_a_finite_size():
    """No action in -1..1 has more entropy than a uniform one, which the tanh of a Gaussian comes close to."""
    text = "num_envs=64 ppo.minibatch=256 ppo.reward_scale=1e-30 ppo.normalize_rewards=false ppo.entropy=10 lr=0.02"
    running = trainer(f"{TOY} {text} ppo.initial_std=3 steps=10000")
    assert running.step()["entropy"] < 0
    assert advance(running, 9000).step()["entropy"] == pytest.approx(math.log(2), abs=0.06)
    assert running.policy().head.squash == "tanh"


@pytest.mark.parametrize("more", ["overlap=true", "network.memory=gru"])
def test_a_resume_ends_with_the_bits_of_an_unbroken_run(tmp_path, more):
    unbroken = advance(trainer(f"{TOY} ppo.epochs=1 steps=96 {more}"), 32)
    half = saved(unbroken, tmp_path / "half")
    end = saved(advance(unbroken), tmp_path / "unbroken")
    assert_same_state(saved(advance(restored(unbroken, half)), tmp_path / "resumed"), end)


def test_a_minibatch_holds_whole_unrolls_and_an_epoch_each_step_once():
    minibatches = trainer(f"{TOY} resources.gpus=2").engine.algorithm.minibatches
    order = minibatches.shuffle(None, np.random.default_rng(0)).order[0]
    steps = np.arange(32).reshape(4, 8).T  # Each environment's steps have consecutive numbers.
    taken = np.hstack([minibatches._minibatch(jnp.array(steps), part) for part in np.split(order, 2, 1)])
    assert taken.shape == (4, 8) and (np.diff(taken, axis=0) == 1).all()
    assert sorted(taken.ravel()) == list(range(32))


@pytest.mark.parametrize(("task", "steps"), [("Go1JoystickFlatTerrain", 280), ("Go1Getup", 160)])
def test_the_preset_starts_episodes_as_often_as_brax_restarts_its_environments(task, steps):
    assert resolve({"env": f"playground:{task}", "preset": "gpu"}).episode_limit == steps


def test_a_stored_run_with_the_gpu_preset_keeps_its_objective():
    given = {"env": "playground:CartpoleBalance", "preset": "gpu"}
    settings = resolve(with_legacy_of(upgrade_settings(given, 2), given))
    assert (settings.ppo.objective, settings.ppo.normalize_rewards, settings.episode_limit) == ("standard", True, None)


@pytest.mark.parametrize(
    ("text", "message"),
    [("env=CartPole-v1 ppo.objective=brax", "bounded continuous"), ("env=Pendulum-v1 episode_limit=9", "is for MJX")],
)
def test_what_cannot_be_trained_so_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        trainer(text)
