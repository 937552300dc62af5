"""Chooses the report's videos, from evaluation folders and from a trial's periodic evaluations."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import zip_longest
from statistics import fmean

import numpy as np

from longrein_base.errors import InputError
from longrein_base.storage import Location
from longrein_experiments.evaluation.records import EPISODES, Record, read_records
from longrein_experiments.evaluation.scores import by_policy
from longrein_experiments.runs.evaluations import Evaluations, Video
from longrein_experiments.runs.records import CHECKPOINTS_FOLDER

_MOST_VIDEOS, _MOST_BYTES = 6, 30 * 2**20  # So that the page still opens at once, and can be mailed.


def choose_videos(run: Location, evaluation: Location | None) -> tuple[list[tuple[bytes, Record]], int]:
    """Read as many videos as fit the page, each with its episode, and count all that there are."""
    if evaluation and not (evaluation / EPISODES).is_file():
        raise InputError(f"{evaluation} is not from `longrein evaluate`: it has no {EPISODES}.")
    found = list(_videos_in(evaluation)) if evaluation else []
    if not evaluation:
        for folder in _evaluations_in(run):
            with suppress(InputError):  # Some other tool's episodes.
                found += _videos_in(folder)
    found.sort(key=lambda video: bool(video[1].condition))  # Those from --vary come last.
    chosen: list[tuple[bytes, Record]] = []
    room = _MOST_BYTES
    for file, record in found:
        if len(chosen) < _MOST_VIDEOS and (size := file.stat()[0]) <= room:
            chosen.append((file.read_bytes(), record))
            room -= size
    return chosen, len(found)


def early_to_late(evaluations: Evaluations) -> list[tuple[bytes, int, Video]]:
    """Read the videos of one seed at evenly spread steps. If they do not all fit, the later ones stay."""
    files = {file.name for file in evaluations.folder.children()}
    firsts = [(steps, result.videos[0]) for steps, result in evaluations.results().items() if result.videos]
    stored = [(steps, video) for steps, video in firsts if evaluations.video(steps, video).name in files]
    chosen, room = [], _MOST_BYTES
    spread = np.linspace(0, len(stored) - 1, min(_MOST_VIDEOS, len(stored)))
    for index in np.unique(spread.round())[::-1]:
        steps, video = stored[int(index)]
        if (size := evaluations.video(steps, video).stat()[0]) <= room:
            chosen.append((evaluations.video(steps, video).read_bytes(), steps, video))
            room -= size
    return chosen[::-1]


def _evaluations_in(run: Location) -> list[Location]:
    """List the evaluation folders in the run itself and up to two levels below it, newest first."""
    folders = [child for child in run.children() if child.name not in (CHECKPOINTS_FOLDER, "trials", "logs")]
    folders = [run, *folders, *(below for folder in folders if folder.is_dir() for below in folder.children())]
    files = [folder / EPISODES for folder in folders if (folder / EPISODES).is_file()]
    return [file.parent for file in sorted(files, key=lambda file: -file.stat()[1])]


def _videos_in(folder: Location) -> Iterator[tuple[Location, Record]]:
    """Yield each policy's first video, best policy first, then each policy's second, and so on."""
    groups = by_policy(read_records(folder / EPISODES)).values()
    best_first = sorted(groups, key=lambda group: -fmean(record.total_reward for record in group))
    files = {file.name: file for file in folder.children() if file.name.endswith(".mp4")}
    for turn in zip_longest(*([record for record in group if record.video in files] for group in best_first)):
        yield from ((files[record.video], record) for record in turn if record and record.video)
