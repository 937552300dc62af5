"""`network.history`: what the learner is shown is what the policy file stacks for itself."""

import numpy as np
import pytest

from longrein_base.errors import InputError
from longrein_policy.file import from_bytes, to_bytes
from longrein_policy.history import stack_episode
from trainers import advance, assert_same_state, restored, saved, trainer

SMALL = "num_envs=2 network.hidden=[8] network.history=3"
SOURCES = {
    "gym": "env=Pendulum-v1 env_kwargs.max_episode_steps=4",
    "mujoco": "env=toy_tasks:Cart env_kwargs.max_episode_steps=4",
    "mjx": "env=toy_mjx:Groups env_kwargs.episode_length=4",
    "first features": "env=Pendulum-v1 env_kwargs.max_episode_steps=4 network.first_features=2",
    "recurrent": "env=Pendulum-v1 env_kwargs.max_episode_steps=4 network.memory=gru",
}


@pytest.mark.parametrize("source", SOURCES)
def test_the_policy_file_fed_single_frames_acts_as_the_actor_did(source):
    running = trainer(f"{SOURCES[source]} {SMALL}")
    engine, noise = running.engine, np.ones((3, 2, 1), np.float32)
    policy, columns = from_bytes(to_bytes(running.policy()), "policy"), running.trial.obs.policy.columns
    engine.collector.normalizer.updated = lambda rms, *_: rms
    rollouts = [engine.collector.collect(engine.state.actor.params, noise) for _ in range(2)]  # Across an end.
    parts = [(one.obs.rows, one.next_obs.rows, one.dist_params) for one in rollouts]
    obs, next_obs, outputs = (np.concatenate(part)[:, 0] for part in zip(*parts, strict=True))
    newest = columns[-policy.feature_width :]

    frames = np.vstack([obs[:4, newest], next_obs[3, newest]])
    stacked = stack_episode(frames, 3)
    np.testing.assert_array_equal(obs[:4, columns], stacked[:4])
    np.testing.assert_array_equal(next_obs[:4, columns], stacked[1:])  # The time limit's own observation too.
    np.testing.assert_array_equal(obs[4:, columns], stack_episode(obs[4:, newest], 3))

    state, ends = None, np.cumsum([group.width for group in policy.inputs])[:-1]
    for frame, output in zip(frames[:4], outputs, strict=False):
        observation = dict(zip([group.name for group in policy.inputs], np.split(frame, ends), strict=True))
        action, state = policy.step(observation, state)
        np.testing.assert_allclose(action, policy.head(output), rtol=1e-3, atol=1e-6)


def test_a_critic_gets_the_history_unless_it_is_privileged():
    assert trainer(f"{SOURCES['gym']} {SMALL}").trial.obs.critic.width == 3 * 3
    assert trainer(f"{SOURCES['mjx']} {SMALL}").trial.obs.critic.width == 2 + 3


@pytest.mark.parametrize("source", ["gym", "mjx"])
def test_sac_with_history_resumes_bit_for_bit(source, tmp_path):
    run = f"{SOURCES[source]} {SMALL} algo=sac steps=24 sac.rollout=3 sac.warmup=4 sac.batch=4 sac.n_step=2"
    unbroken = advance(trainer(run), 6)
    resumed = advance(restored(trainer(run), saved(unbroken, tmp_path / "middle")))
    assert_same_state(saved(resumed, tmp_path / "resumed"), saved(advance(unbroken), tmp_path / "unbroken"))


def test_init_from_takes_the_policys_history():
    policy = trainer(f"{SOURCES['gym']} {SMALL}").policy()
    inherited = trainer(SOURCES["gym"], init_policy=policy).policy()
    assert inherited.history == 3
    np.testing.assert_allclose(inherited.probes.actions, policy.probes.actions, atol=1e-6)


def test_the_rllib_engine_refuses_it():
    with pytest.raises(InputError, match=r"network\.history"):
        trainer("env=Pendulum-v1 engine=rllib network.history=2")
