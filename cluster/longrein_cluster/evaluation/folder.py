"""The output folder, which remembers finished episodes so that no command plays one twice or loses one."""

import re
from collections.abc import Sequence
from dataclasses import replace

from longrein_cluster.evaluation.records import EARLIER, EPISODES, Record, read_records, write_records
from longrein_cluster.evaluation.subjects import Subject
from longrein_cluster.evaluation.worker import Batch, Played
from longrein_cluster.pages import check_replaceable
from longrein_policy.errors import InputError
from longrein_policy.storage import Location

PAGE = "index.html"
_BATCH_EPISODES = 20  # At most this many are lost with a worker.


class Folder:
    """The episodes that one command asks for. Opening it proves that the folder can be written."""

    def __init__(
        self, location: Location, subjects: Sequence[Subject], seeds: range, videos: int, full_quality: bool
    ) -> None:
        if location.is_file():
            raise InputError(f"{location} is a file. Give --out a folder.")
        check_replaceable(location / PAGE)
        self._location, self._subjects, self._seeds = location, subjects, seeds
        self._filmed, self._full_quality = seeds[:videos], full_quality
        self._files = {child.name for child in location.children()}
        latest = read_records(location / EPISODES)
        self._known = {record.key: record for record in read_records(location / EARLIER) + latest}
        setups = {subject.setup for subject in subjects}
        self._displaces = any(record.setup not in setups or record.seed not in seeds for record in latest)
        write_records(location / EPISODES, latest)

    def records(self) -> list[Record]:
        """Those that are asked for and done."""
        return [
            replace(record, policy=subject.name, video=name if name in self._files else None)
            for subject in self._subjects
            for seed in self._seeds
            if (record := self._known.get((subject.setup, seed)))
            for name in [self._video_name(subject, seed)]
        ]

    def missing(self, workers: int) -> list[Batch]:
        """What is left to play: each video alone and first, as it is slow, then the rest in even batches."""
        filming, batches = [], []
        size = min(_BATCH_EPISODES, max(1, len(self._seeds) * len(self._subjects) // (4 * workers)))
        for subject in self._subjects:
            plain = []
            for seed in self._seeds:
                video, done = self._video_name(subject, seed), (subject.setup, seed) in self._known
                if video and not (done and video in self._files):
                    filming.append(Batch(subject, (seed,), video=True, full_quality=self._full_quality))
                elif not done:
                    plain.append(seed)
            batches += [Batch(subject, tuple(plain[start : start + size])) for start in range(0, len(plain), size)]
        return filming + batches

    def add(self, subject: Subject, played: Played) -> None:
        episode, video = played.episode, self._video_name(subject, played.episode.seed) if played.video else None
        if video and played.video:
            (self._location / video).write_bytes(played.video)
            self._files.add(video)
        figures = episode.seed, episode.total_reward, episode.length, episode.ending
        self._known[subject.setup, episode.seed] = Record(subject.name, subject.env, *figures, video, subject.setup)

    def save(self) -> None:
        if self._displaces:
            write_records(self._location / EARLIER, list(self._known.values()))
            self._displaces = False
        write_records(self._location / EPISODES, self.records())

    def _video_name(self, subject: Subject, seed: int) -> str | None:
        """It names the setup, so that another policy's video never replaces this one."""
        if seed not in self._filmed or not subject.can_record:
            return None
        env = re.sub(r"[^A-Za-z0-9]+", "-", subject.env).strip("-")[-60:]
        return f"{env}-{subject.setup[:8]}-seed{seed}{'-full' if self._full_quality else ''}.mp4"
