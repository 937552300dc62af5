"""A run's records, run.json and each trial.json, and where the rest of the folder lies."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

from longrein_base.storage import Location
from longrein_experiments.runs.checkpoints import good_checkpoints
from longrein_experiments.runs.evaluations import Evaluations
from longrein_experiments.runs.json_records import reading_record, write_record
from longrein_experiments.runs.objective import DEFAULT, Objective
from longrein_training.checkpoint import Checkpoint, source_file
from longrein_training.migrations import FORMAT_VERSION, Flat, upgrade_settings, with_legacy_of

if TYPE_CHECKING:
    from longrein_training.settings.schema import Settings

RUN_FILE, TRIAL_FILE, SETTINGS_FILE = "run.json", "trial.json", "settings.yaml"
CHECKPOINTS_FOLDER = "checkpoints"  # It holds TRIAL.LAUNCH.ATTEMPT/checkpoint_N.
TRIAL_NAME = r"(?:(\d+)_.*)?seed-(\d+)"  # With its configuration's number and its seed.
PRESET_KEYS = {"env", "algo", "preset"}
_RUNG_FRACTIONS = (1 / 8, 1 / 4, 1 / 2)

State = Literal["pending", "running", "interrupted", "stopped", "failed", "done"]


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
    saved_steps: int = 0  # The steps of the newest checkpoint that was made.
    resumed_at: list[int] = field(default_factory=list)  # The steps at which it was resumed.
    rungs: dict[str, float] = field(default_factory=dict)  # Scores by steps, for early stopping.
    error: str | None = None
    objective: str = DEFAULT  # The objective by which `score` and `rungs` were measured.
    score: float | None = None  # Read it with `last_score`.
    best_score: float | None = None  # The score of best.safetensors, if the objective is an evaluation.
    stops_at: int | None = None  # The step at which it fell behind. It is `stopped` once that step has a checkpoint.
    is_outdated: bool = False  # Whether the task has changed since its scores.

    def last_score(self, objective: Objective) -> float | None:
        if objective.column == DEFAULT:
            return self.return_mean
        return self.score if self.objective == objective.text else None

    def standing(self, objective: Objective) -> float | None:
        """Give the score that ranks the trial: that of the policy which it gives as a SOURCE."""
        last = self.last_score(objective)
        return self.best_score if objective.is_evaluated and None not in (last, self.best_score) else last


@dataclass(frozen=True)
class Run:
    location: Location
    given: Flat  # What the user asked for, with later changes.
    flat_settings: Flat  # Resolved, with later changes.
    changes: Flat = field(default_factory=dict)
    # Each with `started`, `changes` and `versions`. `changed_at` has the steps at which each trial took the changes.
    launches: list[dict[str, Any]] = field(default_factory=list)
    rebuilt: set[str] = field(default_factory=set, compare=False)  # The records that were damaged, until written.

    @cached_property
    def settings(self) -> "Settings":
        return _validate(self.flat_settings)

    @property
    def objective(self) -> Objective:
        return Objective(self.flat_settings.get("objective", DEFAULT))

    def settings_of(self, trial: Trial, placed: Flat | None = None) -> "Settings":
        """Give the settings that a trial trains with. `placed` are those that follow from this launch's cluster."""
        # A change is stored as a whole nested argument, of which the sweep may have chosen one entry.
        entries = {key: value for key, value in trial.params.items() if "env_kwargs." in key}
        flat = trial.settings | self.changes | entries | (placed or {}) | {"seeds": [trial.seed]}
        return _validate(_unswept(flat))

    def rungs(self, budget: int) -> list[int]:
        """List the steps at which a trial with this budget may be stopped early."""
        stops_early = self.settings.sweep.early_stop == "asha"
        return [round(budget * fraction) for fraction in _RUNG_FRACTIONS] if stops_early else []

    def swept_settings(self, params: Flat) -> "Settings":
        """Give a new trial's settings. The preset is looked up again only if the sweep changes which one applies."""
        from longrein_training.configure.resolve import resolve

        if params.keys() & PRESET_KEYS:
            resources = {key: value for key, value in self.flat_settings.items() if key.startswith("resources.")}
            asked = with_legacy_of(self.flat_settings, _unswept(self.given) | resources | params)
            return resolve(asked, lambda _: self.settings.preset == "gpu")
        return _validate(_unswept(self.flat_settings) | params)

    def with_changes(self, changes: Flat) -> "Run":
        given, flat_settings = self.given | changes, self.flat_settings | changes
        return Run(self.location, given, flat_settings, self.changes | changes, list(self.launches), self.rebuilt)

    @staticmethod
    def is_at(location: Location) -> bool:
        if not (location / "trials").is_dir():  # Other tools have a run.json too.
            return False
        return (location / RUN_FILE).is_file() or (location / SETTINGS_FILE).is_file()

    def save(self) -> None:
        record = {"given": self.given, "settings": self.flat_settings, "changes": self.changes}
        write_record(self.location / RUN_FILE, FORMAT_VERSION, record | {"launches": self.launches})

    def save_trial(self, trial: Trial) -> None:
        write_record(self.folder(trial) / TRIAL_FILE, FORMAT_VERSION, vars(trial))

    def folder(self, trial: Trial) -> Location:
        return self.location / "trials" / trial.name

    def metrics(self, trial: Trial) -> Location:
        return self.folder(trial) / "metrics.parquet"

    def best_policy(self, trial: Trial) -> Location:
        return self.folder(trial) / "best.safetensors"

    def evaluations(self, trial: Trial) -> Evaluations:
        return Evaluations(self.folder(trial) / "eval")

    @property
    def source_copies(self) -> dict[str, Location]:
        """Locate the run's copies of the policies that settings name, by key. A resume needs no other files."""
        from longrein_training.configure.keys import sources  # As in `_validate`.

        return {key: self.location / source_file(key) for key in sources(self.settings)}

    def attempts(self) -> defaultdict[str, list[Location]]:
        """List each trial's folders of checkpoints, oldest first. Each start has its own, so none is overwritten."""
        found = defaultdict(list)
        named = [re.fullmatch(r"(.+)\.(\d+)\.(\d+)", folder.name) for folder in self.checkpoints_folder.children()]
        for match in sorted(filter(None, named), key=lambda match: (int(match[2]), int(match[3]))):
            found[match[1]].append(self.checkpoints_folder / match[0])
        return found

    @property
    def checkpoints_folder(self) -> Location:
        return self.location / CHECKPOINTS_FOLDER

    def checkpoints(self, trial: Trial) -> list[Checkpoint]:
        """List the trial's good checkpoints, newest first."""
        return list(good_checkpoints(self.attempts()[trial.name]))


def read_run_record(location: Location) -> Run:
    """Read run.json as it is. `open_run` also rebuilds a damaged one."""
    with reading_record(location / RUN_FILE, FORMAT_VERSION) as (record, version):
        settings = upgrade_settings(record["settings"], version)
        changes = {key: settings.get(key, value) for key, value in record["changes"].items()}  # Upgraded too.
        return Run(location, record["given"], settings, changes, record["launches"])


def read_trial_record(folder: Location) -> Trial:
    """Read a trial.json as it is. `read_trial` also rebuilds a damaged one."""
    with reading_record(folder / TRIAL_FILE, FORMAT_VERSION) as (record, version):
        record["name"] = folder.name
        record["settings"] = upgrade_settings(record["settings"], version)
        return Trial(**record)


def _unswept(flat: Flat) -> Flat:
    return {key: value for key, value in flat.items() if not key.startswith("sweep.")}


def _validate(flat: Flat) -> "Settings":
    from longrein_training.configure.resolve import validate  # Finding a run's policy needs only NumPy.

    return validate(flat)
