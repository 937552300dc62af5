"""Batches of episodes in processes of this machine. Starting Ray would take longer than most evaluations do."""

import faulthandler
import os
import signal
import subprocess
import sys
import threading
from collections import Counter, deque
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe, wait

from longrein_experiments.evaluation.folder import Folder
from longrein_experiments.evaluation.processes import WORKER_VARIABLES
from longrein_experiments.evaluation.progress import POLL_SECONDS, Results, collect
from longrein_experiments.evaluation.worker import HANG_SECONDS, Batch, Played, play_watched
from longrein_training.process import NO_GPU, usable_cpus

_ATTEMPTS = 4  # At a batch whose process is lost, as on Ray.


def play_missing(folder: Folder) -> None:
    """Play what the folder lacks. However this ends, the episodes that came back are saved."""
    cpus = usable_cpus()
    batches = folder.missing(cpus)
    collect(folder, batches, _results(deque(batches), cpus))


class _Worker:
    """`multiprocessing` would import the user's script again in each process."""

    def __init__(self) -> None:
        self.pipe, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", __name__, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the command to handle.
                env={"OMP_NUM_THREADS": "1", **os.environ, **WORKER_VARIABLES, **NO_GPU},
            )
        self._send((sys.path, HANG_SECONDS))

    def start(self, batch: Batch) -> None:
        self.batch = batch
        self._send(batch)

    def is_over(self) -> bool:
        """Whether `result` can be had. A child of the environment may keep a dead worker's pipe open."""
        return self.pipe.poll() or self._process.poll() is not None

    def result(self) -> tuple[list[Played], str | None] | None:
        """None if the process is lost."""
        with suppress(EOFError, OSError):
            return self.pipe.recv() if self.pipe.poll() else None
        return None

    def end(self) -> int:
        """With any simulator that its environment has started. Gives the exit code."""
        with suppress(OSError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.communicate()
        self.pipe.close()
        return self._process.returncode

    def _send(self, message: object) -> None:
        with suppress(OSError):  # `result` finds that it is lost.
            self.pipe.send(message)


def _results(waiting: deque[Batch], cpus: int) -> Results:
    idle: list[_Worker] = []
    busy: list[_Worker] = []
    losses: Counter[int] = Counter()
    try:
        while waiting or busy:
            # All are started before any is sent a batch, as a large policy fills the pipe until its reader is up.
            idle += [_Worker() for _ in range(min(cpus - len(busy), len(waiting)) - len(idle))]
            while waiting and idle:
                busy.append(idle.pop())
                busy[-1].start(waiting.popleft())
            wait([worker.pipe for worker in busy], POLL_SECONDS)
            ended = []
            for worker in [worker for worker in busy if worker.is_over()]:
                batch, result = worker.batch, worker.result()
                busy.remove(worker)
                if result:
                    idle.append(worker)
                    ended.append((batch, result))
                    continue
                code = worker.end()
                losses[id(batch)] += 1
                if losses[id(batch)] < _ATTEMPTS:
                    waiting.appendleft(batch)
                else:
                    ended.append((batch, ([], f"Its process was lost {_ATTEMPTS} times, last with exit code {code}.")))
            yield ended
    finally:
        for worker in idle + busy:
            worker.end()


def _end_with_owner() -> None:
    """Standard input closes when the command ends, even by `kill -9`."""
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)


def _work(pipe: Connection) -> None:
    sys.path[:], hang_seconds = pipe.recv()
    while True:
        pipe.send(play_watched(pipe.recv(), False, hang_seconds))


if __name__ == "__main__":
    faulthandler.enable()
    threading.Thread(target=_end_with_owner, daemon=True).start()
    _work(Connection(int(sys.argv[1])))
