"""Files from Brax's own checkpoint functions, against its own inference function."""

import json
import pickle
from functools import partial

import jax
import numpy as np
import pytest
from flax import linen

from longrein import InputError

ppo = pytest.importorskip("brax.training.agents.ppo.networks")
sac = pytest.importorskip("brax.training.agents.sac.networks")
checkpoint = pytest.importorskip("brax.training.checkpoint")
statistics = pytest.importorskip("brax.training.acme.running_statistics")
model_io = pytest.importorskip("brax.io.model")
ocp = pytest.importorskip("orbax.checkpoint")


def make(algo, size=5, normalize=True, **options):
    """The parameters, the config and a function from observations to actions."""
    rng = np.random.default_rng(0)
    factory = partial(ppo.make_ppo_networks if algo is ppo else sac.make_sac_networks, **options)
    config = checkpoint.network_config(size, 3, normalize, factory)
    networks = checkpoint.get_network(config, factory)

    def filled(network):
        shapes = jax.eval_shape(network.init, jax.random.PRNGKey(0))
        return jax.tree.map(lambda x: jax.device_put(np.float32(rng.normal(size=x.shape) / x.shape[0] ** 0.4)), shapes)

    def moments(low):
        return jax.tree.map(lambda n: jax.device_put(np.float32(rng.uniform(low, 2, n))), size)

    stats = statistics.init_state(moments(0)).replace(mean=moments(-2), std=moments(0.3))
    params = (stats, filled(networks.policy_network), *([filled(networks.value_network)] if algo is ppo else []))
    act = jax.jit(algo.make_inference_fn(networks)(params, deterministic=True))
    return params, config, lambda rows: np.array(act(rows, jax.random.PRNGKey(0))[0])


SMALL = {"policy_hidden_layer_sizes": (8, 6), "value_hidden_layer_sizes": (4,)}
KEYS = {"state": 5, "privileged": 5}
CASES = {
    "twelve layers": partial(make, ppo, **{**SMALL, "policy_hidden_layer_sizes": (6,) * 11}, activation=linen.elu),
    "not normalised": partial(make, ppo, normalize=False, activation=linen.gelu, **SMALL),
    "another key": partial(make, ppo, KEYS, policy_obs_key="privileged", activation=linen.tanh, **SMALL),
    "normal": partial(make, ppo, distribution_type="normal", state_dependent_std=True, mean_clip_scale=3.0, **SMALL),
    "sac": partial(make, sac, hidden_layer_sizes=(8, 6), policy_network_layer_norm=True),
}


@pytest.mark.parametrize("case", CASES)
def test_an_orbax_checkpoint_acts_as_brax_does(case, tmp_path, load, observations, assert_plays):
    params, config, act = CASES[case]()
    checkpoint.save(
        tmp_path / "checkpoints", 1000, params, config, f"{'sac' if case == 'sac' else 'ppo'}_network_config.json"
    )
    rows = observations(5)
    batch = {"state": -rows, "privileged": rows} if case == "another key" else rows
    policy, told = load(tmp_path)
    assert_plays(policy, [jax.tree.map(lambda x, n=n: x[n], batch) for n in range(len(rows))], act(batch))
    assert "activation" not in told


@pytest.mark.parametrize("algo", [ppo, sac])
def test_a_pickle_gets_its_algorithms_defaults_and_says_so(algo, tmp_path, load, observations, assert_plays):
    params, _, act = make(algo)
    model_io.save_params(tmp_path / "policy", params[:2])
    policy, told = load(tmp_path / "policy")
    assert_plays(policy, observations(5), act(observations(5)))
    assert f"Assumed: The activation is {'swish' if algo is ppo else 'relu'}" in told
    scaled = load(tmp_path / "policy", action_bounds="0,10")[0]
    assert_plays(scaled, observations(5), 5 + 5 * act(observations(5)))


def test_other_layouts_of_the_same_parameters(tmp_path, load, observations, assert_plays):
    (stats, policy, value), _, act = make(ppo, **SMALL)
    named = {"value_params": value, "normalizer_params": stats, "policy_params": policy}
    (tmp_path / "named.pkl").write_bytes(pickle.dumps(named))
    for name, options in {"zarr3": {"use_zarr3": True}, "plain": {"use_ocdbt": False}}.items():
        saver = ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options))
        saver.save(tmp_path / name, (stats, {"policy": policy, "value": value}))
    for name in ("named.pkl", "zarr3", "plain"):
        assert_plays(load(tmp_path / name)[0], observations(5), act(observations(5)))
    (tmp_path / "plain/1.policy.params.hidden_0.kernel/0.0").unlink()
    with pytest.raises(InputError, match="incomplete"):  # Zarr itself would read a lost chunk as zeros.
        load(tmp_path / "plain")


def test_the_newest_step_wins_and_a_damaged_config_is_reported(tmp_path, load):
    params, config, _ = make(ppo, {"a": 5, "b": 5}, policy_obs_key="b", value_obs_key="a", **SMALL)
    for step in (900, 1000):
        checkpoint.save(tmp_path, step, params, config, "ppo_network_config.json")
    newest = (tmp_path / "000000001000").rename(tmp_path / "1000")
    file = newest / "ppo_network_config.json"
    stored = json.loads(file.read_text())
    stored["network_factory_kwargs"]["activation"] = "unserializable object: <PjitFunction of <function tanh at 0x7f>>"
    file.write_text(json.dumps(stored))
    policy, _ = load(tmp_path)
    assert (policy.origin["checkpoint"], policy.layers[1].function, policy.inputs[0].name) == ("1000", "tanh", "b")

    file.write_text(file.read_text()[:90])
    with pytest.raises(InputError, match=r"ppo_network_config.json is damaged.*--activation"):
        load(tmp_path)
    with pytest.raises(InputError, match=r"--obs-key.*a \(5\), b \(5\)"):
        load(tmp_path, activation="tanh")
    assert "ppo_network_config.json is damaged" in load(tmp_path, activation="tanh", obs_key="b")[1]
    (newest / "_METADATA").write_text("{")
    policy, told = load(tmp_path)
    assert policy.origin["checkpoint"] == "000000000900"
    assert f"Warning: {newest} is damaged" in told


def test_a_damaged_checkpoint_gives_a_policy_or_our_error(tmp_path, assert_survives_mutation):
    params, config, _ = make(ppo, KEYS, policy_hidden_layer_sizes=(2,), value_hidden_layer_sizes=())
    checkpoint.save(tmp_path, 1, params, config, "ppo_network_config.json")
    model_io.save_params(tmp_path / "pickled", params)
    assert_survives_mutation(tmp_path / "pickled")
    for name in ("_METADATA", "manifest.ocdbt"):
        assert_survives_mutation(tmp_path / "000000000001" / name, rounds=30)
