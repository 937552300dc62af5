"""Runs evaluations in processes of this machine, since starting Ray takes longer than most evaluations do."""

import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.process import BaseProcess
from typing import Any

import loky

from longrein_experiments.evaluation.pool import WORKER_VARIABLES, Pool, has_ended
from longrein_training.process import NO_GPU

_LOCAL_VARIABLES = {
    "PYTHONUNBUFFERED": "1",  # What a process printed just before it crashed must reach the log.
    "PYTHONSAFEPATH": "1",  # A file in the working folder must not stand in for a module that loky imports.
    "LOKY_MAX_MEMORY_LEAK_SIZE": "1e18",  # loky would take a compiled task for a leak, and replace its process.
}


def local_pool(size: int, attempts: int = 4) -> Pool:
    """Make a pool of processes that see no GPU. They end with this one, also after `kill -9`."""
    return Pool(_Process, size, attempts)


class _Process:
    """Gives one process a loky executor of its own, because an executor that loses a process fails all its calls.

    Unlike `multiprocessing`, loky does not import the user's script again.
    """

    def __init__(self, cancelled: threading.Event) -> None:
        threads = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1")}
        variables = threads | WORKER_VARIABLES | _LOCAL_VARIABLES | NO_GPU
        self._pool = loky.ProcessPoolExecutor(1, initializer=_prepare_worker, initargs=(os.getpid(),), env=variables)
        self._cancelled = cancelled
        self._process: BaseProcess | None = None

    def run(self, call: Callable[[], Any]) -> Any:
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
        while not has_ended(future, self._cancelled):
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
        time.sleep(0.2)
    os.killpg(0, signal.SIGKILL)
