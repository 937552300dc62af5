"""Taking in episodes as they come back, from Ray or from local processes."""

import time
from collections.abc import Generator
from contextlib import closing

from longrein_base.errors import Interrupted, LongreinError
from longrein_experiments.console import say
from longrein_experiments.evaluation.folder import Folder
from longrein_experiments.evaluation.worker import Batch, Played
from longrein_experiments.signals import on_stop_signal
from longrein_training.rendering.renderer import RAY_CASTING

# A few times a second, the batches that have ended since, each with the result of `play_batch`.
Results = Generator[list[tuple[Batch, tuple[list[Played], str | None]]], None, None]
POLL_SECONDS = 0.2
_SAVE_SECONDS = 5


def collect(folder: Folder, batches: list[Batch], results: Results) -> None:
    """However this ends, the episodes that came back are saved, and `results` is closed."""
    total, done = sum(len(batch.seeds) for batch in batches), 0
    said: set[str] = set()
    signals: list[int] = []
    saved = time.monotonic(), 0
    with closing(results):
        try:
            with on_stop_signal(signals.append):  # An exception raised inside `ray.wait` would lose its number.
                for ended in results:
                    for batch, (episodes, failure) in ended:
                        for played in episodes:
                            folder.add(batch.target, played)
                            _say_once(_remark(played), said)
                        done += len(episodes)
                        if failure:
                            raise LongreinError(f"{batch.target.label}: {failure}")
                    if signals:
                        break
                    if time.monotonic() > saved[0] + _SAVE_SECONDS and saved[1] < done < total:
                        folder.save()
                        saved = time.monotonic(), done
                        say(f"{done:,} of {total:,} episodes")
        finally:
            folder.save()
    if signals:
        say(f"Stopped after {done:,} of {total:,} episodes. The same command plays the rest.")
        raise Interrupted(signals[0])


def _remark(played: Played) -> str | None:
    if played.problem:
        return f"Warning: a video failed, though its episode counts. {played.problem}"
    if played.renderer == RAY_CASTING:
        return "Rendering by ray casting, without OpenGL. `longrein doctor` says how to get it."
    return played.renderer and f"Rendering with {played.renderer}."


def _say_once(text: str | None, said: set[str]) -> None:
    if text and text not in said:
        said.add(text)
        say(text)
