"""What an iteration copies between the host and the devices. copies.py says how that is seen on a CPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from longrein_training.anywhere import anywhere
from longrein_training.health.blow_ups import BlowUps, judge
from longrein_training.health.rule import DivergedEpisode
from longrein_training.obs.statistics import RunningMeanStd
from longrein_training.rollout.episodes import EpisodeLog
from longrein_training.state import flatten

TESTS = Path(__file__).parents[1]
STORMY = "env=copies:Stormy num_envs=2048 ppo.rollout=8 ppo.minibatch=8192 ppo.epochs=1 network.hidden=8"
ON_HOST = "env=toy_envs:Toy num_envs=16 ppo.rollout=64 ppo.epochs=2 network.hidden=64"


@pytest.fixture(scope="module")
def counted():
    flags = f"{os.environ.get('XLA_FLAGS', '')} --xla_force_host_platform_device_count=2"
    env = os.environ | {"XLA_FLAGS": flags, "TF_CPP_MIN_LOG_LEVEL": "1"}
    command = [sys.executable, TESTS / "copies.py", f"{STORMY} network.history=2", ON_HOST]
    return [json.loads(line) for line in subprocess.check_output(command, env=env).splitlines()]


@pytest.mark.slow
def test_an_iteration_on_an_mjx_task_copies_only_its_metrics_whatever_happens_in_it(counted):
    """Allow so few bytes that copying even one flag for each of the 2,048 environments would fail."""
    assert counted[0]["diverged"] > 50
    assert 0 < counted[0]["sent"] < 100
    assert 0 < counted[0]["fetched"] < 300


@pytest.mark.slow
def test_a_learner_with_environments_on_the_host_gets_each_rollout_once_and_gives_the_actor_once(counted):
    sent, fetched, weights = (counted[1][name] for name in ("sent", "fetched", "weights"))
    # Two observations, the actor's output, the action, the reward, the weight, two flags, and a place in each epoch.
    rollout = 16 * 64 * (6 * 4 + 2 + 2 * 4)
    assert rollout <= sent < rollout + 100
    assert weights <= fetched < weights + 100


def test_the_health_rules_and_the_statistics_give_on_a_device_what_they_give_in_numpy():
    @anywhere
    def review(rows, reward, done, diverged, peaks, rms):
        peaks, reward, verdict = judge(peaks, reward, done, diverged, False, lambda: abs(rows).max(-1) > 1e6)
        return peaks, rms.update_without_outliers(rows, verdict.is_suspect, ~verdict.is_void), reward, verdict

    def outcome(place):
        rng, shape, results = np.random.default_rng(0), (30, 50), {}
        peaks, rms, log = BlowUps(50, False).peaks, RunningMeanStd.create(3), EpisodeLog(50)
        for index in range(4):
            rows = rng.normal(5, 2, (*shape, 3)) * np.where(rng.random((*shape, 3)) < 0.01, 1e9, 1)
            reward = rng.normal(size=shape) * np.where(rng.random(shape) < 0.02, 100.0 ** (index + 1), 1)
            chance, success = rng.random((2, *shape), np.float32)
            rows, reward, done, diverged = map(
                place, (np.float32(rows), np.float32(reward), chance < 0.1, chance < 0.02)
            )
            peaks, rms, reward, verdict = review(rows, reward, done, diverged, peaks, rms)
            log.record(reward, done, diverged, place(success), [{0: DivergedEpisode("it broke.", 1, np.zeros(0))}])
            results |= flatten(
                {"reward": reward, "verdict": verdict, "peaks": peaks, "rms": rms, "log": log}, str(index)
            )
        return results

    in_numpy, on_device = outcome(np.asarray), outcome(jax.device_put)
    assert in_numpy["3/peaks/has_blown_up"] and in_numpy["3/log/diverged/count"] > 50
    assert in_numpy["3/rms/variance"].max() < 20  # The outliers would make it 1e17.
    for name, expected in in_numpy.items():
        np.testing.assert_allclose(on_device[name], expected, rtol=1e-5, err_msg=name)
        assert on_device[name].dtype == expected.dtype, name
