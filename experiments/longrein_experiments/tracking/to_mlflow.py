"""Sends trials to MLflow, as its client's environment variables say. The server is asked what it already has."""

import json
import os
import posixpath
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from longrein_base.storage import Location
from longrein_experiments.runs.records import State
from longrein_experiments.tracking.ledger import Entry, digest
from longrein_experiments.tracking.protocol import DEFAULT_PROJECT, Label, Videos
from longrein_training.history import Row
from longrein_training.migrations import Flat

# The client would retry for minutes, and a repeated request can make a second run. The uploader has rounds instead.
_DEFAULTS = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_DISABLE_TELEMETRY": "true"}
_ID_TAG, _HISTORY_TAG = "longrein.id", "longrein.history"
_STATUS = {"done": "FINISHED", "stopped": "FINISHED", "failed": "FAILED"}
_BATCH_METRICS, _KEY_LENGTH, _VALUE_LENGTH = 1000, 250, 6000  # The server's limits.


class Mlflow:
    is_offline = False

    def __init__(self, run: Location) -> None:
        for name, value in _DEFAULTS.items():
            os.environ.setdefault(name, value)
        import mlflow

        self._client = mlflow.MlflowClient()
        self._experiment = os.environ.get("MLFLOW_EXPERIMENT_ID")
        self._experiment_name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or DEFAULT_PROJECT
        self.destination = f"{self._client.tracking_uri} {self._experiment or self._experiment_name}"
        self.where = f"Sending the run to MLflow's experiment {self._experiment or self._experiment_name}."

    def open(self, trial: Label, group: Label | None, settings: Flat, entry: Entry) -> "MlflowTrial":
        from mlflow.entities import Param, RunTag

        if not self._experiment:
            found = self._client.get_experiment_by_name(self._experiment_name)
            self._experiment = found.experiment_id if found else self._client.create_experiment(self._experiment_name)
        tags = {}
        if group:
            parent = self._run_of(group).info
            tags["mlflow.parentRunId"] = parent.run_id
            if parent.status == "RUNNING":  # It only holds the trials, which have the states.
                self._client.set_terminated(parent.run_id)
        run = self._run_of(trial)
        known, values = run.data.params, {_key(key): _text(value) for key, value in settings.items()}
        # A parameter cannot be changed, so a tag has what a resume made of it.
        for key in known.keys() & values.keys():
            if known[key] != values[key] or _key(f"changed.{key}") in run.data.tags:
                tags[_key(f"changed.{key}")] = values[key]
        params = [Param(key, value) for key, value in values.items() if key not in known]
        self._client.log_batch(run.info.run_id, params=params, tags=[RunTag(*tag) for tag in tags.items()])
        self._client.update_run(run.info.run_id, "RUNNING")
        return MlflowTrial(self._client, run.info.run_id, run.info.start_time)

    def _run_of(self, label: Label) -> Any:
        """Find the run of this id that no copy of the folder has taken further, or else make one."""
        assert self._experiment
        wanted = digest(label.id)  # Only hexadecimal digits reach the query.
        found = self._client.search_runs([self._experiment], f"tags.`{_ID_TAG}` = '{wanted}'", order_by=["start_time"])
        for run in found:
            if run.data.tags.get(_HISTORY_TAG, "") in label.history:
                self._client.set_tag(run.info.run_id, _HISTORY_TAG, label.history[-1])
                return run
        tags = {_ID_TAG: wanted, _HISTORY_TAG: label.history[-1]}
        return self._client.create_run(self._experiment, run_name=label.name, tags=tags)


class MlflowTrial:
    def __init__(self, client: Any, run_id: str, start_time: int) -> None:
        self._client, self._id, self._start_time = client, run_id, start_time

    def last_step(self) -> int:
        return int(self._client.get_run(self._id).data.metrics.get("steps", 0))

    def send_rows(self, rows: Sequence[Row], videos: Videos) -> None:
        """Send whole rows in each request, so that the metric `steps` tells what has arrived."""
        from mlflow.entities import Metric

        batch: list[Metric] = []
        for row in rows:
            steps = int(row["steps"])
            if batch and len(batch) + len(row) > _BATCH_METRICS:
                self._client.log_batch(self._id, batch, synchronous=True)
                batch = []
            # Not the clock: a request that timed out may yet arrive, and the server drops only an exact repeat.
            milliseconds = self._start_time + round(1000 * row["seconds"])
            names = sorted(row, key=lambda name: name == "steps")  # Last, as the client splits a very long row.
            batch += [Metric(_key(name), float(row[name]), milliseconds, steps) for name in names]
        self._client.log_batch(self._id, batch, synchronous=True)

    def send_files(self, videos: Videos, policies: Sequence[Path]) -> None:
        stored = {file.path for file in self._client.list_artifacts(self._id, "videos")} if videos else set()
        for video in (video for of_step in videos.values() for video in of_step):
            if f"videos/{video.name}" not in stored:
                with tempfile.TemporaryDirectory() as scratch:
                    self._client.log_artifact(self._id, str(video.download(Path(scratch))), "videos")
        for file in policies:
            self._client.log_artifact(self._id, str(file))

    def close(self, state: State) -> None:
        self._client.set_terminated(self._id, _STATUS.get(state, "KILLED"))


def _key(name: str) -> str:
    """Turn a name into a plain path, since MLflow refuses a whole request for one name that is not."""
    plain = re.sub(r"[^\w./ -]", "_", name)
    if posixpath.normpath(plain) != plain:
        plain = re.sub(r"[./]", "_", plain)
    return name if plain == name and len(name) <= _KEY_LENGTH else f"{plain[: _KEY_LENGTH - 7]}_{digest(name)[:6]}"


def _text(value: Any) -> str:
    return (value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))[:_VALUE_LENGTH]
