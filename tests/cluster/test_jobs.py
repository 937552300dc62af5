"""`ray job submit` on a cluster whose head has no CPU, and whose worker has a declared GPU."""

import subprocess

import pytest

from clusters import new_cluster
from commands import longrein, wait_for
from launches import assert_as_if_unbroken, launched, project, saves, trials_when
from longrein_experiments.runs.status import status

pytestmark = pytest.mark.ray


def can_hide_a_folder():
    try:
        return subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode == 0
    except FileNotFoundError:
        return False


def test_a_command_waits_for_workers_to_join_and_its_run_outlives_the_whole_cluster(tmp_path, ray_address):
    work, settings = project(tmp_path)
    run, private = tmp_path / "run", tmp_path / "private"
    private.mkdir()
    hide = ["unshare", "--mount", "sh", "-c", f'mount -t tmpfs none {private} && exec "$@"', "-"] * can_hide_a_folder()
    with new_cluster(token=False) as cluster:
        cluster.start_head()
        refused = cluster.job("submit", "--working-dir", ".", "--", "longrein", "train", *settings, cwd=work)
        assert "Ray's temporary folder" in refused.stdout, refused.stderr

        joined = {"cwd": work, "env": cluster.env | {"RAY_ADDRESS": cluster.address}}
        train = ["train", *settings, "steps=4096", "checkpoint.every=256", "resources.gpus=0.5"]
        with launched(*train, "--out", run, **joined) as driver:
            wait_for(lambda: "Waiting for a node with 1 core to join" in driver.output_so_far())
            cluster.start_worker("a", prefix=hide)
            trials_when(run, lambda _: all(saves(run)), driver)
            if hide:
                unseen = longrein("train", "env=Pendulum-v1", "--out", private / "run", code=2, **joined)
                assert "cannot see" in unseen.stderr
                assert not (private / "run/run.json").exists()
            cluster.kill_all()
    assert status(run).trials[0].state == "interrupted"

    (tmp_path / "hurry").touch()
    assert "goes on on the CPU" in longrein("resume", run, "--address", ray_address, cwd=work).stderr
    assert_as_if_unbroken(run, tmp_path, 4096)
    if not hide:
        pytest.skip("All passed but the check of a folder that a worker cannot see, which needs `unshare --mount`.")
