"""Give the replicas each watched policy's newest version, and add up their metrics. No action waits for this."""

import asyncio
import logging
import os
import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from longrein_serving.metrics import Counts, add_up
from longrein_serving.served import Served
from longrein_serving.watch import PolicySource, Watch

REPORT_SECONDS = 2.0
_POLL_SECONDS = 0.2
_logger = logging.getLogger("ray.serve")


class Coordinator:
    """Watches the sources. Replicas ask it for changes, since a pushed update would be lost when one restarts."""

    def __init__(
        self, files: Mapping[str, bytes], watched: Mapping[str, PolicySource], folder: str | None = None
    ) -> None:
        if folder:
            os.chdir(folder)  # Sources may be relative paths, and resolving them once would pin a symbolic link.
        self._watches = {name: Watch(Served.load(name, files[name]), source) for name, source in watched.items()}
        self._reports: dict[str, tuple[float, Counts]] = {}
        self._events: deque[str] = deque(maxlen=100)
        self._changed = asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []
        for watch in self._watches.values():
            self._announce(watch.poll())

    async def changes(self, versions: Mapping[str, str], wait: bool) -> dict[str, bytes]:
        """Return the policy files that differ from these versions. With `wait`, wait a while for there to be some."""
        if not self._tasks:  # They start here, because Serve may run the constructor outside the event loop.
            self._tasks = [asyncio.create_task(self._follow(watch)) for watch in self._watches.values()]
        if wait and not self._newer(versions):
            await self._wait_for_event(30)
        return self._newer(versions)

    async def totals(self, replica: str, counts: Counts) -> Counts:
        """Record one replica's counts, and return the sum over all. A dead replica's sockets no longer count."""
        now = time.monotonic()
        self._reports[replica] = now, counts
        reports = self._reports.values()
        return add_up(part if now - at < 3 * REPORT_SECONDS else replace(part, sockets={}) for at, part in reports)

    async def events(self, seconds: float) -> list[str]:
        """Return the log lines since the last call, waiting up to `seconds` for the first."""
        if not self._events:
            await self._wait_for_event(seconds)
        return [self._events.popleft() for _ in range(len(self._events))]

    async def _wait_for_event(self, seconds: float) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._changed.wait(), seconds)

    def _newer(self, versions: Mapping[str, str]) -> dict[str, bytes]:
        newest = {name: watch.newest for name, watch in self._watches.items() if watch.newest}
        return {name: file for name, (version, file) in newest.items() if version != versions[name]}

    async def _follow(self, watch: Watch) -> None:
        while True:
            start = time.monotonic()
            self._announce(await asyncio.to_thread(watch.poll))
            # A slow source, such as object storage, is asked less often.
            pause = max(_POLL_SECONDS, 10 * (time.monotonic() - start))
            await asyncio.sleep(min(pause, 10))

    def _announce(self, line: str | None) -> None:
        if line:
            _logger.warning(line)
            self._events.append(line)
            self._changed.set()
            self._changed = asyncio.Event()
