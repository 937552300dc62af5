"""MJX environments on the device. Playground's robots need a download, so these use CartpoleBalance and our own."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import longrein
from longrein_base.errors import InputError
from longrein_experiments.evaluation.episodes import run_episode
from longrein_training.envs.interface import EnvRequest
from longrein_training.envs.kinds import make_env, prepare_env
from longrein_training.rendering.renderer import VideoRenderer
from trainers import advance, assert_same_state, restored, saved, settings, trainer

ARM = "env=mjx_robot:Reach domain_randomization=mjx_robot:vary_damping env_kwargs.episode_length=7 num_envs=4"
COUNTER = "env=toy_mjx:Counter num_envs=2"


@pytest.fixture(autouse=True)
def in_examples(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")


def rollout(text, steps):
    running = trainer(f"{text} ppo.rollout={steps}")
    sampler, weights = (
        running.engine.sampler,
        (running.engine.state.actor.params, running.engine.collector.normalizer.stats),
    )
    sampler.start(weights, np.zeros((steps, len(sampler.rows), 1), np.float32))
    return sampler, sampler.finish()


@pytest.mark.parametrize("falls_at", [99, 3])
def test_an_ended_episode_gives_its_true_final_observation_and_starts_afresh(falls_at):
    envs, rolled = rollout(f"{COUNTER} env_kwargs.episode_length=3 env_kwargs.falls_at={falls_at}", 7)
    assert rolled.obs[:, 0, 0].tolist() == [0, 1, 2, 0, 1, 2, 0]
    assert rolled.next_obs[:, 0, 0].tolist() == [1, 2, 3, 1, 2, 3, 1]
    assert rolled.done[:, 0].tolist() == [False, False, True] * 2 + [False]
    assert (rolled.terminated == (rolled.done & (falls_at == 3))).all()
    assert envs.episodes.recent.statistics() == {"return_mean": 3, "length_mean": 3, "episodes": 4, "success_rate": 1}
    assert len({float(rolled.obs[time, env, 1]) for time in (0, 3) for env in (0, 1)}) == 4  # Its random start.


def test_a_repeated_action_earns_its_rewards_up_to_the_end():
    _, rolled = rollout(f"{COUNTER} env_kwargs.action_repeat=2 env_kwargs.falls_at=3", 2)
    assert (rolled.reward[:, 0].tolist(), rolled.terminated[:, 0].tolist()) == ([2, 1], [False, True])


@pytest.mark.parametrize(
    ("kwargs", "cause"),
    [("nan_at=2", "observation"), ("nan_reward_at=2", "reward"), ("unstable_at=2 env_kwargs.falls_at=2", "unstable")],
)
def test_a_step_that_diverges_ends_its_episode_and_leaves_no_trace(kwargs, cause):
    envs, rolled = rollout(f"{COUNTER} env_kwargs.{kwargs}", 3)
    assert rolled.diverged[:, 0].tolist() == rolled.done[:, 0].tolist() == [False, True, False]
    assert (rolled.reward[:, 0].tolist(), rolled.next_obs[:, 0, 0].tolist()) == ([1, 0, 1], [1, 1, 1])
    assert not rolled.terminated.any()
    assert (envs.episodes.divergences.count, int(envs.episodes.recent.finished), envs.metrics["age"]) == (
        2,
        0,
        (4, 4),
    )
    assert cause in envs.episodes.divergences.first.cause


@pytest.mark.slow
def test_an_episode_that_diverged_replays_from_its_state_and_is_seen_in_evaluation(tmp_path):
    running = advance(trainer(f"{COUNTER} env_kwargs.unstable_at=5 ppo.rollout=3 ppo.epochs=1 steps=12"))
    saved(running, tmp_path / "saved")
    loaded = longrein.Trainer.load(tmp_path / "saved")
    assert loaded.first_diverged.length == 5
    assert [obs[0] for _, obs in loaded.replay_diverged()] == [3, 4, 5]  # From the start of the second rollout.
    episode = run_episode(running.policy(), make_env("toy_mjx:Counter", {"unstable_at": 5}), 0, 99)
    assert (episode.ending, episode.length) == ("diverged", 5)


@pytest.mark.slow
def test_the_compiled_rollout_acts_as_the_update_and_the_policy_file_do():
    """At rate 0 the probability ratio stays 1 only if both carry and clear the hidden state alike."""
    frozen = "lr=0 normalize_observations=false network.memory=gru network.hidden=8 ppo.rollout=5 ppo.epochs=1 steps=30"
    running = trainer(f"{COUNTER} env_kwargs.episode_length=3 {frozen}")
    running.engine.state.actor.params["layers_3"]["kernel"] *= 50
    assert abs(advance(running).history.rows[-1]["kl"]) < 1e-7
    rolled = running.engine.collector.collect(running.engine.state.actor.params, np.zeros((3, 2, 1), np.float32))
    policy, state = running.policy(), None
    assert rolled.episode_start[0].all()
    for obs, dist_params in zip(np.asarray(rolled.obs.rows), rolled.dist_params, strict=True):
        action, state = policy.step(obs, state)
        np.testing.assert_allclose(action, jnp.clip(dist_params, -1, 1), atol=1e-5)


@pytest.mark.parametrize(
    "text",
    [
        f"{ARM} ppo.rollout=5 ppo.epochs=1 network.hidden=8 steps=80",
        f"{COUNTER} env_kwargs.episode_length=3 algo=sac sac.warmup=16 sac.batch=8 network.hidden=8 steps=80 "
        "sac.critic=distributional sac.n_step=3",
    ],
    ids=["ppo-randomised-arm", "sac"],
)
@pytest.mark.slow
def test_a_resume_mid_episode_ends_with_the_bits_of_an_unbroken_run(tmp_path, text):
    unbroken, resumed = advance(trainer(text), 40), trainer(text)
    restored(resumed, saved(unbroken, tmp_path / "half"))
    assert_same_state(saved(advance(resumed), tmp_path / "resumed"), saved(advance(unbroken), tmp_path / "unbroken"))
    if "Reach" in text:
        assert [one.name for one in resumed.policy().inputs] == ["state"]
        damping = resumed.engine.sampler.rows[:, : resumed.trial.env.inputs[0].width]
        assert len(set(damping[:, -1].tolist())) == 4


def test_a_state_that_no_longer_fits_gives_new_episodes_and_a_warning(tmp_path):
    text = f"{COUNTER} ppo.rollout=5 ppo.epochs=1"
    changed = trainer(f"{text} env_kwargs.notes=2")
    changed.restore(saved(trainer(text), tmp_path / "old"))
    assert "2 of 2 environments could not be restored" in changed.told[0]


def test_overrides_reach_the_model_and_do_not_stay_behind():
    assert make_env("mjx_robot:Reach", {"Kp": 30, "Kd": 2}).model.actuator_gainprm[0, 0] == 30
    assert make_env("toy_mjx:Counter", {"episode_length": 1e1}).task.max_steps == 10
    assert make_env("toy_mjx:Counter", {}).task.max_steps == 1000


@pytest.mark.slow
@pytest.mark.usefixtures("optimized")
def test_cartpole_learns_and_is_filmed_on_the_cpu():
    running = advance(trainer("env=playground:CartpoleBalance env_kwargs.episode_length=200 steps=1e6"))
    env = make_env("playground:CartpoleBalance", {"episode_length": 200})
    video_renderer = VideoRenderer(env)
    episode = run_episode(running.policy(), env, 0, 10_000, video_renderer.capture)
    assert (episode.length, episode.ending) == (200, "truncated")
    assert episode.total_reward > 180
    assert video_renderer.finish(), video_renderer.problem
    np.testing.assert_allclose(env.data.qpos, jax.device_get(env.state.data.qpos))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("env=playground:CartpoleBalanse", "Did you mean 'playground:CartpoleBalance'?"),
        ("env=mjx_robot:Reach env_kwargs.kp=3", "Did you mean 'env_kwargs.Kp'?"),
        ("env=mjx_robot:Reach env_kwargs.Kp=stiff", "'env_kwargs.Kp' cannot be 'stiff'"),
        ("env=playground:CartpoleBalance domain_randomization=true", "Playground has no domain randomisation"),
        ("env=toy_mjx:Counter domain_randomization=mjx_robot:vary_dampin", "Did you mean 'vary_damping'?"),
        ("env=toy_mjx:Counter engine=rllib", "needs engine=jax"),
        ("env=Pendulum-v1 domain_randomization=true", "is for MJX environments"),
        ("env=playground:CartpoleBalance physics=wrap", "Did you mean 'warp'?"),
    ],
)
def test_a_mistake_is_named(text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        prepare_env(EnvRequest(settings(text)))
