"""Turns a signal into a stop that first lets the trials save, within a deadline."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from longrein_base.errors import Interrupted
from longrein_experiments.signals import on_stop_signal

DEADLINE_SECONDS = 25  # Kubernetes and Slurm allow 30 by default.
_CLEANUP_SECONDS = 4
_ECHO_SECONDS = 1  # A wrapper such as make or uv passes on a signal that we also got ourselves.


@dataclass
class Request:
    signal: int = 0
    since: float = 0


@contextmanager
def graceful_stop(ask_to_stop: Callable[[], None], note: Callable[[str], None]) -> Iterator[Request]:
    """Call `ask_to_stop` at the first signal. A second one, or the deadline, raises Interrupted."""
    stop, asked, over = Request(), threading.Event(), threading.Event()

    def handle(number: int) -> None:
        if not stop.signal:
            stop.signal, stop.since = number, time.monotonic()
            ask_to_stop()
            asked.set()
        elif time.monotonic() - stop.since > _ECHO_SECONDS:
            raise Interrupted(stop.signal)

    def watch() -> None:
        asked.wait()
        if not stop.signal:
            return
        note("Stopping after a last checkpoint. Interrupt again to skip it.")
        if not over.wait(DEADLINE_SECONDS):
            note(f"No checkpoint within {DEADLINE_SECONDS} s. A resume goes on from the one before.")
            signal.pthread_kill(threading.main_thread().ident or 0, stop.signal)
            if not over.wait(_CLEANUP_SECONDS):  # Stuck inside Ray, where Python cannot raise.
                os._exit(128 + stop.signal)

    threading.Thread(target=watch, daemon=True).start()
    try:
        with on_stop_signal(handle):
            yield stop
    finally:
        over.set()
        asked.set()
