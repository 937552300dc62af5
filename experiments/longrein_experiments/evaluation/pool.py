"""Runs calls on reused worker processes, so that a lost worker costs only the call that it was running."""

import threading
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from typing import Any, Protocol

from longrein_base.errors import LongreinError
from longrein_training.process import ONE_XLA_THREAD

WORKER_VARIABLES = {
    "SDL_VIDEODRIVER": "offscreen",  # Not "dummy", with which highway-env draws nothing.
    "SDL_AUDIODRIVER": "dummy",
    **ONE_XLA_THREAD,
}
_POLL_SECONDS = 0.2


class WorkerLost(LongreinError):
    """The process of a call crashed, hung or was killed at every attempt."""


class Worker(Protocol):
    """Runs calls in one process, which is reused so that imports and an MJX task's compilation happen once."""

    def run(self, call: Callable[[], Any]) -> Any:
        """Return the call's result, or raise `BrokenExecutor` if the process is lost."""

    def end(self) -> int | None:
        """Kill the process, and return its exit code if that is known."""


class Pool(Executor):
    """Runs calls on up to `size` workers, and starts one only when the others are busy.

    A call whose worker is lost goes to a new one. `shutdown(cancel_futures=True)` stops the running calls too.
    `start_worker` gets the event that such a shutdown sets, and passes it to `has_ended`.
    """

    def __init__(self, start_worker: Callable[[threading.Event], Worker], size: int, attempts: int) -> None:
        self._start_worker, self._attempts = start_worker, attempts
        self._threads, self._cancelled = ThreadPoolExecutor(size), threading.Event()
        self._workers: dict[int, Worker] = {}  # By the thread that waits for its calls.

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        return self._threads.submit(self._run, partial(fn, *args, **kwargs))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """End the workers. This always waits, so that none outlives the pool."""
        if cancel_futures:
            self._cancelled.set()
        self._threads.shutdown(cancel_futures=cancel_futures)
        while self._workers:
            self._workers.popitem()[1].end()

    def _run(self, call: Callable[[], Any]) -> Any:
        thread, code = threading.get_ident(), None
        for _ in range(self._attempts):
            if thread not in self._workers:
                self._workers[thread] = self._start_worker(self._cancelled)
            with suppress(BrokenExecutor):
                return self._workers[thread].run(call)
            code = self._workers.pop(thread).end()
        last = "" if code is None else f", last with exit code {code}"
        raise WorkerLost(f"Its process was lost {self._attempts} times{last}.")


def has_ended(future: Future[Any], cancelled: threading.Event) -> bool:
    """Wait a moment for a worker's call. Raise `CancelledError` if the pool has been told to stop."""
    if cancelled.is_set():
        raise CancelledError
    return bool(wait([future], _POLL_SECONDS).done)
