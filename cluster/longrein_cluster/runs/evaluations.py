"""A trial's folder of periodic evaluations. A policy there without a result is one that is still to be played."""

import re
from dataclasses import asdict, dataclass, field

from longrein_cluster.runs.json_records import UNREADABLE, reading_record, write_record
from longrein_policy.shared.storage import Location
from longrein_training.history import Row

FORMAT_VERSION = 1
_RESULTS = "results.json"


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


Results = dict[int, Result]  # By steps.


@dataclass(frozen=True)
class Evaluations:
    folder: Location

    def policy(self, steps: int) -> Location:
        return self.folder / f"{steps}.safetensors"

    def video(self, steps: int, video: Video) -> Location:
        return self.folder / f"{steps}-seed{video.seed}.mp4"

    def results(self) -> Results:
        """In order. A damaged file holds none, so that a resume plays the policies again."""
        try:
            with reading_record(self.folder / _RESULTS, FORMAT_VERSION) as (record, _):
                return {int(steps): _result(**result) for steps, result in record["results"].items()}
        except UNREADABLE:
            return {}

    def write(self, results: Results) -> None:
        in_order = {steps: asdict(results[steps]) for steps in sorted(results)}
        write_record(self.folder / _RESULTS, FORMAT_VERSION, {"results": in_order})

    def policies(self) -> list[int]:
        """Their steps, in order."""
        names = (re.fullmatch(r"(\d+)\.safetensors", file.name) for file in self.folder.children())
        return sorted(int(name[1]) for name in names if name)

    def unplayed(self, results: Results) -> list[int]:
        """With those that failed, which each launch tries again."""
        return [steps for steps in self.policies() if steps not in results or results[steps].error]

    def rewind(self, steps: int) -> Results:
        """Drop what lies beyond the checkpoint that training goes on from. Gives the results that stay."""
        results = self.results()
        kept = {at: result for at, result in results.items() if at <= steps}
        if kept != results:
            self.write(kept)
        for file in self.folder.children():
            if (name := re.fullmatch(r"(\d+)(\.safetensors|-seed\d+\.mp4)", file.name)) and int(name[1]) > steps:
                file.remove()
        return kept


def with_results(rows: list[Row], results: Results) -> list[Row]:
    """The trial ends a row at each step that is evaluated."""
    return [row | results[steps].columns if (steps := int(row["steps"])) in results else row for row in rows]


def _result(columns: Row, videos: list[dict[str, float]], error: str | None) -> Result:
    filmed = (Video(int(video["seed"]), float(video["total_reward"]), int(video["length"])) for video in videos)
    return Result({name: float(value) for name, value in columns.items()}, tuple(filmed), error)
