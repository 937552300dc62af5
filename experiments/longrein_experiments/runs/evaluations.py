"""A trial's folder of periodic evaluations. A policy there without a result has yet to be evaluated."""

import re
from contextlib import suppress
from dataclasses import asdict, dataclass, field

from longrein_base.storage import Location, concurrently
from longrein_experiments.runs.json_records import UNREADABLE, reading_record, write_record
from longrein_training.history import Row

FORMAT_VERSION = 2  # Of STEPS.json, which holds one result.
_ALL_RESULTS = "results.json"  # Version 1 kept them all in this file.


@dataclass(frozen=True)
class Video:
    seed: int
    total_reward: float
    length: int


@dataclass(frozen=True)
class Result:
    columns: Row = field(default_factory=dict)  # Named eval/NAME.
    videos: tuple[Video, ...] = ()
    error: str | None = None
    is_after_edit: bool = False  # Whether the task's code or model was edited between the policy and its evaluation.


Results = dict[int, Result]  # By steps.


@dataclass(frozen=True)
class Evaluations:
    folder: Location

    def policy(self, steps: int) -> Location:
        return self.folder / f"{steps}.safetensors"

    def video(self, steps: int, video: Video) -> Location:
        return self.folder / f"{steps}-seed{video.seed}.mp4"

    def results(self, after: float = -1) -> Results:
        """Read the results beyond a step, in order. A damaged one is left out, so that a resume evaluates it again."""
        steps = [at for at in self._steps_of(".json") if at > after]
        found = {at: result for at, result in self._first_version().items() if at > after}
        found |= {at: result for at, result in zip(steps, concurrently(self.result, steps), strict=True) if result}
        return dict(sorted(found.items()))

    def result(self, steps: int) -> Result | None:
        with suppress(*UNREADABLE), reading_record(self.folder / f"{steps}.json", FORMAT_VERSION) as (record, _):
            return _result(**record)
        return self._first_version().get(steps)

    def write(self, steps: int, result: Result) -> None:
        write_record(self.folder / f"{steps}.json", FORMAT_VERSION, asdict(result))

    def policies(self) -> list[int]:
        """List the steps of the stored policies, in order."""
        return self._steps_of(".safetensors")

    def videos(self) -> dict[int, list[Location]]:
        """List the stored videos by step, in the order of their seeds."""
        names = filter(None, (re.fullmatch(r"(\d+)-seed(\d+)\.mp4", file.name) for file in self.folder.children()))
        found: dict[int, list[Location]] = {}
        for name in sorted(names, key=lambda name: (int(name[1]), int(name[2]))):
            found.setdefault(int(name[1]), []).append(self.folder / name[0])
        return found

    def recorded(self) -> set[int]:
        """List the steps that have a result, without reading each."""
        return {*self._steps_of(".json"), *self._first_version()}

    def unevaluated(self, results: Results) -> list[int]:
        """List the steps of the policies that have no result, or a failed one, which each launch tries again."""
        return [steps for steps in self.policies() if steps not in results or results[steps].error]

    def rewind(self, steps: int) -> Results:
        """Drop what lies beyond the checkpoint that training goes on from, and give the results that stay."""
        if max(self._first_version(), default=0) > steps:
            for at, result in self.results().items():
                self.write(at, result)
            (self.folder / _ALL_RESULTS).remove()
        for file in self.folder.children():  # A result goes before its policy.
            if (name := re.fullmatch(r"(\d+)(\.json|\.safetensors|-seed\d+\.mp4)", file.name)) and int(name[1]) > steps:
                file.remove()
        return self.results()

    def _steps_of(self, suffix: str) -> list[int]:
        names = (re.fullmatch(rf"(\d+){re.escape(suffix)}", file.name) for file in self.folder.children())
        return sorted(int(name[1]) for name in names if name)

    def _first_version(self) -> Results:
        with suppress(*UNREADABLE), reading_record(self.folder / _ALL_RESULTS, 1) as (record, _):
            return {int(steps): _result(**result) for steps, result in record["results"].items()}
        return {}


def with_results(rows: list[Row], results: Results) -> list[Row]:
    """Add each evaluation's columns to the row of its step. A trial ends a row at each step that is evaluated."""
    return [row | results[steps].columns if (steps := int(row["steps"])) in results else row for row in rows]


def _result(columns: Row, videos: list[dict[str, float]], error: str | None, is_after_edit: bool = False) -> Result:
    filmed = (Video(int(video["seed"]), float(video["total_reward"]), int(video["length"])) for video in videos)
    return Result({name: float(value) for name, value in columns.items()}, tuple(filmed), error, is_after_edit)
