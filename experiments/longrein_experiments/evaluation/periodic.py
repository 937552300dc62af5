"""Evaluates one of a trial's policies under the trial's settings, as is done periodically while it trains."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from longrein_base.errors import LongreinError
from longrein_base.storage import Location
from longrein_experiments.evaluation.folder import Folder
from longrein_experiments.evaluation.scores import check_health, summarize
from longrein_experiments.evaluation.targets import load_targets
from longrein_experiments.evaluation.worker import play_batch
from longrein_experiments.runs.evaluations import Result, Video
from longrein_experiments.runs.objective import EVAL_PREFIX
from longrein_training.health import watchdog
from longrein_training.settings.fields import seconds
from longrein_training.settings.schema import Settings


@dataclass(frozen=True)
class Outcome:
    result: Result
    videos: tuple[bytes, ...] = ()  # The files of the result's videos.
    warning: str | None = None


def evaluate_policy(policy: bytes, settings: Settings) -> Outcome:
    """Evaluate the content of a policy file. An error of the environment comes back in the result.

    Submit this to an executor: an environment that hangs ends the process.
    """
    watchdog.start(seconds(settings.health.hang_timeout))
    try:
        with tempfile.TemporaryDirectory() as scratch:
            file = Location.parse(scratch) / "policy.safetensors"
            file.write_bytes(policy)
            return _played(file, settings, Path(scratch))
    except LongreinError as error:
        return Outcome(Result(error=str(error)))
    finally:
        watchdog.start(None)


def _played(policy: Location, settings: Settings, scratch: Path) -> Outcome:
    asked, location = settings.evaluate, Location.parse(scratch)
    sources = [("The policy", policy)]
    changes = settings.evaluation_changes
    targets = load_targets(
        sources, changes, None, {"env": settings.env}, settings.health.skip_errors, settings=settings
    )
    folder, warning = Folder(location, targets, range(asked.episodes), asked.videos, False), None
    for batch in folder.missing(workers=1):
        episodes, failure = play_batch(batch)
        if failure:
            raise LongreinError(failure)
        for played in episodes:
            folder.add(batch.target, played)
            if played.problem:
                warning = f"a video of an evaluation failed, though its episode counts. {played.problem}"
    records = folder.records()
    check_health(records)
    if cut := [record.length for record in records if record.ending == "cut"]:
        warning = f"an evaluation cut episodes at {cut[0]:,} steps. evaluate.env_kwargs.max_episode_steps sets a limit."
    score = summarize(records, location)
    figures = {
        "return_mean": score.return_mean,
        "return_std": score.return_std,
        "length_mean": fmean(record.length for record in records),
        "diverged": score.diverged,
    }
    figures |= {name: mean for name, mean in score.metrics.items() if name not in figures}
    columns = {EVAL_PREFIX + name: float(value) for name, value in figures.items()}
    filmed = {record.video: record for record in records if record.video}
    videos = tuple(Video(record.seed, record.total_reward, record.length) for record in filmed.values())
    return Outcome(Result(columns, videos), tuple((scratch / name).read_bytes() for name in filmed), warning)
