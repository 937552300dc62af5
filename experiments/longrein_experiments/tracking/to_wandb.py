"""Sends trials to Weights & Biases, as its client's environment variables say.

`wandb sync` appends an offline folder to whatever the server has. So an offline folder holds only new rows, and an
online launch, which sends all that the server lacks, removes the offline folders.
"""

import os
import shutil
import tempfile
from collections.abc import Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from longrein_base.storage import Location
from longrein_experiments.runs.records import State
from longrein_experiments.tracking.ledger import FOLDER, Entry
from longrein_experiments.tracking.protocol import DEFAULT_PROJECT, Label, Videos
from longrein_training.history import Row
from longrein_training.migrations import Flat


class Wandb:
    def __init__(self, run: Location) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        given = wandb.setup().settings
        self._project, self._group = given.project or DEFAULT_PROJECT, given.run_group
        self.is_offline = given.mode in ("offline", "dryrun")
        # The client's own choice is the working folder, which a Ray job loses.
        self._working = Location.parse(given.root_dir)
        self._lasting = self._working if "WANDB_DIR" in os.environ else run / FOLDER
        # Offline and online are one destination, since `wandb sync` takes the one to the other.
        server = os.environ.get("WANDB_BASE_URL")  # The default differs between versions of the client.
        self.destination = f"{server} {given.entity} {self._project} {given.mode == 'disabled'}"
        self.where = ""

    def open(self, trial: Label, group: Label | None, settings: Flat, entry: Entry) -> "WandbTrial":
        import wandb

        # This process's output, code and machine are not the trial's.
        quiet = wandb.Settings(console="off", disable_git=True, x_disable_stats=True, x_disable_meta=True)
        folders = [folder for root in {self._working, self._lasting} for folder in (root / "wandb").children()]
        earlier = [folder for folder in folders if fnmatch(folder.name, f"offline-run-*-{trial.id}*")]
        for folder in earlier:
            if folder.name == entry.unfinished:  # Its end is torn, so all of it is sent again.
                folder.remove()
        run = wandb.init(
            project=self._project,
            id=trial.id,
            name=trial.name,
            group=self._group or (f"{group.name}-{group.id[:6]}" if group else None),
            dir=self._lasting.path if self.is_offline and self._lasting.is_local else None,
            resume="allow",
            reinit="create_new",
            settings=quiet,
        )
        run.config.update(settings, allow_val_change=True)
        entry.unfinished = Path(run.dir).parent.name if run.offline else ""
        store = self._lasting / "wandb"
        self.where = f"Sending the run to W&B: {f'offline, in {store}' if run.offline else run.project_url}"
        return WandbTrial(run, entry, store, superseded=[] if run.offline or run.disabled else earlier)


class WandbTrial:
    def __init__(self, run: Any, entry: Entry, store: Location, superseded: Sequence[Location]) -> None:
        self._run, self._entry, self._store, self._superseded = run, entry, store, superseded
        self._last_step = entry.steps if run.offline else max(0, run.step - 1)

    def last_step(self) -> int:
        return self._last_step

    def send_rows(self, rows: Sequence[Row], videos: Videos) -> None:
        import wandb

        for row in rows:
            steps = int(row["steps"])
            with tempfile.TemporaryDirectory() as scratch:
                files = enumerate(video.download(Path(scratch)) for video in videos.get(steps, ()))
                media = {f"videos/episode-{index}": wandb.Video(str(file), format="mp4") for index, file in files}
                self._run.log({**row, **media}, step=steps, commit=True)
            self._last_step = steps

    def send_files(self, videos: Videos, policies: Sequence[Path]) -> None:
        import wandb

        if policies:
            artifact = wandb.Artifact(f"policy-{self._run.id}", type="model")
            for file in policies:
                artifact.add_file(str(file))
            self._run.log_artifact(artifact)

    def close(self, state: State) -> None:
        is_offline, folder = self._run.offline, Path(self._run.dir).parent
        self._run.finish(exit_code=0 if state in ("done", "stopped") else 1)
        if is_offline and not self._store.is_local:
            for file in filter(Path.is_file, folder.rglob("*")):
                (self._store / str(file.relative_to(folder.parent))).write_bytes(file.read_bytes())
            shutil.rmtree(folder)
        self._entry.steps, self._entry.unfinished = self._last_step, ""
        for earlier in self._superseded:
            earlier.remove()
