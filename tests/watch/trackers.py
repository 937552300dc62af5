"""A real MLflow server on loopback, and a reader of the logs that W&B's client writes offline."""

import json
import os
import signal
import struct
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import requests

from commands import free_port, is_listening, wait_for
from stores import Link

_BLOCK, _HEADER = 2**15, 7  # Of LevelDB's log format.


class MlflowServer:
    """Longrein reaches it through `link`, and the test directly."""

    def __init__(self, port, folder):
        self.link, self._api, self._folder = Link("127.0.0.1", port), f"http://127.0.0.1:{port}/api/2.0/mlflow", folder

    def runs(self, experiment):
        """By name, with `params` and `tags` as dicts."""
        found = requests.get(f"{self._api}/experiments/get-by-name", {"experiment_name": experiment}, timeout=60).json()
        if "experiment" not in found:
            return {}
        query = {"experiment_ids": [found["experiment"]["experiment_id"]]}
        runs = requests.post(f"{self._api}/runs/search", json=query, timeout=60).json().get("runs", [])
        by_name = {
            run["info"]["run_name"]: run["info"]
            | {part: {one["key"]: one["value"] for one in ones} for part, ones in run["data"].items()}
            for run in runs
        }
        assert len(by_name) == len(runs), "A trial has several runs."
        return by_name

    def history(self, run, column):
        query = {"run_id": run["run_id"], "metric_key": column, "max_results": 25_000}
        metrics = requests.get(f"{self._api}/metrics/get-history", query, timeout=60).json().get("metrics", [])
        return sorted((int(metric["step"]), metric["value"]) for metric in metrics)

    def artifacts(self, run):
        folder = self._folder / "artifacts" / run["experiment_id"] / run["run_id"] / "artifacts"
        return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@contextmanager
def mlflow_server(folder):
    port = free_port()
    command = [Path(sys.executable).with_name("mlflow"), "server", "--host=127.0.0.1", f"--port={port}", "--workers=1"]
    command += ["--backend-store-uri=sqlite:///mlflow.db", "--artifacts-destination=artifacts"]
    env = os.environ | {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log, start_new_session=True) as server,
    ):
        try:
            wait_for(lambda: server.poll() is not None or is_listening(port))
            assert server.poll() is None, (folder / "log").read_text()
            yield MlflowServer(port, folder)
        finally:
            os.killpg(server.pid, signal.SIGKILL)


def wandb_runs(folder):
    """By name: the ids, groups, config, rows, artifacts and exit codes of all its offline folders."""
    runs = {}
    for file in sorted(Path(folder).glob("wandb/offline-run-*/*.wandb")):
        records = list(_records(file.read_bytes()))
        first = next(record.run for record in records if record.HasField("run"))
        run = runs.setdefault(first.display_name, {"ids": set(), "config": {}, "rows": [], "files": [], "exits": []})
        run["ids"].add(first.run_id)
        run["group"] = first.run_group
        for record in records:
            run["config"] |= _values(record.config.update)
            run["files"] += [entry.path for entry in record.artifact.manifest.contents]
            if record.HasField("history"):
                run["rows"].append(_values(record.history.item) | {"_step": record.history.step.num})
            if record.HasField("exit"):
                run["exits"].append(record.exit.exit_code)
    return runs


def _values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def _records(log):
    from wandb.proto.wandb_internal_pb2 import Record

    position, data = _HEADER, b""  # The file has a header of its own.
    while position + _HEADER <= len(log):
        if (room := _BLOCK - position % _BLOCK) < _HEADER:
            position += room
            continue
        _, length, kind = struct.unpack_from("<IHB", log, position)
        data += log[position + _HEADER : position + _HEADER + length]
        position += _HEADER + length
        if kind in (1, 4):  # A whole record, or the last part of one.
            yield Record.FromString(data)
            data = b""
