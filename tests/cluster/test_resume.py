"""Runs that are stopped in every way, with real processes and signals."""

import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import psutil
import pyarrow.parquet as pq
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import longrein as api
from commands import longrein, wait_for
from launches import assert_as_if_unbroken, is_alive, launched, project, running_past, saves, trial_processes
from launches_without_ray import working_in
from longrein_experiments.runs.status import status


@pytest.mark.ray
def test_a_run_stopped_in_every_way_ends_like_an_unbroken_one(tmp_path, ray_address):
    work, settings = project(tmp_path)
    first, run = tmp_path / "first", tmp_path / "moved here" / "a run"
    train = ["train", *settings, "steps=4096", "checkpoint.every=256", "checkpoint.keep=2", "resources.cpus=1"]
    shared = {"cwd": work, "env": {"RAY_ADDRESS": ray_address}}

    # SIGTERM to the whole process group of a command with its own Ray, which listens on loopback only.
    with launched(*train, "--out", first, cwd=work, env={"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}) as driver:
        running_past(first, 256, driver)
        family = psutil.Process(driver.pid).children(recursive=True)
        listeners = [c.laddr.ip for p in filter(is_alive, family) for c in p.net_connections() if c.status == "LISTEN"]
        assert {address.removeprefix("::ffff:") for address in listeners} == {"127.0.0.1"}
        assert status(first).trials[0].state == "running"
        with pytest.raises(api.InputError, match="Another process is training"):
            api.resume(first)
        os.killpg(driver.pid, signal.SIGTERM)
        assert "To go on: longrein resume" in driver.output()
    assert driver.returncode == 128 + signal.SIGTERM
    assert not any(map(is_alive, family))
    trial = status(first).trials[0]
    assert trial.state == "interrupted"
    assert trial.steps == json.loads((first / "trials/seed-0/trial.json").read_text())["steps"]

    # Moved, with a torn newest checkpoint and the torn files of Tune that a release left. The same command again,
    # whose trial is killed, and then the driver.
    torn = Path(trial.checkpoint, "state-000.safetensors")
    os.truncate(torn, torn.stat().st_size // 2)
    for name in ("tuner.pkl", "trainable.pkl", "experiment_state-2026-01-01_00-00-00.json"):
        (first / "checkpoints" / name).write_text('{"torn')
    run.parent.mkdir()
    first.rename(run)
    with launched(*train, "--out", run, **shared) as driver:
        running_past(run, trial.steps, driver)
        (process,) = trial_processes(tmp_path)
        process.kill()
        wait_for(lambda: [other for other in trial_processes(tmp_path) if other != process])
        running_past(run, saves(run)[0], driver)
        driver.kill()
    assert "state-000.safetensors is cut short. Going on from the one before" in driver.output()
    assert "Trying again (1 of 5)" in driver.output()
    assert status(run).trials[0].state == "interrupted"

    # An extension on more cores.
    wait_for(lambda: not trial_processes(tmp_path))
    (tmp_path / "hurry").touch()
    assert "resuming at step" in longrein("resume", run, "steps=4608", "resources.cpus=2", **shared).stderr
    assert_as_if_unbroken(run, tmp_path, 4608)

    assert not first.exists()
    assert len(list(run.glob("checkpoints/*/checkpoint_*"))) == 2
    assert {file.read_text() for file in run.rglob("*.pkl")} == {'{"torn'}
    (trial,) = json.loads(longrein("status", run, "--json").stdout)["trials"]
    assert (trial["state"], trial["steps"], trial["seed"]) == ("done", 4608, 0)
    rows = pq.read_table(trial["metrics"]).to_pydict()
    assert rows["steps"] == list(range(256, 4609, 256))
    assert rows["seconds"] == sorted(rows["seconds"])
    board = EventAccumulator(str(run / "trials/seed-0/tensorboard")).Reload()
    assert [event.step for event in board.Scalars("kl")] == rows["steps"]
    assert json.loads((run / "run.json").read_text())["launches"][-1]["changes"] == {
        "steps": 4608,
        "resources.cpus": 2,
    }


@pytest.mark.ray
def test_a_full_disk_is_a_clear_error_and_spares_the_older_checkpoints(tmp_path, ray_address):
    work, settings = project(tmp_path)
    disk = tmp_path / "disk"
    disk.mkdir()
    if not shutil.which("mount") or subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "small", disk]).returncode:
        pytest.skip("Only root can mount a small disk.")
    try:
        arguments = ["train", *settings, "checkpoint.every=256", "checkpoint.keep=1", "--out", disk / "run"]
        with launched(*arguments, "--address", ray_address, cwd=work) as driver:
            steps = running_past(disk / "run", 0, driver).saved_steps
            while driver.poll() is None:
                subprocess.run(f"cat /dev/zero >> {disk}/filler; sleep 0.05", shell=True, stderr=subprocess.DEVNULL)
        assert "disk is full" in driver.output()
        assert "Traceback" not in driver.output()
        assert driver.returncode == 1
        trial = status(disk / "run").trials[0]
        assert (trial.state, bool(trial.checkpoint)) == ("interrupted", True)
        assert trial.steps >= steps
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_reward_weight_is_changed_in_mid_run_and_a_change_of_spaces_is_refused(tmp_path):
    settings = {"env": "toy_tasks:Cart", "steps": 256, "num_envs": 4, "network.hidden": [4]}
    with working_in(tmp_path):
        api.train(settings | {"ppo.rollout": 64, "ppo.epochs": 1}, "run")
        with pytest.raises(api.InputError, match="change the environment's spaces"):
            api.resume("run", {"env_kwargs.sensors": 2, "steps": 512})
        api.resume("run", {"env_kwargs.weights.effort": -1, "steps": 512})
    assert pq.read_table(status(tmp_path / "run").trials[0].metrics)["reward/effort"].to_pylist() == [-2, -4]
    launches = json.loads((tmp_path / "run/run.json").read_text())["launches"]
    assert launches[-1]["changes"] == {"env_kwargs.weights": {"effort": -1}, "steps": 512}
