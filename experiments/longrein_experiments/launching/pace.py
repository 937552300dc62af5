"""Measures how fast a trial trains, and notices when it has gone quiet."""

import math
import time
from collections import deque

from longrein_experiments.launching.messages import Progress

PATIENCE_SECONDS = 30
_SLOW_MARGIN = 3  # A trial whose reports have been slow may take so many times the longest gap.
_RECENT_REPORTS = 20


class Pace:
    def __init__(self) -> None:
        self._recent: deque[Progress] = deque(maxlen=_RECENT_REPORTS)
        self._heard = math.inf  # When the trial started or last reported.
        self._longest_gap = 0.0
        self._is_quiet = False

    @property
    def has_started(self) -> bool:
        return self._heard < math.inf

    @property
    def has_reported(self) -> bool:
        return bool(self._recent)

    def start(self) -> None:
        self._heard = time.monotonic()

    def add(self, progress: Progress) -> None:
        if self._recent:
            self._longest_gap = max(self._longest_gap, time.monotonic() - self._heard)
        self._heard, self._is_quiet = time.monotonic(), False
        if not self._recent or progress.steps > self._recent[-1].steps:  # Otherwise it is waiting at a rung.
            self._recent.append(progress)

    def steps_per_second(self, *, is_done: bool) -> float | None:
        """Give the recent rate. The first report includes compilation, so it counts only if there is no other."""
        first, last = self._recent[0], self._recent[-1]
        if last is not first:
            return (last.steps - first.steps) / (last.seconds - first.seconds)
        return last.steps / last.seconds if is_done else None

    def new_silence(self) -> float | None:
        """Give the seconds since the last report, once, when they have become unusually many."""
        silence = time.monotonic() - self._heard
        if self._is_quiet or silence <= max(PATIENCE_SECONDS, _SLOW_MARGIN * self._longest_gap):
            return None
        self._is_quiet = True
        return silence
