"""Chooses the report's videos, from evaluation folders and from a trial's periodic evaluations."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import zip_longest
from statistics import fmean
from typing import NamedTuple

import numpy as np

from longrein_base.errors import InputError
from longrein_base.storage import Location
from longrein_experiments.evaluation.captions import caption, caption_of, policy_label
from longrein_experiments.evaluation.records import EPISODES, Record, read_records
from longrein_experiments.evaluation.scores import by_policy
from longrein_experiments.report.settings import evaluation_arguments
from longrein_experiments.runs.records import CHECKPOINTS_FOLDER, Run, Trial
from longrein_experiments.runs.sources import load_source
from longrein_policy.file import version_of

_MOST_VIDEOS, _MOST_BYTES = 6, 30 * 2**20  # So that the page still opens at once, and can be mailed.


class Clip(NamedTuple):
    content: bytes
    caption: str


class Videos(NamedTuple):
    of_result: list[Clip]  # Of the policy that the run stands for, with the arguments of its training.
    others: list[Clip]
    left_out: int


def choose_videos(run: Run, evaluation: Location | None, shown: Sequence[Clip]) -> Videos:
    """Read as many videos as fit the page, the run's result first. No episode comes twice, nor one that is `shown`."""
    if evaluation and not (evaluation / EPISODES).is_file():
        raise InputError(f"{evaluation} is not from `longrein evaluate`: it has no {EPISODES}.")
    found = list(_videos_in(evaluation)) if evaluation else []
    if not evaluation:
        for folder in _evaluations_in(run.location):
            with suppress(InputError):  # Some other tool's episodes.
                found += _videos_in(folder)
    version, env = _result_of(run) if found else (None, None)

    def is_result(record: Record) -> bool:
        changed = record.changes or record.condition
        return bool(version) and (record.version, record.env) == (version, env) and not changed

    found.sort(key=lambda video: (not is_result(video[1]), bool(video[1].condition)))
    distinct: dict[tuple[str, int], tuple[Location, Record]] = {}
    for file, record in found:
        distinct.setdefault(record.key, (file, record))
    of_result: list[Clip] = []
    others: list[Clip] = []
    room, left_out = _MOST_BYTES, 0
    for file, record in distinct.values():
        if len(of_result + others) == _MOST_VIDEOS or file.stat()[0] > room:
            left_out += 1
        elif (content := file.read_bytes()) not in (clip.content for clip in shown):
            text = f"{caption_of(record, names_env=record.env != env)} From {file.parent.absolute().name}/."
            (of_result if is_result(record) else others).append(Clip(content, text))
            room -= len(content)
    return Videos(of_result, others, left_out)


def early_to_late(run: Run, trial: Trial) -> list[Clip]:
    """Read the videos of one seed at evenly spread steps. If they do not all fit, the later ones stay."""
    evaluations = run.evaluations(trial)
    files = {file.name for file in evaluations.folder.children()}
    firsts = [(steps, result.videos[0]) for steps, result in evaluations.results().items() if result.videos]
    stored = [(steps, video) for steps, video in firsts if evaluations.video(steps, video).name in files]
    chosen, room = [], _MOST_BYTES
    spread = np.linspace(0, len(stored) - 1, min(_MOST_VIDEOS, len(stored)))
    for index in np.unique(spread.round())[::-1]:
        steps, video = stored[int(index)]
        if (size := evaluations.video(steps, video).stat()[0]) <= room:
            label, arguments = policy_label(trial.name, trial.name, steps), evaluation_arguments(run, trial, steps)
            text = caption(label, arguments, video.seed, video.total_reward, video.length)
            chosen.append(Clip(evaluations.video(steps, video).read_bytes(), text))
            room -= size
    return chosen[::-1]


def _result_of(run: Run) -> tuple[str | None, str | None]:
    """Find the version and the environment of the policy that the run stands for, if it has one yet."""
    with suppress(InputError):
        policy = load_source(run.location).policy
        return version_of(policy), policy.env
    return None, None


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
