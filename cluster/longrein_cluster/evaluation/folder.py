"""The output folder, which remembers finished episodes so that no command plays one twice or loses one."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace

from longrein_cluster.evaluation.records import EARLIER, EPISODES, Record, read_records, write_records
from longrein_cluster.evaluation.targets import EvalTarget
from longrein_cluster.evaluation.worker import Batch, Played
from longrein_cluster.pages import check_replaceable
from longrein_policy.shared.errors import InputError
from longrein_policy.shared.storage import Location
from longrein_training.rollout.metrics import MetricNames, means

PAGE = "index.html"
_BATCH_EPISODES = 20  # At most this many are lost with a worker.


class Folder:
    """The episodes that one command asks for. Opening it proves that the folder can be written."""

    def __init__(
        self, location: Location, targets: Sequence[EvalTarget], seeds: range, videos: int, full_quality: bool
    ) -> None:
        if location.is_file():
            raise InputError(f"{location} is a file. Give --out a folder.")
        check_replaceable(location / PAGE)
        self._location, self._targets, self._seeds = location, targets, seeds
        self._filmed, self._full_quality = seeds[:videos], full_quality
        self._files = {child.name for child in location.children()}
        latest = read_records(location / EPISODES)
        self._known = {record.key: record for record in read_records(location / EARLIER) + latest}
        setups = {target.setup for target in targets}
        self._must_archive = any(record.setup not in setups or record.seed not in seeds for record in latest)
        self.metric_names = MetricNames(name for record in self.records() for name in record.metrics)
        write_records(location / EPISODES, latest)

    def records(self) -> list[Record]:
        """Those that are asked for and done."""
        records = []
        for target in self._targets:
            condition = json.dumps(target.condition) if target.condition else None
            for seed in self._seeds:
                if record := self._known.get((target.setup, seed)):
                    name = self._video_name(target, seed)
                    video = name if name in self._files else None
                    records.append(replace(record, policy=target.name, condition=condition, video=video))
        return records

    def missing(self, workers: int) -> list[Batch]:
        """What is left to play: each video alone and first, as it is slow, then the rest in even batches.

        A target's batches follow one another, since a worker keeps only the last environment that it compiled.
        """
        batches = []
        size = min(_BATCH_EPISODES, max(1, len(self._seeds) * len(self._targets) // (4 * workers)))
        for target in self._targets:
            plain = []
            for seed in self._seeds:
                video, done = self._video_name(target, seed), (target.setup, seed) in self._known
                if video and not (done and video in self._files):
                    batches.append(Batch(target, (seed,), video=True, full_quality=self._full_quality))
                elif not done:
                    plain.append(seed)
            batches += [Batch(target, tuple(plain[start : start + size])) for start in range(0, len(plain), size)]
        return batches

    def add(self, target: EvalTarget, played: Played) -> None:
        episode, video = played.episode, None
        if played.video and (video := self._video_name(target, episode.seed)):
            (self._location / video).write_bytes(played.video)
            self._files.add(video)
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
        self._known[record.key] = record

    def save(self) -> None:
        if self._must_archive:
            write_records(self._location / EARLIER, list(self._known.values()))
            self._must_archive = False
        write_records(self._location / EPISODES, self.records())

    def _video_name(self, target: EvalTarget, seed: int) -> str | None:
        """It names the setup, so that another policy's video never replaces this one."""
        if seed not in self._filmed or not target.can_record:
            return None
        env = re.sub(r"[^A-Za-z0-9]+", "-", target.env).strip("-")[-60:]
        return f"{env}-{target.setup[:8]}-seed{seed}{'-full' if self._full_quality else ''}.mp4"
