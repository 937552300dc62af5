"""A real MLflow server on loopback, a stand-in for W&B's, and a reader of the logs that its client writes offline."""

import gzip
import json
import os
import signal
import struct
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import requests

from commands import free_port, is_listening, wait_for
from stores import Link

_BLOCK, _HEADER = 2**15, 7  # Of LevelDB's log format.


class MlflowServer:
    """Longrein reaches it through `link`, and the test directly."""

    def __init__(self, port, folder):
        self.link, self._api, self._folder = Link("127.0.0.1", port), f"http://127.0.0.1:{port}/api/2.0/mlflow", folder

    def add_experiment(self, name, artifact_location):
        query = {"name": name, "artifact_location": artifact_location}
        requests.post(f"{self._api}/experiments/create", json=query, timeout=60).raise_for_status()

    def runs(self, experiment):
        """Give an experiment's runs by their names."""
        runs = self.all_runs(experiment)
        by_name = {run["run_name"]: run for run in runs}
        assert len(by_name) == len(runs), "A trial has several runs."
        return by_name

    def all_runs(self, experiment):
        """List an experiment's runs, with their `params` and `tags` as dicts."""
        found = requests.get(f"{self._api}/experiments/get-by-name", {"experiment_name": experiment}, timeout=60).json()
        if "experiment" not in found:
            return []
        query = {"experiment_ids": [found["experiment"]["experiment_id"]]}
        runs = requests.post(f"{self._api}/runs/search", json=query, timeout=60).json().get("runs", [])
        return [
            run["info"] | {part: {one["key"]: one["value"] for one in ones} for part, ones in run["data"].items()}
            for run in runs
        ]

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


class _WandbHandler(BaseHTTPRequestHandler):
    """Keeps each run's history as the client sends it: as lines at an offset. One answer serves all other queries."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        request = json.loads(gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body)
        if self.path.endswith("/file_stream"):
            if sent := request.get("files", {}).get("wandb-history.jsonl"):
                lines = self.server.histories.setdefault(self.path.split("/")[-2], [])
                lines[sent["offset"] : sent["offset"] + len(sent["content"])] = sent["content"]
            return self._answer({})
        name = (request.get("variables") or {}).get("name")
        lines, project = self.server.histories.get(name, []), {"name": "longrein", "entity": {"name": "me"}}
        run = {"id": name, "name": name, "project": project, "config": "{}", "wandbConfig": '{"t": 1}'}
        run |= {"historyLineCount": len(lines), "historyTail": json.dumps(lines[-1:]), "summaryMetrics": "{}"}
        run |= {"eventsLineCount": 0, "logLineCount": 0, "eventsTail": "[]"}
        data = {"viewer": {"id": "1", "entity": "me"}, "serverInfo": {"features": []}, "upsertBucket": {"bucket": run}}
        data |= {"model": project | {"bucket": run if lines else None}, "createRunFiles": {"files": []}}
        return self._answer({"data": data})

    def _answer(self, content):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def log_message(self, *_):
        pass


@contextmanager
def wandb_server():
    """Gives its address, and a function that lists the steps of each run's history."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _WandbHandler) as server:
        server.histories = histories = {}
        threading.Thread(target=server.serve_forever).start()
        try:
            address = f"http://127.0.0.1:{server.server_port}"
            yield address, lambda: [[json.loads(line)["_step"] for line in lines] for lines in histories.values()]
        finally:
            server.shutdown()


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
