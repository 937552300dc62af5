"""Does a driver's work on the storage off its main thread, so that a slow store holds up no trial."""

import threading
import zlib
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

_THREADS = 32
Result = TypeVar("Result")


class Background:
    """Runs jobs with the same name one after the other, in order. Only one thread may call these methods."""

    def __init__(self) -> None:
        # One executor with many threads would not keep that order.
        self._threads = [ThreadPoolExecutor(1) for _ in range(_THREADS)]
        self._jobs: list[Future[Any]] = []
        self.abandoned = threading.Event()  # It tells a job that is waiting out an outage to give up.

    def submit(self, name: str, job: Callable[[], Result]) -> Future[Result]:
        self._raise_errors()
        future = self._threads[zlib.crc32(name.encode()) % _THREADS].submit(job)
        self._jobs.append(future)
        return future

    def wait(self) -> None:
        wait(self._jobs)
        self._raise_errors()

    def abandon(self) -> None:
        """Drop the jobs that have not begun."""
        self.abandoned.set()
        for thread in self._threads:
            thread.shutdown(wait=False, cancel_futures=True)

    def _raise_errors(self) -> None:
        for job in [job for job in self._jobs if job.done()]:
            self._jobs.remove(job)
            job.result()
