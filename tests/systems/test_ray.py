"""Ray's autoscaler with jobs, which takes minutes, and its memory monitor, which needs the whole machine."""

import json

import psutil
import pytest

from cluster.test_bad_day import troubled
from clusters import new_cluster
from commands import longrein, wait_for
from evaluation.kit import pendulum_policy, saved
from launches import assert_as_if_unbroken, project, saves, trial_processes, trials_when

pytestmark = pytest.mark.ray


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


def test_a_trial_that_ray_kills_for_its_memory_is_tried_again_and_the_other_goes_on(tmp_path):
    leak, memory = 5 * 10**9, psutil.virtual_memory()
    if memory.available < 3 * leak:
        pytest.skip("The machine has too little memory to leak safely.")
    threshold = 1 - (memory.available - 0.9 * leak) / memory.total
    variables = {"RAY_memory_usage_threshold": f"{threshold:.3f}", "LEAK_BYTES": str(leak)}
    command = [*troubled(tmp_path, "none, leak"), "resources.cpus=1", "--out", "run"]
    said = longrein(*command, cwd=tmp_path, env=variables).stderr
    assert "leak_seed-0: its process was lost" in said
    assert_as_if_unbroken(tmp_path / "run", tmp_path, 1024)
