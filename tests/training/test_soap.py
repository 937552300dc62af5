"""`optimizer=soap`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from longrein_base.errors import InputError
from longrein_training.configure.keys import flat_settings
from longrein_training.migrations import upgrade_settings, with_legacy_of
from longrein_training.nn.optimizer import Adam, TrainState, with_soap
from trainers import advance, settings, trainer


def test_soap_gets_further_than_adam_in_valleys_that_lie_across_the_axes():
    rng = np.random.default_rng(0)
    left, right = (np.linalg.qr(rng.normal(size=(n, n)))[0] * np.geomspace(1, 0.1, n) for n in (12, 6))
    target = rng.normal(size=(12, 6))

    def loss(params):
        return jnp.square(left.T @ (params["layer"]["kernel"] - target) @ right).sum()

    def last_loss(state):
        def step(state, lr):
            return state.apply_gradients(jax.grad(loss)(state.params), Adam(lr, epsilon=1e-12)), None

        state, _ = jax.lax.scan(step, state, np.linspace(0.2, 0, 500, dtype=np.float32))
        return loss(state.params)

    start = TrainState.create({"layer": {"kernel": np.zeros((12, 6), np.float32)}})
    assert last_loss(with_soap(start)) < last_loss(start) / 3


def test_only_the_short_sides_of_matrices_have_a_basis():
    shapes = {"wide": (600, 4), "last": (4, 1), "bias": (4,), "conv": (3, 3, 1, 4)}
    state = with_soap(TrainState.create({name: np.zeros(shape, np.float32) for name, shape in shapes.items()}))
    assert {path: list(sides) for path, sides in state.bases.items()} == {"wide": ["columns"], "last": ["rows"]}


def test_distillation_learns_by_soap():
    teacher = trainer("env=CartPole-v1").policy()
    text = "env=CartPole-v1 algo=distill optimizer=soap num_envs=4 distill.minibatch=16 steps=256"
    arrays = advance(trainer(text, teacher=teacher)).snapshot().arrays
    vectors = arrays["learner/carry/actor/bases/layers_0.kernel/rows/vectors"]
    np.testing.assert_allclose(vectors.T @ vectors, np.eye(4), atol=1e-5)
    assert np.abs(vectors - np.eye(4)).max() > 0.1


def test_a_released_run_keeps_adam_and_untied_weights_whatever_todays_preset_says():
    today = flat_settings(settings("env=A optimizer=soap network.symmetric=auto"))
    kept = with_legacy_of(upgrade_settings({"env": "A"}, 2), today)
    assert (kept["optimizer"], kept["network.symmetric"]) == ("adam", False)


@pytest.mark.parametrize("assignment", ["optimizer=soap", "network.symmetric=true"])
def test_rllib_refuses_what_it_lacks(assignment):
    with pytest.raises(InputError, match=f"RLlib engine cannot honour '{assignment.partition('=')[0]}'"):
        settings(f"env=CartPole-v1 engine=rllib {assignment}")
