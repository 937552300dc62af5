"""Runs a folder's missing episodes on an executor, and stores them as they come back."""

import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

from longrein_base.errors import InputError, Interrupted, LongreinError
from longrein_base.redaction import redacted_text
from longrein_experiments.console import chatter_to, say
from longrein_experiments.evaluation.folder import Folder
from longrein_experiments.evaluation.worker import Chunk, ChunkResult, RenderedEpisode, run_in_worker
from longrein_experiments.signals import on_stop_signal
from longrein_training.rendering.renderer import RAY_CASTING

HANG_SECONDS = 600  # Longer than a trial's default, since no setting raises it.
_LOG = "evaluate.log"
_POLL_SECONDS = 0.2
_SAVE_SECONDS = 5


@dataclass(frozen=True)
class Workers:
    executor: Executor
    count: Callable[[], int]  # A cluster may grow during the evaluation.
    have_gpu: bool = False


def complete(folder: Folder, starting: AbstractContextManager[Workers]) -> None:
    """Run the folder's missing episodes. However this ends, the workers stop and what came back is saved."""
    asked, done = folder.asked, folder.done
    if done:
        say(f"Skipping {done:,} of {asked:,} episodes, which an interrupted evaluation left in {folder.location}.")
    if done == asked:
        folder.save()
        return
    envs = ", ".join(dict.fromkeys(target.env for target in folder.targets))
    say(f"Evaluating {asked - done:,} episode{'s' * (asked - done > 1)} of {envs}.")
    with _log_kept_on_failure(folder), starting as workers:
        try:
            _collect(folder, workers)
        finally:
            workers.executor.shutdown(cancel_futures=True)


def _collect(folder: Folder, workers: Workers) -> None:
    waiting = deque(folder.missing(workers.count()))
    running: dict[Future[ChunkResult], Chunk] = {}
    total, done = sum(len(chunk.seeds) for chunk in waiting), 0
    saved_at, saved_count = time.monotonic(), 0
    said: set[str] = set()
    signals: list[int] = []
    try:
        with on_stop_signal(signals.append):
            while (waiting or running) and not signals:
                room = 4 * workers.count() + 16 - len(running)  # More than can run, so that an autoscaler sees demand.
                for _ in range(min(room, len(waiting))):
                    chunk = waiting.popleft()
                    running[workers.executor.submit(run_in_worker, chunk, workers.have_gpu, HANG_SECONDS)] = chunk
                ended = wait(running, _POLL_SECONDS, FIRST_COMPLETED).done
                results = [(running.pop(future), _result_of(future)) for future in list(running) if future in ended]
                done += _store(folder, results, said)
                if time.monotonic() > saved_at + _SAVE_SECONDS and saved_count < done < total:
                    folder.save()
                    saved_at, saved_count = time.monotonic(), done
                    say(f"{done:,} of {total:,} episodes")
    finally:
        folder.save()
    if signals:
        say(f"Stopped after {done:,} of {total:,} episodes. The same command evaluates the rest.")
        raise Interrupted(signals[0])


def _result_of(future: Future[ChunkResult]) -> ChunkResult:
    if error := future.exception():
        return ChunkResult([], str(error) if isinstance(error, LongreinError) else f"{type(error).__name__}: {error}")
    return future.result()


def _store(folder: Folder, results: list[tuple[Chunk, ChunkResult]], said: set[str]) -> int:
    """Add the episodes to the folder, and return their number. A chunk's failure is raised after all are added."""
    for chunk, result in results:
        folder.add(chunk.target, result)
        for remark in map(_remark, result.episodes):
            if remark and remark not in said:
                said.add(remark)
                say(remark)
    for chunk, result in results:
        if result.failure:
            raise LongreinError(f"{chunk.target.label}: {result.failure}")
    return sum(len(result.episodes) for _, result in results)


def _remark(episode: RenderedEpisode) -> str | None:
    if episode.problem:
        return f"Warning: a video failed, though its episode counts. {episode.problem}"
    if episode.method == RAY_CASTING:
        return "Rendering by ray casting, without OpenGL. `longrein doctor` says how to get it."
    return episode.method and f"Rendering with {episode.method}."


@contextmanager
def _log_kept_on_failure(folder: Folder) -> Iterator[None]:
    """Hide what the workers and the environment print, and write it to the folder if the block fails."""
    with tempfile.TemporaryDirectory() as scratch:
        log = Path(scratch, _LOG)
        try:
            with chatter_to(log):
                yield
        except LongreinError as error:
            if not isinstance(error, InputError) and log.stat().st_size:
                arguments = {"targets": [target.policy.env_kwargs for target in folder.targets]}
                text = redacted_text(log.read_text(errors="replace"), arguments)
                (folder.location / _LOG).write_bytes(text.encode())
                say(f"The output of the workers and the environment is in {folder.location / _LOG}.")
            raise
