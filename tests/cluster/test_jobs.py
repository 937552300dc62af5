"""`ray job submit` on clusters whose head has no CPU, and whose workers have declared GPUs."""

import json
import subprocess

import pytest

from clusters import new_cluster
from commands import longrein, wait_for
from evaluation.kit import pendulum_policy, saved
from launches import assert_as_if_unbroken, launched, project, saves, trial_processes, trials_when
from longrein_experiments.runs.status import status

pytestmark = pytest.mark.ray


def can_hide_a_folder():
    try:
        return subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode == 0
    except FileNotFoundError:
        return False


def test_a_sweep_scales_from_zero_and_outlives_a_node_and_a_job_stop(tmp_path):
    work, settings = project(tmp_path)
    run = tmp_path / "run"
    (work / "sweep.yaml").write_text("seeds: [0, 1]\nsteps: 16384\ncheckpoint: {every: 1s}\nresources: {gpus: 4}\n")

    with new_cluster(token=True) as cluster:

        def submit(name, *command):
            options = ["--no-wait", f"--submission-id={name}", "--working-dir", "."]
            assert cluster.job("submit", *options, "--", "longrein", *command, cwd=work).returncode == 0

        logs = cluster.job_logs

        def kinds():
            return sorted(cluster.autoscaled_nodes().values())

        cluster.start_with_autoscaler(8, gpu=({"CPU": 1, "GPU": 1}, 2), cpu=({"CPU": 1}, 1))

        policy = saved(pendulum_policy(), tmp_path / "policy.safetensors")
        submit("play", "evaluate", policy, "--out", tmp_path / "eval", "--episodes=1", "--videos=0")
        submit("greedy", "train", "sweep.yaml", *settings, "--out", run)
        assert wait_for(kinds)[0] == "cpu"
        wait_for(lambda: "1 core and 4 GPUs, but the autoscaler has no such kind of node" in logs("greedy"))
        assert f"longrein resume {run} resources.cpus=N resources.gpus=N" in logs("greedy")
        cluster.job("stop", "greedy")
        wait_for((tmp_path / "eval/index.html").exists)
        wait_for(lambda: "gpu" not in kinds())

        submit("first", "resume", run, "resources.gpus=auto")
        trials_when(run, lambda _: all(saves(run)))
        wait_for(lambda: kinds() == ["gpu", "gpu"])  # The idle CPU node goes.
        assert {note.read_text().split()[1] for note in tmp_path.glob("ran-*")} == {"0"}

        # A node is lost, and a new one takes its trial.
        lost, processes = next(iter(cluster.autoscaled_nodes())), set(trial_processes(tmp_path))
        for process in [lost, *lost.children(recursive=True)]:
            process.kill()
        wait_for(lambda: set(trial_processes(tmp_path)) - processes)
        before = saves(run)
        trials_when(run, lambda _: all(now > then for now, then in zip(saves(run), before, strict=True)))
        assert kinds() == ["gpu", "gpu"]

        cluster.job("stop", "first")
        said = logs("first")
        assert "Waiting for the autoscaler to add a node with 1 core and 1 GPU." in said
        assert "holds a GPU that JAX cannot use" in said
        assert "Trying again" in said
        assert "\x1b" not in said.partition("Launching on Ray")[2]
        records = [json.loads(file.read_text()) for file in run.glob("trials/*/trial.json")]
        assert [(record["state"], record["steps"]) for record in records] == [("interrupted", s) for s in saves(run)]
        assert_as_if_unbroken(run, tmp_path, 16384, finished=False)
        wait_for(lambda: kinds() == [])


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
