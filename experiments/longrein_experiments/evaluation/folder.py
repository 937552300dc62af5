"""Keeps an evaluation's output folder, so that no episode is lost and an interrupted evaluation can go on."""

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from longrein_base.errors import InputError
from longrein_base.storage import Location
from longrein_experiments.evaluation.edits import are_unchanged
from longrein_experiments.evaluation.records import (
    EARLIER,
    EPISODES,
    Record,
    read_progress,
    read_records,
    write_records,
)
from longrein_experiments.evaluation.targets import EvalTarget
from longrein_experiments.evaluation.worker import Chunk, ChunkResult, RenderedEpisode
from longrein_experiments.pages import check_replaceable
from longrein_training.metrics import MetricNames, means

PAGE = "index.html"
_CHUNK_EPISODES = 20  # At most this many are lost with a worker.


class Folder:
    """Holds the episodes that one command asks for. Opening it proves that the folder can be written."""

    def __init__(
        self, location: Location, targets: Sequence[EvalTarget], seeds: range, videos: int, full_quality: bool
    ) -> None:
        if location.is_file():
            raise InputError(f"{location} is a file. Give --out a folder.")
        check_replaceable(location / PAGE)
        self.location, self.targets, self.seeds = location, targets, seeds
        self.video_seeds, self._full_quality = seeds[:videos], full_quality
        self._earlier = read_records(location / EARLIER)
        latest, read = read_progress(location / EPISODES)
        may_go_on = read is not None and are_unchanged(read)
        self._done = self._usable(latest) if may_go_on else {}
        self._files_read = read if read and self._done else {}
        self._superseded = [record for record in latest if record.key not in self._done]
        self.metric_names = MetricNames(name for record in self.records() for name in record.metrics)
        write_records(location / EPISODES, latest, read)

    @property
    def asked(self) -> int:
        return len(self.targets) * len(self.seeds)

    @property
    def done(self) -> int:
        return len(self.records())

    def records(self) -> list[Record]:
        """List the episodes that are done. Where an environment reports success, an episode without it has failed."""
        judged = {record.env for record in self._done.values() if record.success is not None}
        records = []
        for target in self.targets:
            labels: dict[str, Any] = {
                "policy": target.name,
                "trial": target.trial,
                "trained_steps": target.trained_steps,
                "version": target.version,
                "condition": json.dumps(target.condition) if target.condition else None,
                "changes": json.dumps(target.changes) if target.changes else None,
            }
            for seed in self.seeds:
                if record := self._done.get((target.setup, seed)):
                    success = (record.success or 0.0) if record.env in judged else None
                    records.append(replace(record, success=success, **labels))
        return records

    def missing(self, workers: int) -> list[Chunk]:
        """Divide the missing episodes into chunks: each video alone and first, as it is slow, then the rest evenly.

        A target's chunks follow one another, since a worker keeps only the last environment that it compiled.
        """
        chunks = []
        size = min(_CHUNK_EPISODES, max(1, self.asked // (4 * workers)))
        for target in self.targets:
            left = [seed for seed in self.seeds if (target.setup, seed) not in self._done]
            with_video = [seed for seed in left if self._has_video(target, seed)]
            plain = left[len(with_video) :]
            chunks += [Chunk(target, (seed,), video=True, full_quality=self._full_quality) for seed in with_video]
            chunks += [Chunk(target, tuple(plain[start : start + size])) for start in range(0, len(plain), size)]
        return chunks

    def add(self, target: EvalTarget, result: ChunkResult) -> None:
        """Add a chunk's episodes. Their videos are written at once, and their rows by `save`."""
        if result.episodes:
            self._files_read = result.files_read | self._files_read
        for episode in result.episodes:
            self._add_episode(target, episode)

    def save(self) -> None:
        """Remove the outdated page, move an earlier command's episodes to earlier.parquet, and write the new ones."""
        (self.location / PAGE).remove()
        if self._superseded:
            distinct = {repr(record): record for record in self._earlier + self._superseded}
            write_records(self.location / EARLIER, list(distinct.values()))
            self._superseded = []
        records = self.records()
        is_finished = len(records) == self.asked
        write_records(self.location / EPISODES, records, None if is_finished else self._files_read)

    def _add_episode(self, target: EvalTarget, rendered: RenderedEpisode) -> None:
        episode, video = rendered.episode, None
        if rendered.video:
            video = self._video_name(target, episode.seed, rendered.video)
            (self.location / video).write_bytes(rendered.video)
        totals = self.metric_names.admit({name: total for name, total in episode.metrics.items() if total.samples})
        record = Record(
            policy=target.name,
            env=target.env,
            seed=episode.seed,
            total_reward=episode.total_reward,
            length=episode.length,
            ending=episode.ending,
            video=video,
            setup=target.setup,
            success=episode.success,
            metrics=means(totals),
            metric_counts={name: total.samples for name, total in totals.items()},
            cause=episode.cause,
        )
        self._done[record.key] = record

    def _usable(self, records: Sequence[Record]) -> dict[tuple[str, int], Record]:
        """Pick the episodes that this command asks for, and that have the video that it asks for."""
        targets, files = {target.setup: target for target in self.targets}, self.location.children()
        videos = {file.name for file in files if file.name.endswith("-full.mp4") == self._full_quality}
        return {
            record.key: record
            for record in records
            if record.setup in targets
            and record.seed in self.seeds
            and (record.video in videos if self._has_video(targets[record.setup], record.seed) else not record.video)
        }

    def _has_video(self, target: EvalTarget, seed: int) -> bool:
        return target.can_render and seed in self.video_seeds

    def _video_name(self, target: EvalTarget, seed: int, content: bytes) -> str:
        """Name a video by its content too, so that it never replaces that of an earlier result."""
        env = re.sub(r"[^A-Za-z0-9]+", "-", target.env).strip("-")[-60:]
        digest = hashlib.sha256(target.setup.encode() + content).hexdigest()[:8]
        return f"{env}-{digest}-seed{seed}{'-full' if self._full_quality else ''}.mp4"
