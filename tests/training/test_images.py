"""Learning from images, which are kept once and in their own type."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from longrein_base.errors import InputError
from longrein_experiments.evaluation.episodes import run_episode
from longrein_policy.file import from_bytes, to_bytes
from longrein_policy.heads import BoxHead
from longrein_policy.inputs import Input
from longrein_policy.layers import Conv
from longrein_training.configure.keys import flat_settings
from longrein_training.configure.memory import check_memory
from longrein_training.configure.resolve import validate
from longrein_training.configure.trial import make_trial_spec
from longrein_training.envs.interface import EnvRequest
from longrein_training.envs.kinds import prepare_env
from longrein_training.migrations import upgrade_settings
from longrein_training.obs.view import shifted
from policies import random_policy
from toy_images import LAYOUTS, Spot, TwoCameras
from trainers import advance, assert_same_state, restored, saved, settings, trainer

SMALL = "network.conv=[[8,4,4]] network.hidden=[16] num_envs=4"
PPO = f"{SMALL} ppo.rollout=32 ppo.minibatch=64 ppo.epochs=4"
SAC = f"{SMALL} algo=sac sac.rollout=4 sac.warmup=16 sac.batch=16"


def score(policy, env):
    """3 is the most, and a blind policy gets 0."""
    return np.mean([run_episode(policy, env, seed, 99).total_reward for seed in range(20)])


@pytest.mark.parametrize(
    ("algo", "layout"),
    [
        (f"{PPO} steps=4000", "colour"),
        (f"{PPO} steps=4000", "depth"),
        (f"{SAC} steps=1200 sac.buffer=200", "channels first"),
    ],
)
@pytest.mark.usefixtures("optimized")
def test_a_policy_is_learnt_from_pixels_alone(algo, layout):
    wanted = settings(f"env=toy_images:Spot gamma=0.5 lr=3e-3 {algo}")
    running = advance(trainer(wanted.model_copy(update={"env_kwargs": {"layout": layout}})))
    assert score(from_bytes(to_bytes(running.policy()), "policy"), Spot(layout)) > 2


def test_the_learner_and_the_policy_file_see_what_the_actor_saw():
    running = advance(trainer(f"env=toy_images:TwoCameras network.history=2 {PPO}"), 1)
    engine, policy, state = running.engine, running.policy(), None
    engine.collector.normalizer.updated = lambda rms, *_: rms
    rollout = engine.collector.collect(engine.state.actor.params, np.zeros((7, 4, 1), np.float32))

    assert [group.image for group in policy.inputs] == ["uint8", None, "float32"]
    first, newest = rollout.episode_start[:, 0].argmax(), running.trial.obs.view_for(policy, "policy")
    for row, output in zip(rollout.obs.rows[first : first + 3, 0], rollout.dist_params[first:, 0], strict=False):
        action, state = policy.step_features(newest.raw(row, rollout.obs.frames), state)
        np.testing.assert_allclose(action, output, rtol=1e-3, atol=1e-6)

    outputs = jax.jit(engine.algorithm.actor)(engine.state.actor.params, rollout.obs)
    np.testing.assert_allclose(outputs, rollout.dist_params, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("algo", [f"{PPO} ppo.rollout=5 network.memory=gru", f"{SAC} sac.buffer=20 sac.n_step=2"])
def test_a_resume_is_exact_after_the_frames_have_come_round(algo, tmp_path):
    run = f"env=toy_images:TwoCameras network.history=3 steps=240 {algo}".replace("ppo.rollout=32", "")
    unbroken = advance(trainer(run), 160)
    store = unbroken.engine.sampler.frame_store
    assert store.added > store.capacity
    resumed = advance(restored(trainer(run), saved(unbroken, tmp_path / "middle")))
    assert_same_state(saved(resumed, tmp_path / "resumed"), saved(advance(unbroken), tmp_path / "unbroken"))


def test_a_checkpoint_holds_each_frame_once_as_bytes(tmp_path):
    warming_sac = SAC.replace("warmup=16", "warmup=999")
    running = advance(trainer(f"env=toy_images:Spot env_kwargs.length=50 network.history=4 {warming_sac}"), 400)
    arrays = saved(running, tmp_path / "end").arrays()
    frames = [array for name, array in arrays.items() if name.startswith("frames/")]
    assert {array.dtype for array in frames} == {np.dtype(np.uint8)}
    assert sum(map(len, frames)) == 400 + 4 * 3  # One for each step, and one for each episode.
    assert sum(array.nbytes for array in arrays.values()) < 2 * 412 * 16 * 20 * 3


def test_sac_never_replays_a_transition_whose_frame_is_gone():
    running = advance(trainer(f"env=toy_images:TwoCameras env_kwargs.length=1 {SAC} sac.buffer=100"), 320)
    replay, width = running.engine.algorithm.replay, running.trial.obs.layout.width
    assert running.engine.sampler.frame_store.has_lost(replay.buffer.rows[:, :width]).any()
    batches = list(replay.sample(20, running.engine.collector, np.random.default_rng(0)))
    for obs in (obs for one in batches for index in range(one.used) for obs in one.at(index)[:2]):
        pictures, obs = obs.frames.look_up(0, obs.rows[:, 0]).reshape(-1, 16, 20, 3), obs.rows
        np.testing.assert_array_equal(np.where(pictures[:, 7, 4, 0] == 255, -1, 1), obs[:, -1])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_shift_moves_every_channel_and_repeats_the_edge(layout):
    shape = LAYOUTS[layout].shape
    image = np.random.default_rng(0).integers(256, size=shape)
    rows = int(layout == "channels first")
    padded = np.pad(image, [(2, 2) if axis in (rows, rows + 1) else (0, 0) for axis in range(len(shape))], "edge")
    expected = padded.take(np.arange(16), rows).take(3 + np.arange(20), rows + 1)
    moved = shifted(jax.numpy.array(image.reshape(1, -1)), shape, np.array([[2 / 16, -1 / 20]]))
    np.testing.assert_array_equal(moved.reshape(shape), expected)


def test_a_privileged_critic_need_not_see_the_image():
    state = trainer(f"env=toy_images:TwoCameras network.critic_obs=privileged_side {PPO}").engine.state
    assert state.critic.params["layers_0"]["kernel"].shape == (1, 16)
    assert state.actor.params["layers_0"]["kernel"].shape == (4, 4, 3, 8)


@pytest.mark.parametrize("first", ["network.history=2", "network.conv=[]"])
def test_init_from_goes_on_from_a_policy_of_images(first):
    policy = advance(trainer(f"env=toy_images:TwoCameras num_envs=2 {first}"), 1).policy()
    assert isinstance(policy.layers[0], Conv) == ("history" in first)
    inherited = trainer("env=toy_images:TwoCameras algo=ppo num_envs=2", init_policy=policy)
    assert score(inherited.policy(), TwoCameras()) == pytest.approx(score(policy, TwoCameras()), abs=1e-4)
    assert np.isfinite(inherited.step()["kl"])
    np.testing.assert_array_equal(inherited.policy().normalizer.mean, policy.normalizer.mean)


@pytest.mark.parametrize("group", [Input((320,)), Input((16, 20), image="uint8")])
def test_an_inherited_actor_keeps_its_statistics_for_each_pixel(group):
    policy = random_policy((group,), head=BoxHead("rescale", [-1], [1]))
    inherited = trainer("env=toy_images:Spot env_kwargs.layout=grey num_envs=2", init_policy=policy).policy()
    np.testing.assert_allclose(inherited.normalizer.mean, policy.normalizer.mean)


def test_what_a_released_run_or_an_mjx_task_took_as_a_vector_stays_one():
    wanted = settings("env=toy_images:Spot env_kwargs.layout=grey")
    env, released = prepare_env(EnvRequest(wanted)).spec, validate(upgrade_settings(flat_settings(wanted), 1))
    assert make_trial_spec(wanted, env).obs.layout.width == 1
    assert make_trial_spec(released, env).obs.layout.width == 320
    assert make_trial_spec(wanted, replace(env, on_device=True)).obs.layout.width == 320


def test_a_buffer_of_images_that_memory_cannot_hold_is_refused():
    trial = trainer(f"env=toy_images:Spot {SAC} sac.buffer=1e6").trial
    check_memory(trial, 1.3e9)  # As float32, or with `next_obs` apart, it would not fit.
    with pytest.raises(InputError, match=r"Lower 'sac\.buffer'"):
        check_memory(trial, 0.9e9)


@pytest.mark.parametrize("conv", ["16", "[16,8,4]", "[[16,8]]", "[[16,0,4]]"])
def test_a_malformed_encoder_is_refused(conv):
    with pytest.raises(InputError, match=r"network\.conv"):
        settings(f"env=toy_images:Spot network.conv={conv}")


def test_the_user_is_told_when_an_image_is_flattened():
    assert (
        "the image observation is flattened"
        in trainer("env=toy_images:Spot network.first_features=9").trial.obs.notes[0]
    )
