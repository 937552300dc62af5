"""Sends trials to Weights & Biases, as its client's environment variables say."""

import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from longrein_experiments.runs.records import State
from longrein_experiments.tracking.ledger import Entry
from longrein_experiments.tracking.protocol import DEFAULT_PROJECT, Label
from longrein_training.history import Row
from longrein_training.migrations import Flat


class Wandb:
    def __init__(self) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        given = wandb.setup().settings
        self._project, self._group = given.project or DEFAULT_PROJECT, given.run_group
        # Offline and online are one destination, since `wandb sync` takes the one to the other.
        server = os.environ.get("WANDB_BASE_URL")  # The default differs between versions of the client.
        self.destination = f"{server} {given.entity} {self._project} {given.mode == 'disabled'}"
        self.where = ""

    def open(self, trial: Label, group: Label | None, settings: Flat, entry: Entry) -> "WandbTrial":
        import wandb

        # This process's output, code and machine are not the trial's.
        quiet = wandb.Settings(console="off", disable_git=True, x_disable_stats=True, x_disable_meta=True)
        run = wandb.init(
            project=self._project,
            id=trial.id,
            name=trial.name,
            group=self._group or (f"{group.name}-{group.id[:6]}" if group else None),
            resume="allow",
            reinit="create_new",
            settings=quiet,
        )
        run.config.update(settings, allow_val_change=True)
        folder = Path(run.dir).parent
        for earlier in folder.parent.glob(f"offline-run-*-{trial.id}*"):
            if earlier.name == entry.unfinished and earlier != folder:  # Its end is torn, so all of it is sent again.
                shutil.rmtree(earlier)
        entry.unfinished = folder.name if run.offline else ""
        self.where = f"Sending the run to W&B: {f'offline, in {folder.parent}' if run.offline else run.project_url}"
        return WandbTrial(run, entry)


class WandbTrial:
    def __init__(self, run: Any, entry: Entry) -> None:
        self._run, self._entry = run, entry
        self._last_step = max(entry.steps, run.step - 1)

    def last_step(self) -> int:
        return self._last_step

    def send(self, rows: Sequence[Row], videos: Mapping[int, Sequence[Path]]) -> None:
        import wandb

        for row in rows:
            steps = int(row["steps"])
            files = enumerate(videos.get(steps, ()))
            media = {f"videos/episode-{index}": wandb.Video(str(file), format="mp4") for index, file in files}
            self._run.log({**row, **media}, step=steps, commit=True)
            self._last_step = steps

    def send_policies(self, files: Sequence[Path]) -> None:
        import wandb

        artifact = wandb.Artifact(f"policy-{self._run.id}", type="model")
        for file in files:
            artifact.add_file(str(file))
        self._run.log_artifact(artifact)

    def close(self, state: State) -> None:
        self._run.finish(exit_code=0 if state in ("done", "stopped") else 1)
        if self._entry.unfinished:  # A server says itself what has reached it.
            self._entry.steps, self._entry.unfinished = self._last_step, ""
