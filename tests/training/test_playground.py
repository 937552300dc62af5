"""MJX environments on the device. Playground's robots need a download, so these use CartpoleBalance and our own."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from longrein_policy.errors import InputError, LongreinError
from longrein_training.envs.loading import make_env
from longrein_training.envs.sources import env_source
from longrein_training.episodes import play
from longrein_training.rendering.recorder import Recorder
from trainers import advance, assert_same_state, saved, settings, trainer

ARM = "env=mjx_robot:Reach domain_randomization=mjx_robot:vary_damping env_kwargs.episode_length=7 num_envs=4"
COUNTER = "env=toy_mjx:Counter num_envs=2"


@pytest.fixture(autouse=True)
def in_examples(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")


def rollout(text, steps):
    def idle(given, features, memory, starts, noise):
        return noise, noise, noise, memory

    envs = trainer(text).engine.envs
    return envs, envs.unroll(idle, None, np.zeros((envs.count, 0)), np.zeros((steps, envs.count, 1), np.float32))[0]


@pytest.mark.parametrize("falls_at", [99, 3])
def test_an_ended_episode_gives_its_true_final_observation_and_starts_afresh(falls_at):
    envs, seen = rollout(f"{COUNTER} env_kwargs.episode_length=3 env_kwargs.falls_at={falls_at}", 7)
    assert seen.features[:, 0, 0].tolist() == [0, 1, 2, 0, 1, 2, 0]
    assert seen.reached[:, 0, 0].tolist() == [1, 2, 3, 1, 2, 3, 1]
    assert seen.ended[:, 0].tolist() == [False, False, True] * 2 + [False]
    assert (seen.terminated == (seen.ended & (falls_at == 3))).all()
    assert envs.statistics() == {"return_mean": 3, "length_mean": 3, "episodes": 4}
    assert len({float(seen.features[time, env, 1]) for time in (0, 3) for env in (0, 1)}) == 4  # Its random start.


def test_a_repeated_action_earns_its_rewards_up_to_the_end():
    _, seen = rollout(f"{COUNTER} env_kwargs.action_repeat=2 env_kwargs.falls_at=3", 2)
    assert (seen.reward[:, 0].tolist(), seen.terminated[:, 0].tolist()) == ([2, 1], [False, True])


def test_nan_is_named_unless_the_task_ends_the_episode_for_it():
    with pytest.raises(LongreinError, match=re.escape("gave nan in observation[0] at its step 2")):
        rollout(f"{COUNTER} env_kwargs.nan_at=2", 3)
    assert np.isfinite(rollout(f"{COUNTER} env_kwargs.nan_at=2 env_kwargs.falls_at=2", 3)[1].reached).all()


def test_the_compiled_rollout_acts_as_the_update_and_the_policy_file_do():
    """At rate 0 the probability ratio stays 1 only if both carry and clear the memory alike."""
    frozen = "lr=0 normalize_observations=false network.memory=gru network.hidden=8 ppo.rollout=5 ppo.epochs=1 steps=30"
    running = trainer(f"{COUNTER} env_kwargs.episode_length=3 {frozen}")
    weights = running.engine.learner.state.actor.weights
    weights["3.weight"] = weights["3.weight"] * 50
    assert abs(advance(running).history[-1]["kl"]) < 1e-7
    ppo, noises = running.engine.learner, np.zeros((3, 2, 1), np.float32)
    seen, _ = ppo.collector.collect(ppo.state.actor.weights, ppo.state.observations, ppo.state.actor_memory, noises)
    policy, state = running.policy(), None
    assert seen.starts[0].all()
    for features, output in zip(np.asarray(seen.features), seen.output, strict=True):
        action, state = policy.step(features, state)
        np.testing.assert_allclose(action, jnp.clip(output, -1, 1), atol=1e-5)


@pytest.mark.parametrize(
    "text",
    [
        f"{ARM} ppo.rollout=5 ppo.epochs=1 network.hidden=8 steps=80",
        f"{COUNTER} env_kwargs.episode_length=7 algo=sac sac.warmup=16 sac.batch=8 network.hidden=8 steps=80",
    ],
    ids=["ppo-randomised-arm", "sac"],
)
def test_a_resume_mid_episode_ends_with_the_bits_of_an_unbroken_run(tmp_path, text):
    unbroken, resumed = advance(trainer(text), 40), trainer(text)
    assert resumed.restore(saved(unbroken, tmp_path / "half")) == []
    assert_same_state(saved(advance(resumed), tmp_path / "resumed"), saved(advance(unbroken), tmp_path / "unbroken"))
    if "Reach" in text:
        assert [one.name for one in resumed.policy().inputs] == ["state"]
        damping = resumed.engine.envs.features[:, resumed.engine.plan.spec.columns(resumed.engine.plan.spec.privileged)]
        assert len(set(damping[:, -1])) == 4


def test_a_state_that_no_longer_fits_gives_new_episodes_and_a_warning(tmp_path):
    text = f"{COUNTER} ppo.rollout=5 ppo.epochs=1"
    changed = trainer(f"{text} env_kwargs.notes=2")
    assert "2 of 2 environments could not be restored" in changed.restore(saved(trainer(text), tmp_path / "old"))[0]


def test_overrides_reach_the_model_and_do_not_stay_behind():
    assert make_env("mjx_robot:Reach", {"Kp": 30, "Kd": 2}).model.actuator_gainprm[0, 0] == 30
    assert make_env("toy_mjx:Counter", {"episode_length": 1e1}).task.max_steps == 10
    assert make_env("toy_mjx:Counter", {}).task.max_steps == 1000


def test_cartpole_learns_and_is_filmed_on_the_cpu():
    running = advance(trainer("env=playground:CartpoleBalance env_kwargs.episode_length=200 steps=250000"))
    env = make_env("playground:CartpoleBalance", {"episode_length": 200})
    recorder = Recorder(env)
    episode = play(running.policy(), env, 0, 10_000, recorder.watch)
    assert (episode.length, episode.ending) == (200, "truncated")
    assert episode.total_reward > 180
    assert recorder.finish(), recorder.problem
    np.testing.assert_allclose(env.data.qpos, jax.device_get(env._state.data.qpos))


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
        ("env=playground:CartpoleBalance env_kwargs.impl=warp", "Longrein needs impl=jax"),
    ],
)
def test_a_mistake_is_named(text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        env_source(settings(text))
