"""Evaluates one of a trial's policies under the trial's settings, as is done periodically while it trains."""

import tempfile
from dataclasses import dataclass
from statistics import fmean

from longrein_base.errors import LongreinError
from longrein_base.storage import Location
from longrein_experiments.evaluation.folder import Folder
from longrein_experiments.evaluation.loading import load_targets
from longrein_experiments.evaluation.records import Record
from longrein_experiments.evaluation.scores import check_health, summarize
from longrein_experiments.evaluation.worker import run_chunk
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
            return _evaluate_in(Location.parse(scratch), policy, settings)
    except LongreinError as error:
        return Outcome(Result(error=str(error)))
    finally:
        watchdog.start(None)


def _evaluate_in(scratch: Location, policy: bytes, settings: Settings) -> Outcome:
    """Fill a folder as `longrein evaluate` would, so that both follow the same rules."""
    file = scratch / "policy.safetensors"
    file.write_bytes(policy)
    (target,) = load_targets(
        [("The policy", file)],
        settings.evaluate.env_kwargs,
        max_steps=None,
        import_options={"env": settings.env},
        skip_errors=settings.health.skip_errors,
        settings=settings,
    )
    folder = Folder(scratch, [target], range(settings.evaluate.episodes), settings.evaluate.videos, full_quality=False)
    warning = None
    for chunk in folder.missing(workers=1):
        result = run_chunk(chunk)
        if result.failure:
            raise LongreinError(result.failure)
        folder.add(target, result)
        for episode in result.episodes:
            if episode.problem:
                warning = f"a video of an evaluation failed, though its episode counts. {episode.problem}"
    records = folder.records()
    check_health(records)
    if cut := [record.length for record in records if record.ending == "cut"]:
        warning = f"an evaluation cut episodes at {cut[0]:,} steps. evaluate.env_kwargs.max_episode_steps sets a limit."
    with_video = {record.video: record for record in records if record.video}
    videos = tuple(Video(record.seed, record.total_reward, record.length) for record in with_video.values())
    files = tuple((scratch / name).read_bytes() for name in with_video)
    return Outcome(Result(_columns(records, scratch), videos), files, warning)


def _columns(records: list[Record], folder: Location) -> dict[str, float]:
    score = summarize(records, folder)
    figures = {
        "return_mean": score.return_mean,
        "return_std": score.return_std,
        "length_mean": fmean(record.length for record in records),
        "diverged": score.diverged,
    }
    figures |= {name: mean for name, mean in score.metrics.items() if name not in figures}
    return {EVAL_PREFIX + name: float(value) for name, value in figures.items()}
