"""Episodes that diverge, on every source but MJX, whose tests are with its others."""

import re
import sys
from contextlib import closing
from functools import partial

import numpy as np
import pytest

import longrein
from longrein import LongreinError
from longrein_experiments.evaluation.episodes import run_episode
from longrein_training.envs.gym.vector import GymEnvs
from longrein_training.envs.interface import EnvRequest
from longrein_training.envs.kinds import make_env, prepare_env
from longrein_training.envs.loading import load
from longrein_training.health.divergences import Divergences
from longrein_training.health.rule import DivergedEpisode, instability
from trainers import Stepped, advance, assert_same_state, restored, saved, settings, source_of, trainer
from troubled_envs import Match, Servo

PPO = "num_envs=4 ppo.rollout=8 ppo.minibatch=32 ppo.epochs=1 network.hidden=4"
WARMING_SAC = "algo=sac num_envs=4 sac.rollout=4 sac.warmup=1000 sac.buffer=1000 network.hidden=4"


def stepped(env, skip_errors=False, **kwargs):
    given = settings(f"env=troubled_envs:{env} {PPO} health.skip_errors={skip_errors}" + words(kwargs))
    return Stepped(prepare_env(EnvRequest(given)).open(0))


def words(kwargs):
    return "".join(f" env_kwargs.{key}={value}" for key, value in kwargs.items())


def run(envs, steps):
    return [envs.step(np.full((len(envs.episodes.is_starting), 1), 0.5, np.float32)) for _ in range(steps)]


@pytest.mark.parametrize(
    ("env", "kwargs", "cause"),
    [
        ("Match", {"trouble": "nan"}, "observation[0] was nan"),
        ("Match", {"trouble": "inf_reward"}, "the reward was inf"),
        ("Match", {"trouble": "raises"}, "ConnectionError: no simulator"),
        ("Kicked", {}, "unstable. MuJoCo: Nan, Inf or huge value in QVEL"),
        ("Servo", {"trouble": "raises"}, "ConnectionError: no simulator"),
    ],
)
def test_a_step_that_diverges_ends_its_episode_and_is_in_no_statistic(env, kwargs, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    envs = stepped(env, skip_errors="raises" in kwargs.values(), **kwargs)
    steps = run(envs, 6)
    assert [len(step.diverged) for step in steps] == [0, 0, 4] * 2
    before, last = steps[1:3]
    assert (last.next_obs == before.obs).all()
    assert (last.reward.any(), last.terminated.any(), last.done.all()) == (False, False, True)
    assert (envs.episodes.divergences.count, envs.episodes.recent.finished) == (8, 0)
    assert [total.samples for total in envs.envs.take_metrics().values()] == [16]
    assert cause in str(envs.episodes.divergences.first)
    assert envs.episodes.divergences.first.actions.tolist() == [[0.5]] * 3
    assert not list(tmp_path.iterdir())  # MuJoCo has written no log.


@pytest.mark.parametrize(
    ("env", "trouble"), [("Match", "reset_nan"), ("Match", "reset_raises"), ("Servo", "reset_nan")]
)
def test_an_episode_that_starts_badly_diverges_at_once(env, trouble):
    envs = stepped(env, skip_errors=True, trouble=trouble, rate=0.5)
    steps = run(envs, 30)
    assert envs.episodes.divergences.count and envs.episodes.recent.finished
    assert envs.episodes.divergences.first.length <= 1
    assert all(np.isfinite([step.obs, step.next_obs]).all() for step in steps)


def test_a_task_that_is_unstable_is_caught_on_any_thread_in_training_and_in_evaluation(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = source_of("troubled_envs:Servo", {"rate": 0.5}, 64, 2)
    envs = Stepped(source.open(0))
    is_light = envs.envs.sim.expand("body_mass")[:, 1] < 1
    first = next(step for step in run(envs, 8) if step.diverged)
    assert list(first.diverged) == np.flatnonzero(is_light).tolist()
    policy = trainer(f"env=troubled_envs:Servo {PPO}").policy()
    episode = run_episode(policy, make_env("troubled_envs:Servo", {"rate": 1}), 0, 99)
    assert (episode.ending, episode.cause[:30]) == ("diverged", "the simulation became unstable")
    assert not list(tmp_path.iterdir())


def test_subprocesses_report_the_same_episodes():
    make, spec = (
        partial(load, "troubled_envs:Match", {"trouble": "raises", "rate": 0.5}),
        source_of("troubled_envs:Match", {}, 4, 1).spec,
    )
    found = []
    for processes in (1, 2):
        with closing(GymEnvs(make, spec.inputs, 4, 0, processes, skip_errors=True)) as envs:
            steps = run(Stepped(envs), 13)
        found.append([(slot, episode.seed) for step in steps for slot, episode in step.diverged.items()])
    assert found[0] == found[1]
    assert {slot for slot, _ in found[0]} > {0, 1}


def test_sacs_buffer_holds_no_step_that_diverged():
    running = advance(trainer(f"env=troubled_envs:Match env_kwargs.trouble=nan {WARMING_SAC}"), 48)
    replay = running.engine.algorithm.replay.buffer
    assert (len(replay), running.progress()["diverged"]) == (32, 16)
    assert (replay.rows[:32, -2] < 0).all()  # A step that diverged has the reward 0.


@pytest.mark.parametrize("env", ["Match env_kwargs.trouble=raises health.skip_errors=true", "Servo"])
@pytest.mark.slow
def test_a_resume_keeps_its_bits_and_one_warning_and_the_checkpoint_tell(env, tmp_path):
    text = f"env=troubled_envs:{env} env_kwargs.rate=0.3 {PPO} steps=480"
    unbroken, resumed = advance(trainer(text), 32), trainer(text)
    restored(resumed, saved(unbroken, tmp_path / "early"))
    last = saved(advance(unbroken), tmp_path / "unbroken")
    assert_same_state(saved(advance(resumed), tmp_path / "resumed"), last)
    assert last.manifest["diverged"] == unbroken.history.rows[-1]["diverged"] > 1
    assert sum("an episode diverged" in text for text in unbroken.told) == 1


@pytest.mark.parametrize(("env", "kwargs"), [(Match, {"trouble": "nan"}), (Servo, {})])
def test_the_first_episode_that_diverged_replays_from_a_checkpoint(env, kwargs, tmp_path):
    settings = {"env": env, "env_kwargs": kwargs | {"rate": 0.1}, "num_envs": 4, "network.hidden": [4]}
    with longrein.Trainer(settings | {"ppo": {"rollout": 8, "minibatch": 32, "epochs": 1}}) as running:
        while not running.step()["diverged"]:
            assert running.first_diverged is None
        running.save(tmp_path)
    loaded, instability.cause = longrein.Trainer.load(tmp_path), None
    fine = [np.isfinite(obs).all() and not instability.cause for _, obs in loaded.replay_diverged()]
    assert fine == [True] * len(loaded.first_diverged.actions) + [False]


def test_the_trial_fails_when_divergence_is_common_and_goes_on_under_a_higher_limit(tmp_path):
    running = trainer(f"env=troubled_envs:Servo env_kwargs.rate=1 {PPO} steps=320")
    with pytest.raises(LongreinError, match=r"(?s)health\.max_diverged=0\.2.*unstable.*QACC"):
        advance(running)
    saved(running, tmp_path / "last")
    assert longrein.Trainer.load(tmp_path / "last", {"health.max_diverged": 1}).step()["diverged"] > 20


def test_a_tasks_exception_ends_every_episode_but_is_fatal_only_when_it_recurs():
    running = trainer(f"env=troubled_envs:Servo env_kwargs.trouble=raises health.skip_errors=true {PPO} num_envs=256")
    assert running.step()["diverged"] == 2 * 256
    with pytest.raises(LongreinError, match="Too many episodes diverge"):
        advance(running, 256 * 3 * 25)


def test_the_zeros_that_stand_in_for_a_bad_start_stay_out_of_the_normaliser():
    running = advance(trainer(f"env=troubled_envs:Match env_kwargs.trouble=reset_nan env_kwargs.rate=0.5 {PPO}"), 96)
    assert running.engine.collector.normalizer.rms.samples == 96 - running.progress()["diverged"] < 96


def test_the_last_whole_iteration_is_saved_from_an_environment_that_stays_broken(tmp_path, monkeypatch):
    running = advance(trainer(f"env=troubled_envs:Match {PPO}"), 32)
    whole = saved(running, tmp_path / "whole")
    monkeypatch.setattr(Match, "draw", lambda _: 1 / 0)
    with pytest.raises(LongreinError, match="ZeroDivisionError"):
        running.step()
    assert_same_state(saved(running, tmp_path / "after"), whole)


def test_an_exit_in_the_first_checks_close_is_an_error(monkeypatch):
    monkeypatch.setattr(Match, "close", lambda _: sys.exit(0))
    with pytest.raises(LongreinError, match=re.escape("sys.exit(0) was called")):
        source_of("troubled_envs:Match", {}, 2, 1)


def test_an_exception_names_the_setting_that_skips_it():
    with pytest.raises(LongreinError, match=re.escape("health.skip_errors=true")):
        trainer(f"env=troubled_envs:Servo env_kwargs.trouble=raises {PPO}").step()


def test_one_bad_model_among_many_is_rare_and_a_late_outbreak_is_common():
    divergences, episode = Divergences(50), DivergedEpisode("it broke.", 1, np.zeros(0))
    for index in range(5000):
        divergences.record(index % 50, None)
        divergences.record(0, episode)
    divergences.check(0.2)
    for slot in range(20):
        divergences.record(slot, episode)
    with pytest.raises(LongreinError, match="it broke"):
        divergences.check(0.2)


@pytest.mark.slow
@pytest.mark.usefixtures("optimized")
def test_rare_instability_costs_under_a_tenth_of_the_return():
    text = "env=troubled_envs:Servo num_envs=32 steps=60000 env_kwargs.rate="
    stable, unstable = (advance(trainer(f"{text}{rate}")) for rate in (0, 0.004))
    assert unstable.progress()["diverged"] >= 5
    assert unstable.progress()["return_mean"] > 0.9 * stable.progress()["return_mean"] > 17
    # On its way out, a position passes through values up to 100, which are no outliers yet.
    assert (unstable.policy().normalizer.std < 4 * stable.policy().normalizer.std).all()


@pytest.mark.slow
@pytest.mark.parametrize("algo", [PPO, WARMING_SAC.replace("warmup=1000", "warmup=256")], ids=["ppo", "sac"])
def test_the_rllib_engine_keeps_the_same_rule(algo, tmp_path):
    text = f"env=troubled_envs:Match env_kwargs.trouble=nan env_kwargs.rate=0.3 engine=rllib {algo} steps=320"
    with closing(advance(trainer(text))) as running:
        row = running.progress()
        assert row["diverged"] > 0 and row["length_mean"] == 10
        assert running.engine.obs_normalizer.rms.samples == row["steps"] - row["diverged"]
        saved(running, tmp_path / "last")
    with longrein.Trainer.load(tmp_path / "last") as loaded:
        assert [np.isnan(obs[0]) for _, obs in loaded.replay_diverged()] == [False, False, False, True]
