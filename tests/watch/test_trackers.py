import re
import shutil
import sys

import pyarrow.parquet as pq
import pytest

import longrein as api
from commands import FIXTURES, longrein, wait_for
from launches import assert_as_if_unbroken, launched, project, running_past
from longrein_base.storage import Location
from longrein_experiments.runs.reading import open_run, read_trials
from longrein_experiments.tracking.ledger import Ledger, identity
from longrein_experiments.tracking.processes import _Process, catch_up, tracked
from longrein_experiments.tracking.to_mlflow import Mlflow
from longrein_experiments.tracking.uploader import Uploader
from watch.driven import EVALUATE, Driven, launch, new_run, settle
from watch.trackers import wandb_runs

pytestmark = pytest.mark.slow
AWKWARD = {"env/speed (m/s)": 1, "env/speed [m/s]": 2, "env/../up": 3, "env/none": float("nan")}


@pytest.fixture(autouse=True)
def kept_environment(monkeypatch):
    """The tracker's process sets these for itself, and here that is the test's."""
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")


def test_mlflow_gets_a_step_once_its_checkpoint_and_evaluation_are_in_and_catches_up_after_an_outage(
    tmp_path, server, experiment
):
    supervisor = launch(run := new_run(tmp_path / "walk", evaluate=EVALUATE, seeds=[0, 1], lr=0.5))
    trial, uploader = Driven(supervisor), Uploader(run.location, "mlflow", Mlflow(run.location), print)

    def sent(column="return_mean"):
        uploader.sync(is_last=False)
        return [steps for steps, _ in server.history(server.runs(experiment)["seed-0"], column)]

    trial.reach(100, AWKWARD)
    assert sent() == []
    trial.reach(200, evaluate=True, save=True)
    assert sent() == [100]
    settle(supervisor)
    assert (sent(), sent("eval/return_mean")) == ([100, 200], [200])
    for steps in range(201, 600):
        trial._history.rows.append({"steps": steps, "seconds": steps / 100, "return_mean": 0})
    trial.reach(600, evaluate=True, save=True)
    with server.link.cut(), pytest.raises(Exception, match="API request"):
        uploader.sync(is_last=False)
    assert sent() == [100, *range(200, 600)]
    supervisor.close()
    uploader.sync(is_last=True)
    assert server.runs(experiment)["seed-0"]["status"] == "KILLED"

    shutil.move(tmp_path / "walk", tmp_path / "moved")
    run = open_run(Location.parse(tmp_path / "moved")).with_changes({"lr": 0.25})
    trial, uploader = Driven(supervisor := launch(run)), Uploader(run.location, "mlflow", Mlflow(run.location), print)
    settle(supervisor)  # Before the trial's first report.
    assert sent("eval/return_mean") == [200, 600]
    trial.reach(800)
    assert sent() == [100, *range(200, 601), 800]
    runs = server.runs(experiment)
    found, tags = runs["seed-0"], runs["seed-0"]["tags"]
    assert (set(runs), tags["mlflow.parentRunId"]) == ({"walk", "seed-0"}, runs["walk"]["run_id"])
    assert (found["status"], found["params"]["lr"], tags["changed.lr"]) == ("FINISHED", "0.5", "0.25")
    assert sorted(value for name, value in found["metrics"].items() if name.startswith("env")) == [1, 2, 3]
    assert server.artifacts(found)["policy.safetensors"] == run.checkpoints(read_trials(run)[0])[0].policy.read_bytes()


def test_a_tracker_that_hangs_is_left_behind_and_a_resume_sends_the_rest(
    tmp_path, server, experiment, monkeypatch, capsys
):
    Driven(launch(run := new_run(tmp_path / "walk", track=["mlflow"]))).reach(800)
    monkeypatch.setattr("longrein_experiments.tracking.processes._AFTER_TRAINING_SECONDS", 0.1)
    monkeypatch.setattr(server.link, "delay", 3600)
    before = server.link.requests
    with tracked(run):
        wait_for(lambda: server.link.requests > before)
    assert "mlflow is not up to date. To send the rest: longrein resume" in capsys.readouterr().err
    server.link.delay = 0
    api.resume(run.location)
    assert server.history(server.runs(experiment)["walk"], "return_mean") == [(800, 8)]


def test_an_offline_folder_that_was_never_closed_is_replaced_so_that_no_step_is_there_twice(tmp_path, offline):
    trial = Driven(launch(run := new_run(tmp_path / "walk", track=["wandb"], seeds=[0, 1])))
    trial.reach(100, save=True)
    identity(run.location)
    process, ledgers = _Process(run, "wandb"), tmp_path / "walk/tracking"
    wait_for(lambda: any("offline-run" in file.read_text() for file in ledgers.glob("wandb-*.json")))
    process.leave(kill=True)
    trial.reach(800)
    catch_up(run)
    assert len(list(offline.glob("wandb/offline-run-*"))) == 1
    found = wandb_runs(offline)["seed-0"]
    assert ([row["_step"] for row in found["rows"]], found["exits"]) == ([100, 800], [0])
    assert found["group"].startswith("walk-")


def test_a_missing_extra_is_named_before_anything_starts(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(api.InputError, match=r"track=wandb needs the wandb extra"):
        api.train({"env": "Pendulum-v1", "track": "wandb"}, tmp_path / "run")


def test_metrics_reach_mlflow_though_it_cannot_store_files_and_those_follow_later(tmp_path, server, experiment, capsys):
    (store := tmp_path / "store").write_text("A file, where a folder should be.")
    server.add_experiment(experiment, store.as_uri())
    settings = {"evaluate": EVALUATE | {"videos": 1}, "seeds": [0, 1, 2, 3], "track": ["mlflow"]}
    supervisor = launch(run := new_run(tmp_path / "walk", **settings))
    for key in "abcd":
        Driven(supervisor, key).reach(800, evaluate=True)
    settle(supervisor)
    catch_up(run)
    for seed in range(4):
        found = server.runs(experiment)[f"seed-{seed}"]
        assert (found["status"], server.history(found, "return_mean")) == ("FINISHED", [(800, 8)])
    assert re.search(f"The metrics have arrived.*Not a directory: '{store}/", capsys.readouterr().err)
    store.unlink()
    Uploader(run.location, "mlflow", Mlflow(run.location), print).sync(is_last=True)
    assert len(list(store.glob("*/artifacts/videos/800-seed0.mp4"))) == len(list(store.rglob("policy.*"))) == 4


def test_a_copy_that_is_trained_further_gets_a_run_of_its_own(tmp_path, server, experiment):
    def train_on(name, steps, lr):
        run = open_run(Location.parse(tmp_path / name)).with_changes({"lr": lr})
        supervisor = launch(run)
        run.launches[-1]["changes"] = {"lr": lr}
        run.save()
        Driven(supervisor).reach(steps, save=True)
        supervisor.close()
        send(name)

    def send(name):
        location = Location.parse(tmp_path / name)
        Uploader(location, "mlflow", Mlflow(location), print).sync(is_last=True)
        runs = server.all_runs(experiment)
        return sorted((run["run_name"], [at for at, _ in server.history(run, "steps")]) for run in runs)

    new_run(tmp_path / "walk")
    train_on("walk", 100, 0.1)
    shutil.copytree(tmp_path / "walk", tmp_path / "copy")
    assert send("copy") == [("walk", [100])]
    train_on("copy", 200, 0.2)
    train_on("walk", 300, 0.3)
    assert send("copy") == [("copy", [100, 200]), ("walk", [100, 300])]

    shutil.copytree(tmp_path / "walk", tmp_path / "far")
    train_on("walk", 400, 0.4)
    (tmp_path / "walk").rename(tmp_path / "unseen")  # As from another machine.
    train_on("far", 500, 0.5)
    assert send("far")[1:] == [("walk", [100, 300, 400]), ("walk", [100, 300, 500])]


def test_the_formats_of_the_tracking_folder_open_a_damaged_one_is_empty_and_a_newer_one_is_refused(tmp_path):
    run = Location.parse(shutil.copytree(FIXTURES / "periodic-v1", tmp_path / "run"))
    (file,), destination = tmp_path.glob("run/tracking/wandb-*.json"), "None None longrein False"
    for version in (1, 2):
        if version == 2:
            shutil.copytree(FIXTURES / "tracking-v2", tmp_path / "run/tracking", dirs_exist_ok=True)
        assert identity(run) == ("14356ff7d6844686a5cdced88859ac0a", "run")
        assert Ledger(run, "wandb", destination).entries["seed-0"].steps == 512
    file.write_text('{"format_version": 1, "trials": []}')
    assert Ledger(run, "wandb", destination).entries == {}
    file.write_text('{"format_version": 3}')
    with pytest.raises(api.InputError, match="newer Longrein"):
        Ledger(run, "wandb", destination)


@pytest.mark.ray
def test_through_a_kill_each_step_and_evaluation_is_there_once_and_no_weight_changes(
    tmp_path, ray_address, server, experiment, offline
):
    work, settings = project(tmp_path)
    settings += ["steps=1280", "checkpoint.every=384", "track=mlflow,wandb", "resources.cpus=4"]
    settings += ["evaluate.every=256", "evaluate.episodes=2", "evaluate.env_kwargs.max_episode_steps=5"]
    options, out = {"cwd": work, "env": {"RAY_ADDRESS": ray_address}}, tmp_path / "run"
    with launched("train", *settings, "--out", out, **options) as process:
        running_past(out, 0, process)
    (tmp_path / "hurry").touch()
    said = longrein("resume", out, **options).stderr
    assert "resuming at step" in said
    assert "Warning" not in said
    assert_as_if_unbroken(out, tmp_path, 1280)

    rows = pq.read_table(out / "trials/seed-0/metrics.parquet").to_pylist()
    assert [(row["steps"], row["eval/length_mean"]) for row in rows] == [(steps, 5) for steps in range(256, 1281, 256)]
    (in_mlflow,), (in_wandb,) = server.runs(experiment).values(), wandb_runs(offline).values()
    for column in ("kl", "eval/return_mean"):
        expected = [(row["steps"], row[column]) for row in rows]
        assert server.history(in_mlflow, column) == expected
        assert [(row["_step"], row[column]) for row in in_wandb["rows"]] == expected
    videos = {f"videos/{file.name}": file.read_bytes() for file in out.glob("trials/seed-0/eval/*.mp4")}
    artifacts = server.artifacts(in_mlflow)
    assert (len(videos), artifacts.keys() - videos.keys()) == (5, {"policy.safetensors", "best.safetensors"})
    assert videos.items() <= artifacts.items()
    assert {file.read_bytes() for file in offline.glob("wandb/offline-run-*/files/media/**/*.mp4")} == {
        *videos.values()
    }
    assert (len(in_wandb["ids"]), in_wandb["config"]["gamma"], in_mlflow["params"]["gamma"]) == (1, 0.9, "0.9")
    assert (sorted(in_wandb["files"]), in_wandb["exits"][-1]) == (["best.safetensors", "policy.safetensors"], 0)
