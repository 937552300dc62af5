"""The Flax modules against the policy file's NumPy layers."""

from dataclasses import asdict

import jax
import numpy as np
import pytest

from longrein_policy.layers import ACTIVATIONS, LAYER_KINDS, Activation, Conv, LayerNorm, all_layers, run_layers
from longrein_training.nn.policy_layers import from_policy_layers, refresh_policy_layers, to_policy_layers
from policies import branched_layers, random_policy

EVERY_KIND = (
    # Two frames of 2x3 among 17 features, which it turns into 12 others.
    Conv(np.random.default_rng(0).normal(size=(2, 2, 2, 6)), np.ones(6), 1, (2, 3, 1), (1, 9), function="elu"),
    *random_policy(hidden=(5,), memory="gru").layers[:-1],
    LayerNorm(np.arange(5), np.ones(5), 1e-3),
    Activation("leaky_relu", 0.3),
    *branched_layers(5),
    *random_policy(hidden=(5,), memory="lstm").layers[-2:],
)


@pytest.mark.parametrize("function", ACTIVATIONS)
def test_jax_and_numpy_agree_on_every_activation(function):
    network, params = from_policy_layers([layer := Activation(function)])
    x = np.linspace(-30, 30, 90, dtype=np.float32) ** 3 / 1000
    np.testing.assert_allclose(network.apply({"params": params}, x)[0], layer(x), atol=1e-5, rtol=1e-5)


def test_every_kind_of_layer_goes_to_flax_and_back_and_computes_the_same_over_episodes():
    assert {layer.kind for layer in all_layers(EVERY_KIND)} == set(LAYER_KINDS)
    network, params = from_policy_layers(EVERY_KIND)
    layers = to_policy_layers(network, jax.tree.map(np.zeros_like, params))
    refresh_policy_layers(layers, params)
    np.testing.assert_equal(list(map(asdict, layers)), list(map(asdict, EVERY_KIND)))

    rng = np.random.default_rng(0)
    x, episode_start = rng.standard_normal((6, 3, 17), np.float32), rng.random((6, 3)) < 0.3
    hidden_state = rng.standard_normal((3, network.state_size), np.float32)
    outputs, hidden_states = jax.jit(network.apply)({"params": params}, x, hidden_state, episode_start)
    for time in range(6):
        output, hidden_state = run_layers(EVERY_KIND, x[time], hidden_state * ~episode_start[time, :, None])
        np.testing.assert_allclose(outputs[time], output, atol=1e-5)
        np.testing.assert_allclose(hidden_states[time], hidden_state, atol=1e-5)


def test_the_parameters_are_those_that_flax_itself_would_make():
    network, params = from_policy_layers(EVERY_KIND)
    fresh = jax.eval_shape(network.init, jax.random.key(0), np.zeros((2, 3, 17), np.float32))["params"]
    assert jax.tree.map(np.shape, fresh) == jax.tree.map(np.shape, params)
