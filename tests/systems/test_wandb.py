"""W&B's real client, offline and online, against a stand-in for its server."""

import subprocess
import sys

from longrein_experiments.tracking.processes import catch_up
from stores import running
from watch.driven import Driven, launch, new_run
from watch.trackers import wandb_runs, wandb_server


def test_offline_and_online_launches_and_a_sync_give_one_curve(tmp_path, monkeypatch):
    def train_on(steps, mode):
        monkeypatch.setenv("WANDB_MODE", mode)
        Driven(supervisor := launch(run)).reach(steps, save=True)
        supervisor.close()
        catch_up(run)

    def offline_folders():
        return list(tmp_path.glob("walk/tracking/wandb/offline-run-*"))

    monkeypatch.chdir(tmp_path)
    run = new_run(tmp_path / "walk", track=["wandb"])
    with wandb_server() as (address, histories):
        variables = {"BASE_URL": address, "API_KEY": "0" * 40, "ERROR_REPORTING": "false"}
        for name, value in (variables | dict.fromkeys(("DATA_DIR", "CACHE_DIR", "CONFIG_DIR"), str(tmp_path))).items():
            monkeypatch.setenv(f"WANDB_{name}", value)
        train_on(100, "offline")
        assert len(offline_folders()) == 1  # In the run's folder, which outlasts a Ray job.
        train_on(200, "online")
        assert (histories(), offline_folders()) == ([[100, 200]], [])
        for steps in (250, 300):
            train_on(steps, "offline")
        monkeypatch.setenv("WANDB_MODE", "online")
        subprocess.run([sys.executable, "-m", "wandb", "sync", *offline_folders()], check=True, timeout=120)
        train_on(400, "online")
        assert histories() == [[100, 200, 250, 300, 400]]


def test_the_offline_folder_of_a_run_in_a_bucket_goes_to_the_bucket(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with running("s3") as server:
        folders = {f"WANDB_{name}_DIR": str(tmp_path) for name in ("DATA", "CACHE", "CONFIG")}
        for name, value in (server.variables | folders | {"WANDB_MODE": "offline"}).items():
            monkeypatch.setenv(name, value)
        run = new_run(server.new_bucket() / "walk", track=["wandb"])
        Driven(launch(run)).reach(800)
        catch_up(run)
        fetched = (run.location / "tracking").download(tmp_path / "laptop")
    assert [row["_step"] for row in wandb_runs(fetched)["walk"]["rows"]] == [800]
