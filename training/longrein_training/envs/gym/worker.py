"""Runs a group of Gymnasium environments in a subprocess, which ends when its pipe closes."""

import faulthandler
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

from longrein_base.errors import LongreinError, ProcessLostError
from longrein_training.envs.gym.group import Group
from longrein_training.health import watchdog
from longrein_training.health.rule import STEPPING
from longrein_training.user_code import user_code


# Every step waits for a round trip. Through a loky executor's queues and threads that takes 0.65 ms, and through
# this pipe 0.27 ms.
class Worker:
    def __init__(self, make_group: Callable[[], Group]) -> None:
        self._pipe, theirs = Pipe()
        with theirs:  # `multiprocessing.Process` would import the main module again, which may be Ray's.
            command = [sys.executable, "-P", "-m", __name__, str(theirs.fileno())]
            self._process = subprocess.Popen(command, pass_fds=[theirs.fileno()])
        self.send((sys.path, watchdog.limit(), make_group))

    def send(self, message: Any) -> None:
        with suppress(OSError):  # `receive` tells why.
            self._pipe.send(message)

    def receive(self) -> Any:
        try:
            return self._pipe.recv()
        except (EOFError, OSError):
            raise ProcessLostError(f"An environment's process died with exit code {self._process.wait()}.") from None

    def close(self) -> None:
        self._pipe.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        self._process.kill()


def _work(pipe: Connection) -> None:
    sys.path[:], hang_seconds, make_group = pipe.recv()
    watchdog.start(hang_seconds)
    group = None
    with suppress(LongreinError):  # The first request meets the error again, and answers with it.
        group = make_group()
    while True:
        try:
            method, arguments = pipe.recv()
        except (EOFError, OSError):
            break
        try:
            group = group or make_group()
            with user_code(STEPPING if method == "step" else "The environment"):
                answer = getattr(group, method)(*arguments)
        except LongreinError as error:
            answer = error
        pipe.send(answer)
    if group:
        group.close()


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the trial to handle.
    faulthandler.enable(all_threads=False)
    _work(Connection(int(sys.argv[1])))
