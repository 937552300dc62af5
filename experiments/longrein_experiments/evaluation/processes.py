"""Runs evaluations in processes of this machine, since starting Ray takes longer than most evaluations do."""

import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from multiprocessing.process import BaseProcess
from typing import Any

import loky

from longrein_base.errors import LongreinError
from longrein_training.process import NO_GPU, ONE_XLA_THREAD

WORKER_VARIABLES = {
    "SDL_VIDEODRIVER": "offscreen",  # Not "dummy", with which highway-env draws nothing.
    "SDL_AUDIODRIVER": "dummy",
    **ONE_XLA_THREAD,
}
_LOCAL_VARIABLES = {
    "PYTHONUNBUFFERED": "1",  # What a process printed just before it crashed must reach the log.
    "PYTHONSAFEPATH": "1",  # A file in the working folder must not stand in for a module that loky imports.
    "LOKY_MAX_MEMORY_LEAK_SIZE": "1e18",  # loky would take a compiled task for a leak, and replace its process.
}
_POLL_SECONDS = 0.2


class WorkerLost(LongreinError):
    """The process of a call crashed, hung or was killed at every attempt."""


class LocalExecutor(Executor):
    """Runs calls in up to `workers` processes that see no GPU, and repeats a call whose process is lost.

    A process starts only when the others are busy. It ends with this one, also after `kill -9`.
    `shutdown(cancel_futures=True)` stops the calls that are running too.
    """

    def __init__(self, workers: int, attempts: int = 4) -> None:
        self._threads, self._attempts = ThreadPoolExecutor(workers), attempts
        self._is_cancelled = False
        self._workers: dict[int, _Worker] = {}  # By the thread that waits for its calls.

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        return self._threads.submit(self._call, partial(fn, *args, **kwargs))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """End the processes. This always waits, so that none outlives the executor."""
        self._is_cancelled |= cancel_futures
        self._threads.shutdown(cancel_futures=cancel_futures)
        while self._workers:
            self._workers.popitem()[1].end()

    def _call(self, call: Callable[[], Any]) -> Any:
        thread = threading.get_ident()
        for _ in range(self._attempts):
            if thread not in self._workers:
                self._workers[thread] = _Worker(lambda: self._is_cancelled)
            with suppress(BrokenExecutor):
                return self._workers[thread].call(call)
            code = self._workers.pop(thread).end()
        raise WorkerLost(f"Its process was lost {self._attempts} times, last with exit code {code}.")


class _Worker:
    """One process, in a pool of its own, because loky fails every call of a pool that loses a process.

    Unlike `multiprocessing`, loky does not import the user's script again.
    """

    def __init__(self, is_cancelled: Callable[[], bool]) -> None:
        threads = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1")}
        variables = threads | WORKER_VARIABLES | _LOCAL_VARIABLES | NO_GPU
        self._pool = loky.ProcessPoolExecutor(1, initializer=_prepare_worker, initargs=(os.getpid(),), env=variables)
        self._is_cancelled = is_cancelled
        self._process: BaseProcess | None = None

    def call(self, call: Callable[[], Any]) -> Any:
        if not self._process:
            pid = self._result_of(os.getpid)
            self._process = next((child for child in multiprocessing.active_children() if child.pid == pid), None)
        return self._result_of(call)

    def end(self) -> int | None:
        """Kill the process and any simulator that its environment has started, and return its exit code."""
        self._pool.shutdown(kill_workers=True)
        self._kill_group()
        return self._process.exitcode if self._process else None

    def _result_of(self, call: Callable[[], Any]) -> Any:
        future = self._pool.submit(call)
        while not wait([future], _POLL_SECONDS).done:
            if self._is_cancelled():
                raise CancelledError
            if self._process and not self._process.is_alive():
                self._kill_group()  # loky does not notice the loss while a forked simulator holds the process's pipe.
        return future.result()

    def _kill_group(self) -> None:
        if self._process and self._process.pid:
            with suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)


def _prepare_worker(owner: int) -> None:
    os.setsid()  # Ctrl-C is for the owner to handle.
    threading.Thread(target=_end_with, args=(owner,), daemon=True).start()
    # An environment starts its own processes as it would anywhere else.
    del os.environ["PYTHONSAFEPATH"]
    multiprocessing.set_start_method(None, force=True)


def _end_with(owner: int) -> None:
    while os.getppid() == owner:
        time.sleep(_POLL_SECONDS)
    os.killpg(0, signal.SIGKILL)
