"""Shards and `overlap`, without Ray. tests/cluster/test_workers.py has the real workers."""

import random
import subprocess
import sys

import cloudpickle
import numpy as np
import pytest

import longrein
from longrein_base.errors import InputError
from longrein_policy.file import from_bytes, to_bytes
from longrein_training.envs.interface import EnvRequest
from longrein_training.rollout.acting import HostActing
from longrein_training.rollout.shard import Shard
from longrein_training.rollout.workers import OwnProcess
from longrein_training.trainer import Training
from toy_tasks import Cart
from trainers import advance, assert_same_state, restored, saved, settings, trainer
from troubled_envs import Match

PPO = "num_envs=6 ppo.rollout=5 ppo.minibatch=30 ppo.epochs=2 network.hidden=4 steps=150"
SAC = "algo=sac num_envs=6 sac.rollout=5 sac.warmup=30 sac.batch=8 sac.buffer=60 network.hidden=4 steps=150"
NATIVE = "env=toy_physics:Slide domain_randomization=toy_physics:vary env_kwargs.episode_length=7"
IMAGES = "env=toy_images:TwoCameras network.conv=[[2,8,8]] network.history=2"


def copied(value):
    return cloudpickle.loads(cloudpickle.dumps(value))


class Scattered(OwnProcess):
    """Gives each shard only copies, runs the last one first, and opens the middle one anew before each rollout."""

    def open(self, specs):
        self.specs = copied(specs)
        super().open(self.specs)

    def submit(self, calls):
        super().submit(copied(dict(reversed(calls.items()))))

    def results(self):
        return copied(dict(sorted(super().results().items())))

    def plan_moves(self):
        return [1]

    def move(self):
        self.shards[1].close()
        self.shards[1] = Shard(copied(self.specs[1]), 2)


def shards_of(running):
    return [shard.envs for shard in running.engine.sampler.workers.shards]


@pytest.mark.parametrize(
    "text",
    [
        f"env=toy_tasks:Cart {PPO} network.history=3 network.memory=gru overlap=true",
        f"env=curricula:LevelTask {PPO}",
        f"env=troubled_envs:Match env_kwargs.trouble=nan env_kwargs.rate=0.1 health.max_diverged=1 {PPO}",
        f"{IMAGES} {SAC} overlap=true",
    ],
    ids=["task", "curriculum", "diverging", "images"],
)
def test_neither_where_the_shards_run_nor_a_resume_changes_a_bit(text, tmp_path):
    text += " shards=3"
    unbroken = advance(trainer(text), 60)
    middle = saved(unbroken, tmp_path / "middle")
    scattered = Training(EnvRequest(settings(text)), {}, lambda note: None, Scattered(1))
    assert_same_state(saved(advance(scattered, 60), tmp_path / "scattered"), middle)
    last = saved(advance(unbroken), tmp_path / "last")
    scattered.restore(middle)
    assert_same_state(saved(advance(scattered), tmp_path / "resumed"), last)


@pytest.mark.parametrize("env", ["env=toy_tasks:Cart network.history=3", "env=troubled_envs:Match", IMAGES])
def test_the_learner_lays_out_the_very_rows_that_the_shards_acted_on(env, monkeypatch):
    acted, act = [], HostActing.__call__
    monkeypatch.setattr(HostActing, "__call__", lambda *arguments: acted.append(act(*arguments)) or acted[-1])
    sampler = (running := trainer(f"{env} {PPO} shards=2")).engine.sampler
    finish, is_number, ends = sampler.finish, ~running.engine.algorithm.actor.view.layout.is_image, 0

    def checked_finish():
        nonlocal ends
        rollout = finish()
        expected = np.concatenate([np.concatenate([part.rollout.obs, part.rows[None]]) for part in acted[-2:]], 1)
        found = np.concatenate([rollout.obs, sampler.rows[None]])
        np.testing.assert_array_equal(found[..., is_number], expected[..., is_number])
        ends += rollout.done.sum()
        return rollout

    sampler.finish = checked_finish
    advance(running)
    assert ends


def test_a_handover_that_cannot_replay_an_episode_is_warned_of(monkeypatch):
    monkeypatch.setattr("longrein_training.envs.guarded.MAX_KEPT_ACTIONS", 4)
    told = []
    running = Training(EnvRequest(settings(f"env=Pendulum-v1 {PPO} shards=3")), {}, told.append, Scattered(1))
    advance(running, 30)
    assert told == []
    advance(running, 90)
    assert [note[:50] for note in told] == ["Warning: 2 of 6 environments could not be restored"]


class Drawing(Cart):
    def __init__(self):
        super().__init__()
        self.generators = [np.random.default_rng(0), np.random.RandomState(0), random.Random(0)]


def test_a_tasks_own_generators_differ_between_shards_also_after_a_resume_has_copied_them(tmp_path):
    text = f"env={__name__}:Drawing {PPO}"
    checkpoint = saved(advance(trainer(f"{text} shards=2"), 30), tmp_path / "two")
    for running in (trainer(f"{text} shards=6"), advance(restored(trainer(f"{text} shards=6"), checkpoint), 60)):
        assert len({one.random() for envs in shards_of(running) for one in envs.task.generators}) == 6 * 3


def test_each_shard_has_its_own_task_and_random_numbers_and_knows_the_steps_of_all():
    running = advance(trainer(f"env=toy_tasks:Cart {PPO} shards=2"), 30)
    first, second = shards_of(running)
    assert first.task is not second.task
    assert first.sim.steps == second.sim.steps == 30
    for drawn in (lambda sim: sim.expand("body_mass")[:, 1], lambda sim: sim.memory["goal"]):
        assert len({*drawn(first.sim), *drawn(second.sim)}) == 6
    assert len(set((running.engine.sampler.rows[:, 2] - running.engine.sampler.rows[:, 1]).round(5))) == 6  # Noise.
    assert running.step()["env/lifetime"] == 8


@pytest.mark.parametrize(
    "env",
    [
        "env=troubled_envs:Match env_kwargs.trouble=nan env_kwargs.rate=0.5",
        IMAGES,
        pytest.param(NATIVE + " physics=native", marks=pytest.mark.slow),
    ],
    ids=["gymnasium", "images", "native"],
)
def test_environments_that_are_seeded_by_their_slots_go_on_alike_in_any_number_of_shards(env, tmp_path):
    """Only the rounding of the actor's products may differ."""
    text, rollouts = f"{env} {PPO} health.max_diverged=1", []
    checkpoint = saved(first := advance(trainer(f"{text} shards=2"), 30), tmp_path / "two")
    for running in (first, restored(trainer(f"{text} shards=3"), checkpoint)):
        engine = running.engine
        rollout = engine.collector.collect(engine.state.actor.params, np.full((5, 6, 1), 0.1, np.float32))
        features = engine.algorithm.actor.view.raw(rollout.obs.rows, rollout.obs.frames)
        until_a_new_start = slice(2 if "native" in env else None)  # MJX draws its first states anew on a resume.
        rollouts.append([array[until_a_new_start] for array in (features, rollout.reward, rollout.weight)])
    for found, expected in zip(*rollouts, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize(("before", "after"), [(1, 3), (3, 2), (6, 1)])
def test_a_resume_with_other_shards_keeps_the_learner_every_episode_and_the_tasks_own_state(before, after, tmp_path):
    def per_simulation(running):
        shards = shards_of(running)
        return [
            np.concatenate([get(envs) for envs in shards])
            for get in (
                lambda envs: envs.sim.state,
                lambda envs: envs.sim.expand("body_mass"),
                lambda envs: envs.sim.persistent["lifetime"],
                lambda envs: envs.task.starts,
                lambda envs: envs.task.goals,
                lambda envs: [value for _, value in sorted(envs.task.masses.items())],
                lambda envs: [value for _, value in sorted(envs.task.sizes.items())],
            )
        ]

    text = f"env=curricula:LevelTask {PPO}"
    earlier = advance(trainer(f"{text} shards={before}"), 60)
    for index, envs in enumerate(shards_of(earlier)):
        envs.task.starts += 10 * index + np.arange(envs.sim.nsim)
    checkpoint = saved(earlier, tmp_path / "before")
    later = restored(trainer(f"{text} shards={after}"), checkpoint)

    for found, expected in zip(per_simulation(later), per_simulation(earlier), strict=True):
        np.testing.assert_array_equal(found, expected)
    assert {envs.task.level for envs in shards_of(later)} == {shards_of(earlier)[0].task.level} != {0}
    found, expected = saved(later, tmp_path / "after").arrays(), checkpoint.arrays()
    for name in expected:
        if name.startswith(("learner/", "episodes/", "recent/")):
            np.testing.assert_array_equal(found[name], expected[name], err_msg=name)
    assert advance(later).progress()["length_mean"] == 3


def test_with_overlap_a_rollout_comes_from_the_actor_of_one_update_ago():
    running = trainer(f"env=troubled_envs:Match {PPO} overlap=true lr=0.1 normalize_observations=false")
    advance(running, 30)
    older = from_bytes(to_bytes(running.policy()), "policy")
    advance(running, 60)
    engine = running.engine
    rollout = engine.collector.collect(engine.state.actor.params, np.zeros((5, 6, 1), np.float32))
    shown, acted = rollout.obs.rows[0], rollout.dist_params[0].clip(-1, 1)
    np.testing.assert_allclose(older.act(shown), acted, atol=1e-6)
    assert np.abs(running.policy().act(shown) - acted).max() > 0.01

    log_prob, importance = engine.algorithm.starting_point(engine.state.actor.params, rollout)
    std, earlier_std = (np.exp(params["log_std"]) for params in (engine.state.actor.params, rollout.earlier_params))
    mean = engine.algorithm.actor(engine.state.actor.params, rollout.obs)

    def density(mean, std):
        return (np.exp(-0.5 * ((rollout.raw_action - mean) / std) ** 2) / std)[..., 0]

    np.testing.assert_allclose(np.exp(log_prob), density(mean, std), rtol=1e-4)
    ratio = density(mean, std) / density(rollout.dist_params, earlier_std)
    np.testing.assert_allclose(importance, np.minimum(ratio, 2), rtol=1e-4)


@pytest.mark.usefixtures("optimized")
def test_a_student_learns_from_its_teacher_in_shards_with_overlap():
    learning = "env=troubled_envs:Match num_envs=8 shards=2 overlap=true network.hidden=16 lr=1e-2 gamma=0.1"
    teacher = advance(trainer(f"{learning} ppo.rollout=16 ppo.minibatch=64 ppo.epochs=4 steps=4000")).policy()
    student = trainer(f"{learning} algo=distill distill.teacher=given distill.rollout=16 steps=3000", teacher=teacher)
    shown = np.linspace(-0.9, 0.9, 7)[:, None]
    np.testing.assert_allclose(teacher.act(shown), shown, atol=0.15)
    np.testing.assert_allclose(advance(student).policy().act(shown), teacher.act(shown), atol=0.1)


@pytest.mark.parametrize("overlap", [False, True])
def test_an_error_in_one_shard_leaves_the_last_whole_iteration_of_all(overlap, tmp_path):
    text = f"env=troubled_envs:Match {PPO} shards=3 overlap={overlap}"
    expected = saved(unbroken := advance(trainer(text), 60), tmp_path / "expected")
    running = advance(trainer(text), 30 if overlap else 60)
    env = shards_of(running)[1]._local.envs[1]
    env.advance = lambda action: 1 / 0
    if overlap:  # The rollout that fails is the next iteration's.
        running.step()
    with pytest.raises(InputError, match="ZeroDivisionError"):
        running.step()
    assert_same_state(saved(running, tmp_path / "found"), expected)
    env.advance = env.step
    np.testing.assert_array_equal(advance(running).policy().act([0.5]), advance(unbroken).policy().act([0.5]))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"shards": 4}, "'num_envs' is 6, which 4 shards cannot share evenly. shards=3 would"),
        ({"shards": 2, "resources.workers": 3}, "each worker needs a shard of its own"),
        ({"shards": 2, "engine": "rllib"}, "engine=rllib has neither 'shards' nor 'overlap'"),
        ({"shards": 2, "env": "curricula:Together"}, "changes an attribute of a class"),
        ({"overlap": True, "env": "toy_mjx:Counter", "physics": "jax"}, "physics=jax runs on the learner's device"),
    ],
)
def test_what_cannot_be_shared_out_is_refused(given, message):
    with pytest.raises(InputError, match=message):
        longrein.Trainer({"env": Match, "num_envs": 6} | given)


def test_the_learners_threads_follow_from_the_experiment_alone():
    large = "env=Pendulum-v1 num_envs=4096 ppo.minibatch=16384 network.hidden=[256,256]"
    assert [settings(f"{large} shards={shards}").learner_threads for shards in (1, 8, 64)] == [2, 8, 16]
    assert settings("env=Pendulum-v1 shards=16").learner_threads == 2


@pytest.mark.parametrize("env", ["longrein.robots:Go1Walk", "Pendulum-v1"])
def test_a_shard_of_mujoco_or_gymnasium_collects_without_jax(env, tmp_path):
    class Recorded(OwnProcess):
        def open(self, specs):
            self.spec = specs[1]
            super().open(specs)

        def submit(self, calls):
            (tmp_path / "calls").write_bytes(cloudpickle.dumps((self.spec, calls[1])))
            super().submit(calls)

    text = f"env={env} num_envs=2 shards=2 algo=sac sac.rollout=2 sac.buffer=100 network.hidden=4"
    Training(EnvRequest(settings(text)), {}, lambda note: None, Recorded(1)).step()
    script = """
import pickle, sys
from longrein_training.rollout.shard import Shard
spec, collect = pickle.load(open("calls", "rb"))
(shard := Shard(spec, 1)).reset(0)
print(collect(shard)[0].rollout.reward.shape, "jax" in sys.modules)
"""
    ran = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert ran.stdout == "(2, 1) False\n"
