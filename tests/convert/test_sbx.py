"""Files from SBX, against its own `predict`."""

import shutil

import flax.linen as nn
import jax
import numpy as np
import pytest

from longrein import InputError

sbx = pytest.importorskip("sbx")
env_util = pytest.importorskip("stable_baselines3.common.env_util")
vec_env = pytest.importorskip("stable_baselines3.common.vec_env")
CASES = {
    "PPO": {"net_arch": [4, 4]},
    "SAC": {"net_arch": [4, 4], "activation_fn": nn.gelu},
    "TD3": {"net_arch": [4, 4]},
    "DQN": {"net_arch": [4], "activation_fn": nn.elu},
    "CrossQ": {"net_arch": [4, 4]},
}


@pytest.fixture(autouse=True)
def quick_random_numbers():
    with jax.default_prng_impl("unsafe_rbg"):  # The default takes seconds to compile for each shape of weights.
        yield


@pytest.mark.slow
@pytest.mark.parametrize("algo", CASES)
def test_the_policy_acts_as_predict_does(algo, tmp_path, load, observations, assert_plays):
    env = env_util.make_vec_env("Acrobot-v1" if algo == "DQN" else "Pendulum-v1", seed=0)
    rows = given = observations(*env.observation_space.shape)
    if algo == "PPO":
        env = vec_env.VecNormalize(env)
        env.obs_rms.update(rows[:8])
        env.save(tmp_path / "vecnormalize.pkl")
        given = env.normalize_obs(rows)
    size = {"n_steps": 64} if algo == "PPO" else {"buffer_size": 4}
    model, rng = getattr(sbx, algo)("MlpPolicy", env, policy_kwargs=CASES[algo], **size), np.random.default_rng(1)
    name = "qf_state" if algo == "DQN" else "actor_state"
    state = getattr(model.policy, name)
    state = state.replace(params=jax.tree.map(lambda x: np.float32(rng.normal(0, 0.7, x.shape)), state.params))
    if algo == "CrossQ":
        stats = jax.tree.map(lambda x: np.float32(rng.uniform(0.1, 2, np.shape(x))), state.batch_stats)
        state = state.replace(batch_stats=stats)
    setattr(model.policy, name, state)
    model.save(tmp_path / "model.zip")
    expected = model.predict(given, deterministic=True)[0]
    assert_plays(load(tmp_path)[0], rows, expected)
    if algo == "PPO":
        model.learn(0)  # It resets the environment, which leaves the sign of VecNormalize in the model.
        (tmp_path / "lone").mkdir()
        model.save(tmp_path / "lone/model.zip")
        with pytest.raises(InputError, match=r"vecnormalize.pkl is missing.*--normalizer"):
            load(tmp_path / "lone")
        assert_plays(load(tmp_path / "lone", normalizer=tmp_path / "vecnormalize.pkl")[0], rows, expected)
    if algo == "TD3":
        shutil.unpack_archive(tmp_path / "model.zip", tmp_path / "unpacked")
        assert_plays(load(tmp_path / "unpacked")[0], rows, expected)
        model.policy.actor = sbx.common.policies.SimbaSquashedGaussianActor([4], 1)
        model.save(tmp_path / "simba.zip")
        with pytest.raises(InputError, match="cannot express its Simba"):
            load(tmp_path / "simba.zip")
