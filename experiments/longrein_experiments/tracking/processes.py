"""Starts each tracker's process from the driver, passes on what it says, and gives it a while to end."""

import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec

from longrein_base.errors import missing_extra
from longrein_experiments.console import say
from longrein_experiments.runs.records import Run
from longrein_experiments.tracking.ledger import identity
from longrein_training.settings.schema import Settings

_AFTER_TRAINING_SECONDS = 30
_AFTER_SIGNAL_SECONDS = 3


def check_installed(settings: Settings) -> None:
    for name in settings.track:
        if not find_spec(name):
            raise missing_extra(f"track={name}", name)


def catch_up(run: Run) -> None:
    """Send what the trackers lack of a run that is not training, however long that takes."""
    with tracked(run, waits=True):
        pass


class _Process:
    def __init__(self, run: Run, name: str) -> None:
        self.name = name
        # In a session of its own, so that it outlasts a signal to the command, and sends the last checkpoint's rows.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "longrein_experiments.tracking", str(run.location.absolute()), name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )
        self._reader = threading.Thread(target=self._pass_on, daemon=True)
        self._reader.start()

    @property
    def exit_code(self) -> int | None:
        return self._process.poll()

    def ask_to_end(self) -> None:
        assert self._process.stdin
        with suppress(OSError):
            self._process.stdin.write(b"\n")

    def wait(self, seconds: float | None) -> None:
        self._reader.join(seconds)

    def leave(self, *, kill: bool) -> None:
        """Stop waiting for the process. If it is not killed, it ends by itself within seconds."""
        assert self._process.stdin
        self._process.stdin.close()
        if kill and self.exit_code is None:
            with suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def _pass_on(self) -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in lines:
                say(line.decode(errors="replace").rstrip())
        self._process.wait()


@contextmanager
def tracked(run: Run, *, waits: bool = False) -> Iterator[None]:
    """Keep the run's trackers up to date during the block. If it `waits`, they then take as long as they need."""
    if run.settings.track:
        identity(run.location)
    processes = [_Process(run, name) for name in run.settings.track]
    seconds, is_interrupted = None if waits else _AFTER_TRAINING_SECONDS, False
    try:
        yield
        processes = [process if process.exit_code is None else _Process(run, process.name) for process in processes]
    except KeyboardInterrupt:
        seconds, is_interrupted = _AFTER_SIGNAL_SECONDS, True
        raise
    finally:
        try:
            for process in processes:
                process.ask_to_end()
            began = time.monotonic()
            for process in processes:
                process.wait(None if seconds is None else max(0, began + seconds - time.monotonic()))
                if process.exit_code != 0 and not is_interrupted:
                    command = f"longrein resume {shlex.quote(str(run.location))}"
                    say(f"Warning: {process.name} is not up to date. To send the rest: {command}")
        finally:
            for process in processes:
                process.leave(kill=not is_interrupted)
