"""A run's whole life on S3 and on Google Cloud Storage."""

import json
import signal
import time

import pytest

import longrein as api
from commands import longrein, wait_for
from evaluation.kit import decode
from launches import assert_as_if_unbroken, launched, project, running_past, saves, steps_taken, trial_processes
from launches_without_ray import working_in
from longrein_base.storage import Location
from longrein_experiments.report import write_report
from longrein_experiments.runs.reading import open_run, read_trials
from longrein_experiments.runs.sources import source_stamp

pytestmark = pytest.mark.ray


def test_a_run_is_trained_watched_resumed_and_evaluated_by_its_uri_alone(bucket, server, tmp_path, ray_address, capsys):
    work, settings = project(tmp_path)
    run = bucket / "runs" / "one"
    # A profile or a file of the command's machine must not reach the workers, which have none of that name.
    (profiles := tmp_path / "profiles").write_text("[profile laptop]")
    local_only = {"AWS_PROFILE": "laptop", "AWS_CONFIG_FILE": str(profiles), "GOOGLE_APPLICATION_CREDENTIALS": "key"}
    options = {"cwd": work, "env": {"RAY_ADDRESS": ray_address, **local_only}}
    with launched("train", *settings, "steps=6144", "checkpoint.every=1s", "--out", run, **options) as driver:
        running_past(run, 0, driver)
        assert api.status(run).trials[0].state == "running"
        assert not any(local_only.keys() & process.environ().keys() for process in trial_processes(tmp_path))
        with server.link.cut():
            time.sleep(2)  # By now a checkpoint is stuck on its way, and training goes on all the same.
            before = steps_taken(tmp_path)
            wait_for(lambda: steps_taken(tmp_path) > before + 128, timeout=30)
        running_past(run, saves(run)[0], driver)
        driver.send_signal(signal.SIGINT)
        assert "Trying again" not in driver.output()
    assert driver.returncode == 128 + signal.SIGINT
    assert {path.name for path in work.iterdir()} <= {"paced_robot.py", "gravity.txt", "__pycache__"}

    (tmp_path / "hurry").touch()
    watched = source_stamp(run)  # What `serve --watch` and `view --watch` look at.
    (stopped,) = saves(run)
    with working_in(work):
        api.resume(run)
    assert f"resuming at step {stopped:,}" in capsys.readouterr().err
    assert source_stamp(run) != watched
    assert_as_if_unbroken(run, tmp_path, 6144)
    folder = open_run(run)
    assert len(folder.checkpoints(read_trials(folder)[0])) == folder.settings.checkpoint.keep

    arguments = ["--out", run / "eval", "--episodes", 2, "--max-steps", 5, "--json"]
    (video,) = json.loads(longrein("evaluate", run, *arguments, cwd=work).stdout)["videos"]
    assert len(decode(Location.parse(video).read_bytes())[0]) > 1
    assert b"data:video/mp4" in write_report(run).read_bytes()
    api.export(run, bucket / "policy.safetensors")
    assert api.load_policy(bucket / "policy.safetensors").origin["steps"] == 6144
