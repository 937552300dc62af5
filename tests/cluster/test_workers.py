"""Tests a trial whose Ray workers are lost, frozen and added."""

import math
import signal
from dataclasses import replace

import pytest
import ray

from clusters import new_cluster
from commands import longrein, wait_for
from launches import assert_as_if_unbroken, launched, project, running_past, saves, trial_processes
from longrein_base.errors import ProcessLostError
from longrein_cluster.runtime.connect import connect
from longrein_cluster.tuning.worker_room import WorkerRoom, advice_on_shards
from longrein_cluster.workers import RayWorkers
from longrein_training.configure.trial import make_trial_spec
from longrein_training.envs.interface import EnvRequest
from longrein_training.envs.kinds import prepare_env
from trainers import settings

SHARDED = 'shards=4 overlap=true stages=[{"until":128,"gamma":0.8}]'


@pytest.mark.parametrize(
    ("given", "cpus", "room", "counts"),
    [
        ("shards=1", 16, WorkerRoom(48, math.inf), (1, 0)),
        ("shards=16", 2, WorkerRoom(0, 0), (2, 0)),
        ("shards=16", 4, WorkerRoom(4, 4), (4, 4)),
        ("shards=16", 4, WorkerRoom(math.inf, math.inf), (4, 12)),
        ("shards=16 resources.workers=1", 4, WorkerRoom(4, 4), (1, 0)),
        ("shards=16 resources.workers=8", 2, WorkerRoom(0, 0), (8, 0)),
        ("shards=16 resources.workers=8", 2, WorkerRoom(4, math.inf), (4, 4)),
        ("shards=16 resources.workers=8", 2, WorkerRoom(math.inf, math.inf), (2, 6)),
        ("shards=16 resources.workers=16", 1, WorkerRoom(0, 0), (8, 0)),
    ],
)
def test_workers_take_the_trials_own_cores_first_and_share_them_only_on_request(given, cpus, room, counts):
    assert room.counts(settings(f"env=Pendulum-v1 {given}"), cpus) == counts


@pytest.mark.parametrize(
    ("given", "step_seconds", "cores", "advice"),
    [
        ("num_envs=256", 1e-4, 24, "give shards=16."),
        ("num_envs=256", 1e-5, 24, "give shards=4."),
        ("num_envs=16", 1e-5, 24, None),
        ("num_envs=256 shards=8", 1e-4, 24, None),
        ("num_envs=256", 1e-4, 4, None),
        ("num_envs=2", 1, 64, None),
    ],
)
def test_a_trial_that_leaves_most_cores_idle_is_told_the_shards_to_give(given, step_seconds, cores, advice):
    wanted = settings(f"env=Pendulum-v1 {given}")
    env = replace(prepare_env(EnvRequest(wanted)).spec, step_seconds=step_seconds)
    said = advice_on_shards(make_trial_spec(wanted, env), cores, 0)
    assert said.endswith(advice) if advice else said is None


@pytest.mark.ray
def test_a_trial_outlives_a_killed_and_a_frozen_worker_and_ends_on_others_with_the_same_bits(tmp_path, ray_address):
    work, given = project(tmp_path)
    run, given = tmp_path / "run", [*given, *SHARDED.split(), "steps=8192", "checkpoint.every=64"]
    given += ["resources.cpus=1", "resources.workers=2", "health.hang_timeout=3s"]
    with launched("train", *given, "--out", run, "--address", ray_address, cwd=work) as driver:
        for harm in (signal.SIGKILL, signal.SIGSTOP):
            running_past(run, 0, driver)
            workers = wait_for(lambda: found if len(found := trial_processes(tmp_path)) == 2 else None)
            assert not any("jax" in mapped.path for mapped in workers[0].memory_maps())
            workers[0].send_signal(harm)
            wait_for(lambda: not set(workers) & set(trial_processes(tmp_path)))  # noqa: B023
        running_past(run, saves(run)[0], driver)
        driver.terminate()
        assert driver.output().count("Trying again") == 2
    (tmp_path / "hurry").touch()
    steps = saves(run)[0] + 512
    said = longrein("resume", run, "resources.workers=3", f"steps={steps}", "--address", ray_address, cwd=work).stderr
    assert "as 4 shards on" in said
    assert_as_if_unbroken(run, tmp_path, steps, more=SHARDED)


@pytest.mark.ray
def test_a_worker_that_cannot_start_is_tried_twice_and_then_named(ray_address, tmp_path, monkeypatch):
    @ray.remote
    class Broken:
        def __init__(self, *arguments):
            with (tmp_path / "starts").open("a") as starts:
                starts.write("1")
            raise ImportError("libsimulator.so")

        def answer(self):
            pass

    monkeypatch.setattr("longrein_cluster.workers.ShardWorker", Broken)
    with connect(ray_address), pytest.raises(ProcessLostError, match="ImportError: libsimulator"):
        wait_for(RayWorkers(0, 1, 1, 60).plan_moves)
    assert (tmp_path / "starts").read_text() == "11"


@pytest.mark.ray
def test_workers_come_from_the_autoscaler_beside_a_learner_on_a_gpu_node_and_a_lost_node_is_replaced(tmp_path):
    work, given = project(tmp_path)
    run = tmp_path / "run"
    with new_cluster(token=False) as cluster:
        cluster.start_with_autoscaler(60, gpu=({"CPU": 1, "GPU": 1}, 1), cpu=({"CPU": 1}, 1))
        joined = {"cwd": work, "env": cluster.env | {"RAY_ADDRESS": cluster.address}}
        given += ["shards=2", "steps=16384", "checkpoint.every=64"]
        with launched("train", *given, "--out", run, **joined) as driver:
            workers = wait_for(lambda: found if len(found := trial_processes(tmp_path)) == 2 else None)
            node = next(raylet for raylet, kind in cluster.autoscaled_nodes().items() if kind == "cpu")
            family = [node, *node.children(recursive=True)]
            assert len(set(workers) & set(family)) == 1
            for process in family:
                process.kill()
            wait_for(lambda: len(set(trial_processes(tmp_path)) - set(workers)) == 2)
            running_past(run, saves(run)[0] + 128, driver)
            driver.terminate()
            assert "Trying again" in driver.output()
    assert_as_if_unbroken(run, tmp_path, 16384, finished=False, more="shards=2")
