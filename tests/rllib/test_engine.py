"""The RLlib engine in this process, with its actors on the shared cluster."""

from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import ray

from longrein_base.storage import Location
from longrein_cluster.runtime.connect import connect
from longrein_policy.file import read_policy
from toy_envs import Awkward, Nested
from trainers import advance, assert_same_state, saved, trainer

pytestmark = pytest.mark.ray
PPO = "engine=rllib num_envs=8 ppo.rollout=32 ppo.minibatch=128 ppo.epochs=4 network.hidden=16 lr=1e-2"
SAC = "engine=rllib algo=sac num_envs=4 sac.batch=32 sac.warmup=128 sac.buffer=500 network.hidden=32 lr=1e-2"


@pytest.fixture(scope="module", autouse=True)
def joined(ray_address):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[1])  # Ray hands this folder to its workers.
        patch.chdir(Path(__file__).parents[1])
        with connect(ray_address):
            yield


def module_actions(running, raw):
    """As a runner acts without noise, and as its environment then maps the action."""
    import torch

    module, engine = running.engine.local_runner.module, running.engine
    obs_rms = engine.obs_normalizer.rms
    norm_obs = ((raw.astype(np.float32) - obs_rms.mean) / np.sqrt(obs_rms.variance + 1e-8)).clip(-10, 10)
    mean = (
        module.forward_inference({"obs": torch.tensor(norm_obs, dtype=torch.float32)})["action_dist_inputs"][:, :2]
        .detach()
        .numpy()
    )
    unit = np.tanh(mean) if running.settings.algo == "sac" else mean.clip(-1, 1)
    space = Awkward.action_space
    return space.low + (unit + 1) / 2 * (space.high - space.low)


def assert_learnt_and_exported(running, checkpoint):
    raw = np.array([[1800.1, 950], [1800.1, 1050], [1800.1, 1e9]])
    actions = read_policy(checkpoint.policy).act(raw)
    np.testing.assert_allclose(actions, module_actions(running, raw), rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(actions[:2] / [0.1, 5], np.array([[-0.1, 22], [0.1, 28]]) / [0.1, 5], atol=0.5)
    assert all(Awkward.action_space.contains(action) for action in actions)


def test_ppo_on_two_runners_has_true_statistics_outlives_a_runner_and_resumes_on_none(tmp_path):
    text = f"env=toy_envs:Awkward {PPO} steps=5000"
    with closing(trainer(f"{text} rllib.num_env_runners=2")) as running:
        advance(running, 2000)
        lost = running.engine.runners.foreach_env_runner(
            lambda _: ray.get_runtime_context().current_actor, local_env_runner=False
        )[0]
        ray.kill(lost, no_restart=False)
        obs_rms = advance(running).engine.obs_normalizer.rms
        assert obs_rms.samples.tolist() == [running.steps] * 2
        np.testing.assert_allclose(obs_rms.mean, [1800.1, 1000], atol=3)
        np.testing.assert_allclose(np.sqrt(obs_rms.variance), [0, 50], atol=2)
        assert_learnt_and_exported(running, checkpoint := saved(running, tmp_path / "two"))
    assert checkpoint.arrays()["learner/rllib/kl_coefficient"] != np.float32(0.2)
    assert any("exp_avg_sq" in name for name in checkpoint.arrays())
    with closing(trainer(text)) as resumed:
        resumed.restore(checkpoint)
        assert_same_state(saved(resumed, tmp_path / "none"), checkpoint)


def test_sac_resumes_with_its_buffer_temperature_targets_and_optimisers(tmp_path):
    text = f"env=toy_envs:Awkward {SAC} steps=1000"
    with closing(trainer(text)) as running:
        checkpoint = saved(advance(running, 750), tmp_path / "first")
    arrays = checkpoint.arrays()
    assert (arrays["learner/replay/added"], len(arrays["learner/replay/rows/0"])) == (checkpoint.steps, 500)
    assert arrays["learner/rllib/log_temperature"] < np.log(0.15)
    assert any("target" in name for name in arrays)
    assert {file.name.rpartition(".")[2] for file in Location.parse(tmp_path / "first").children()} == {
        "json",
        "safetensors",
    }
    with closing(trainer(text)) as resumed:
        resumed.restore(checkpoint)
        assert_same_state(saved(resumed, tmp_path / "second"), checkpoint)
        last = saved(advance(resumed), tmp_path / "last")
        assert last.arrays()["learner/rllib/optimizers/qf/0/step"] == (last.steps - 128) // 2
        assert_learnt_and_exported(resumed, last)


def test_dict_observations_and_discrete_actions_reach_the_policy():
    with closing(trainer(f"env=toy_envs:Nested env_kwargs.actions=multi_discrete {PPO} steps=2500")) as running:
        policy, env = advance(running).policy(), Nested("multi_discrete")
    for cue, answer in zip((-1, 1), env.answers, strict=True):
        env.cue = cue
        np.testing.assert_array_equal(policy.act(env.observe()), answer)
