"""One trial over two nodes with declared GPUs."""

import pyarrow.parquet as pq
import pytest

import longrein
from clusters import new_cluster
from launches import launched, project, running_past, saves, trial_processes
from launches_without_ray import working_in
from longrein_experiments.runs.status import status

pytestmark = pytest.mark.ray


def test_two_learners_and_runners_on_two_nodes_resume_in_one_process(tmp_path, capsys):
    work, settings = project(tmp_path)
    run = tmp_path / "run"
    spread = "rllib.num_env_runners=2 rllib.num_learners=2 rllib.placement_strategy=SPREAD resources.gpus=2"
    given = [*settings, *f"engine=rllib {spread} steps=1e9 checkpoint.every=256".split(), "--out", run]
    with new_cluster(token=False) as cluster:
        cluster.start_head()
        cluster.start_worker("a")
        cluster.start_worker("b")
        with launched("train", *given, "--address", cluster.address, cwd=work, env=cluster.env) as process:
            running_past(run, 0, process)
            assert {runner.environ()["NODE"] for runner in trial_processes(tmp_path)} == {"a", "b"}
            process.terminate()
            said = process.output()
    assert "2 env runners on 2 nodes, with 2 learners on cpu" in said
    assert "holds a GPU that torch cannot use" in said or pytest.importorskip("torch").backends.cuda.is_built()
    assert "Trying again" not in said

    (tmp_path / "hurry").touch()
    stopped = saves(run)[0]
    changes = {"steps": stopped + 128, "rllib.num_env_runners": 0, "rllib.num_learners": 0, "resources.gpus": "auto"}
    with working_in(work):
        longrein.resume(run, changes)
    assert f"resuming at step {stopped:,}" in capsys.readouterr().err
    (trial,) = status(run).trials
    steps = pq.read_table(trial.metrics)["steps"].to_pylist()
    assert (trial.state, steps) == ("done", sorted(set(steps)))
