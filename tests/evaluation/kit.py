"""Policies, videos and evaluation folders, made without Ray."""

import io
from concurrent.futures import Executor, Future
from dataclasses import replace

import av
import numpy as np
import psutil
import pytest

from longrein_base.storage import Location
from longrein_experiments.evaluation.folder import Folder
from longrein_experiments.evaluation.loading import load_targets
from longrein_experiments.evaluation.selection import select
from longrein_experiments.evaluation.worker import run_chunk
from longrein_policy.file import save_policy
from longrein_policy.heads import BoxHead, ChoiceHead
from longrein_policy.inputs import Input
from longrein_policy.layers import Dense
from longrein_policy.policy import Policy
from longrein_policy.probes import with_own_probes
from policies import random_policy

CORRIDOR = "own_envs:Corridor"


def corridor_policy(memory="gru", env=CORRIDOR, **import_options):
    inputs = Input((2,), ("z",)), Input((), ("a",), (3,))
    return random_policy(inputs, (8,), ChoiceHead((3,), start=(-1,)), memory, env=env, **import_options)


def pendulum_policy(env="Pendulum-v1", **import_options):
    return random_policy((Input((3,)),), (48, 24), BoxHead("tanh", [-2], [2]), env=env, **import_options)


def puck_policy(gain=1.0, **options):
    """It asks for so many times the commanded velocity."""
    layer = Dense(gain * np.eye(3, 2, dtype=np.float32), np.zeros(2, np.float32))
    head = BoxHead("clip", [-1, -1], [1, 1])
    return with_own_probes(Policy((Input((3,)),), None, (layer,), head, env="own_envs:Puck", **options))


def saved(policy, path):
    save_policy(policy, Location.parse(path))
    return path


def fill(
    source, out, episodes, videos=0, seed=0, max_steps=None, each=None, env_kwargs=None, stop_at=None, **import_options
):
    """Do in this process what `evaluate` does in its workers, up to the seed `stop_at`. Gives the seeds run."""
    targets = load_targets(select(Location.parse(source), each), env_kwargs or {}, max_steps, import_options)
    folder, seeds = Folder(Location.parse(out), targets, range(seed, seed + episodes), videos, False), []
    for chunk in folder.missing(workers=2):
        wanted = tuple(seed for seed in chunk.seeds if stop_at is None or seed < stop_at)
        result = run_chunk(replace(chunk, seeds=wanted))
        assert result.failure is None
        seeds += [rendered.episode.seed for rendered in result.episodes]
        folder.add(chunk.target, result)
    folder.save()
    return sorted(seeds)


class InThisProcess(Executor):
    """Runs each call as it is submitted."""

    def submit(self, fn, /, *args, **kwargs):
        future = Future()
        future.set_result(fn(*args, **kwargs))
        return future


def evaluate_in_this_process(monkeypatch):
    """Have `evaluate` run its episodes in the test's own process."""
    monkeypatch.setattr("longrein._evaluate.local_pool", lambda workers: InThisProcess())
    monkeypatch.setattr("longrein._evaluate.connect", lambda *_, **__: pytest.fail("Ray was started"))
    monkeypatch.setattr("longrein_experiments.evaluation.worker.watch_reads", lambda: None)  # It cannot be undone.


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def by_hand(policy, env, seed):
    """The return and the length of an episode, from a plain loop."""
    observation, state, rewards, over = env.reset(seed=seed)[0], None, [], False
    while not over:
        action, state = policy.step(observation, state)
        observation, reward, terminated, truncated, _ = env.step(action)
        rewards.append(float(reward))
        over = terminated or truncated
    return float(np.cumsum(rewards)[-1]), len(rewards)  # Step by step: from Python 3.12, `sum` rounds less.


def decode(video):
    """The frames [time, y, x, 3] and the seconds that each is shown."""
    with av.open(io.BytesIO(video)) as container:
        stream = container.streams.video[0]
        assert (stream.codec_context.name, stream.codec_context.pix_fmt) == ("h264", "yuv420p")  # What browsers play.
        frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(stream)]
        return np.array(frames, np.int16), 1 / float(stream.average_rate)


def assert_shows_motion(video):
    frames, _ = decode(video)
    assert min(frame.std() for frame in frames) > 10
    assert (np.abs(frames[-1] - frames[0]) > 30).mean() > 0.002
