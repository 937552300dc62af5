"""The run folder, which is the truth about a run. Reading it loads no Ray or JAX. See docs/resume.md."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from longrein_cluster.statistics import interquartile_mean
from longrein_policy.errors import InputError
from longrein_policy.storage import Location
from longrein_training.checkpoint import Checkpoint, DamagedCheckpointError

FORMAT_VERSION = 1
RUN_FILE, TRIAL_FILE, SETTINGS_FILE = "run.json", "trial.json", "settings.yaml"
TUNE_FOLDER = "checkpoints"  # Tune's experiment. It holds TRIAL.LAUNCH.ATTEMPT/checkpoint_N.

State = Literal["pending", "running", "interrupted", "stopped", "failed", "done"]
Flat = dict[str, Any]  # Settings by dotted key.


@dataclass
class Trial:
    """One configuration with one seed. The numbers are the last reported ones, which a checkpoint may lag."""

    name: str
    configuration: int
    seed: int
    params: Flat  # What the sweep chose.
    settings: Flat  # As resolved when the trial was made. `Run.changes` goes on top.
    state: State = "pending"
    steps: int = 0
    return_mean: float | None = None
    steps_per_second: float | None = None
    saved_steps: int = 0  # Of the newest checkpoint that was made.
    resumed_at: list[int] = field(default_factory=list)  # Steps.
    rungs: dict[str, float] = field(default_factory=dict)  # return_mean by steps, for early stopping.
    error: str | None = None


@dataclass
class Run:
    location: Location
    given: Flat  # What the user asked for, with later changes.
    settings: Flat  # Resolved, with later changes.
    changes: Flat = field(default_factory=dict)
    launches: list[dict[str, Any]] = field(default_factory=list)  # Each with `started`, `changes` and `versions`.

    @staticmethod
    def is_at(location: Location) -> bool:
        return (location / RUN_FILE).is_file() and (location / "trials").is_dir()  # Other tools have a run.json.

    @staticmethod
    def open(location: Location) -> "Run":
        if not (location / RUN_FILE).is_file():
            problem = f"is not a Longrein run: it has no {RUN_FILE}" if location.exists() else "does not exist"
            raise InputError(f"{location} {problem}.")
        return _read(location / RUN_FILE, Run, location=location)

    def save(self) -> None:
        _write(self.location / RUN_FILE, {name: value for name, value in vars(self).items() if name != "location"})

    def trials(self) -> list[Trial]:
        found = []
        for folder in (self.location / "trials").children():
            try:
                found.append(read_trial(folder))
            except InputError:
                if (folder / TRIAL_FILE).is_file():  # Otherwise a stray file, or a trial that is just being made.
                    raise
        return sorted(found, key=lambda trial: (trial.configuration, trial.seed))

    def save_trial(self, trial: Trial) -> None:
        _write(self.folder(trial) / TRIAL_FILE, vars(trial))

    def folder(self, trial: Trial) -> Location:
        return self.location / "trials" / trial.name

    def metrics(self, trial: Trial) -> Location:
        return self.folder(trial) / "metrics.parquet"

    def best_policy(self, trial: Trial) -> Location:
        return self.folder(trial) / "best.safetensors"

    @property
    def initial_policy(self) -> Location:
        """A copy of `init_from`, so that a resume needs only the folder."""
        return self.location / "init.safetensors"

    def attempts(self) -> defaultdict[str, list[Location]]:
        """Tune's folders by trial name, oldest first. Each start of a trial has its own, so none is overwritten."""
        found = defaultdict(list)
        folders = {folder: re.fullmatch(r"(.+)\.(\d+)\.(\d+)", folder.name) for folder in self.tune_folder.children()}
        for *_, name, folder in sorted((int(m[2]), int(m[3]), m[1], folder) for folder, m in folders.items() if m):
            found[name].append(folder)
        return found

    @property
    def tune_folder(self) -> Location:
        return self.location / TUNE_FOLDER

    def checkpoints(self, trial: Trial) -> list[Checkpoint]:
        """The trial's good checkpoints, newest first."""
        return list(good_checkpoints(self.attempts()[trial.name]))


def checkpoint_folders(attempts: Sequence[Location]) -> Iterator[Location]:
    """Newest first."""
    for attempt in reversed(attempts):
        folders = [folder for folder in attempt.children() if re.fullmatch(r"checkpoint_\d+", folder.name)]
        yield from sorted(folders, key=lambda folder: -int(folder.name.removeprefix("checkpoint_")))


def good_checkpoints(
    attempts: Sequence[Location], *, quick: bool = True, on_damage: Callable[[Location, str], None] = lambda *_: None
) -> Iterator[Checkpoint]:
    """Newest first. Each is checked only when it is reached."""
    for folder in checkpoint_folders(attempts):
        try:
            checkpoint = Checkpoint.open(folder)
            checkpoint.check(quick=quick)
        except DamagedCheckpointError as error:
            on_damage(folder, str(error))
        else:
            yield checkpoint


def by_configuration(trials: Sequence[Trial]) -> dict[int, list[Trial]]:
    groups = defaultdict(list)
    for trial in trials:
        groups[trial.configuration].append(trial)
    return dict(groups)


def ranked_configurations(trials: Sequence[Trial]) -> list[list[Trial]]:
    """Best first: those with the most finished seeds, by the interquartile mean of their last training returns."""

    def merit(seeds: list[Trial]) -> tuple[bool, int, float]:
        scores = np.array([trial.return_mean for trial in seeds if trial.return_mean is not None])
        finished = sum(trial.state == "done" for trial in seeds)
        return (True, finished, float(interquartile_mean(scores))) if scores.size else (False, finished, 0)

    return sorted(by_configuration(trials).values(), key=merit, reverse=True)


def best_trial(trials: Sequence[Trial]) -> Trial | None:
    """The best seed of the best configuration, among the trials that have saved something."""
    for seeds in ranked_configurations(trials):
        if saved := [trial for trial in seeds if trial.saved_steps]:
            return max(saved, key=lambda t: (t.state == "done", t.return_mean is not None, t.return_mean or 0))
    return trials[0] if trials else None


def read_trial(folder: Location) -> Trial:
    return _read(folder / TRIAL_FILE, Trial, name=folder.name)


def _write(file: Location, record: dict[str, Any]) -> None:
    file.write_bytes(json.dumps({"format_version": FORMAT_VERSION, **record}, indent=1).encode())


def _read(file: Location, kind: Any, **known: Any) -> Any:
    data = file.read_bytes(limit=2**26)
    try:
        record = json.loads(data)
        if record.pop("format_version") <= FORMAT_VERSION:
            return kind(**record | known)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise InputError(f"{file} is damaged, or is not Longrein's. Its checkpoints can still be exported.") from None
    raise InputError(f"{file} is from a newer Longrein. Upgrade Longrein.")
