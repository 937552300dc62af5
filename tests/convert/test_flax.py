"""Flax modules in PureJaxRL's designs, in each container, against Flax's own `apply`."""

import pickle

import jax
import numpy as np
import optax
import pytest
import safetensors.numpy
from flax import linen as nn
from flax import serialization, traverse_util
from flax.core import freeze
from flax.training.train_state import TrainState

from longrein import InputError


class ActorCritic(nn.Module):
    continuous: bool = False

    @nn.compact
    def __call__(self, x):
        def tower(outputs):
            hidden = nn.tanh(nn.Dense(8)(x))
            hidden = nn.tanh(nn.Dense(8)(hidden))
            return nn.Dense(outputs)(hidden)

        if self.continuous:
            self.param("log_std", nn.initializers.zeros, (5,))
        return tower(5), tower(1)  # As many actions as observations, so sizes alone cannot split the towers.


class Memory(nn.Module):
    cell: type

    @nn.compact
    def __call__(self, rows):
        x = nn.relu(nn.Dense(6)(rows))
        x = nn.RNN(self.cell(6))(x[None])[0]
        actor = nn.relu(nn.Dense(7)(x))
        actor = nn.Dense(4)(actor)
        critic = nn.relu(nn.Dense(7)(x))
        return actor, nn.Dense(1)(critic)


class Custom(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.gelu(nn.LayerNorm()(nn.Dense(8, name="trunk")(x)))
        return nn.Dense(2, name="pi", use_bias=False)(x), nn.Dense(1, name="baseline")(x)


def build(module, rows, seed=0):
    rng = np.random.default_rng(seed)
    shapes = jax.eval_shape(module.init, jax.random.PRNGKey(0), rows)
    params = jax.tree.map(lambda x: jax.device_put(np.float32(rng.normal(size=x.shape) * 0.6)), shapes)
    return params, np.array(jax.jit(module.apply)(params, rows)[0])


CONTAINERS = {
    "pickle": lambda params: pickle.dumps(freeze(params)),
    "msgpack": serialization.to_bytes,
    "safetensors": lambda params: safetensors.numpy.save(traverse_util.flatten_dict(jax.device_get(params), sep=",")),
    "train state": lambda params: serialization.to_bytes(
        TrainState.create(apply_fn=0, params=params, tx=optax.adam(1))
    ),
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_the_actor_is_found_beside_its_critic(container, tmp_path, load, observations, assert_plays):
    params, logits = build(ActorCritic(), observations(5))
    (tmp_path / "params.bin").write_bytes(CONTAINERS[container](params))
    policy, told = load(tmp_path)
    assert_plays(policy, observations(5), logits.argmax(-1))
    assert "The actor is Dense_0,Dense_1,Dense_2." in told
    assert "The activation is tanh" in told


@pytest.mark.parametrize("cell", [nn.GRUCell, nn.OptimizedLSTMCell])
def test_a_recurrent_actor(cell, tmp_path, load, observations, assert_plays):
    params, logits = build(Memory(cell), observations(5))
    (tmp_path / "params").write_bytes(serialization.to_bytes(params))
    assert_plays(load(tmp_path, head="none")[0], observations(5), logits)


def test_stacked_seeds_and_the_runners_statistics(tmp_path, load, observations, assert_plays):
    rows, mean, variance = observations(5), np.arange(5.0), np.full(5, 4.0)
    runs = [build(ActorCritic(continuous=True), (rows - mean) / 2, seed) for seed in range(3)]
    stacked = jax.tree.map(lambda *arrays: np.stack(arrays), *(params for params, _ in runs))
    (tmp_path / "bare").write_bytes(pickle.dumps(stacked))
    with pytest.raises(InputError, match="holds 3 networks"):
        load(tmp_path / "bare")
    with pytest.raises(InputError, match=r"this file has no statistics.*--normalizer"):
        load(tmp_path / "bare", network=0)
    stats = {"mean": np.tile(mean, (3, 16, 1)), "var": np.tile(variance, (3, 16, 1))}
    (tmp_path / "whole").write_bytes(pickle.dumps((stacked, stats)))
    assert_plays(load(tmp_path / "whole", network=2, action_bounds="-1,1")[0], rows, runs[2][1].clip(-1, 1))


def test_another_design_asks_for_the_options_that_it_needs(tmp_path, load, observations, assert_plays):
    params, outputs = build(Custom(), observations(5))
    (tmp_path / "params").write_bytes(pickle.dumps(params))
    with pytest.raises(InputError, match=r"(?s)--layers A,B,C.*trunk: dense 5 -> 8"):
        load(tmp_path)
    with pytest.raises(InputError, match="Did you mean 'trunk'"):
        load(tmp_path, layers="trunc,pi")
    assert "left out, as --layers does not name them: LayerNorm_0" in load(tmp_path, layers="trunk,pi")[1]
    policy, _ = load(tmp_path, layers="trunk,LayerNorm_0,pi", activation="gelu", head="tanh")
    assert_plays(policy, observations(5), np.tanh(outputs))


def test_a_lone_network_has_no_default_activation_and_a_convolution_is_never_dropped(tmp_path, load):
    dense = {f"Dense_{n}": {"kernel": np.ones((3, 3)), "bias": np.ones(3)} for n in range(2)}
    (tmp_path / "params").write_bytes(pickle.dumps(dense))
    with pytest.raises(InputError, match="Give --activation"):
        load(tmp_path)
    (tmp_path / "params").write_bytes(pickle.dumps({**dense, "Conv_0": {"kernel": np.ones((3, 3, 1, 3))}}))
    with pytest.raises(InputError, match="Conv_0: cannot be expressed"):
        load(tmp_path, activation="relu")
