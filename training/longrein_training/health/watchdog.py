"""Ends a process whose environment hangs, so that the trial is tried again like one that crashed.

A thread looks at the stack once a second, so stepping costs nothing more. Only a single call into an environment on the
host is timed: not a rollout, an update or a compilation, however long those take.
"""

import faulthandler
import os
import re
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

HANG = "The environment hangs"  # Begins the line above the stack in the log.
_CALLS_ENVIRONMENTS = re.compile(r"longrein_training/envs/(?!mjx/)")
_LOOK_SECONDS = 1.0
_WARNING_SHARE = 1 / 4
_SLOW_MARGIN = 10  # A simulator whose calls have been slow may take so many times the slowest.
_running: list["_Watchdog"] = []


class _Watchdog(threading.Thread):
    def __init__(self, seconds: float) -> None:
        super().__init__(daemon=True)
        self.seconds, self.over, self._watched = seconds, threading.Event(), threading.get_ident()

    def run(self) -> None:
        call, since, slowest, has_warned = None, time.monotonic(), 0.0, False
        while not self.over.is_set():
            limit = max(self.seconds, _SLOW_MARGIN * slowest)
            # C code that hangs may hold the GIL, and so stop this thread. This timer needs no GIL.
            faulthandler.dump_traceback_later(limit + 2 * _LOOK_SECONDS, exit=True, file=2)
            self.over.wait(_LOOK_SECONDS)
            innermost, now = sys._current_frames().get(self._watched), time.monotonic()
            current = _call_into_environment(innermost)
            if current is None or current is not call:
                slowest = max(slowest, now - since) if call else slowest
                call, since, has_warned = current, now, False
            elif now - since > limit:
                _log(f"{HANG}: one call has taken {now - since:.0f} s.", innermost)
                os._exit(1)
            elif now - since > limit * _WARNING_SHARE and not has_warned:
                has_warned = True
                _log(f"One call of the environment has taken {now - since:.0f} s, of {limit:.0f} s allowed.", innermost)
        faulthandler.cancel_dump_traceback_later()


def start(seconds: float | None) -> None:
    """Watch the calling thread, in place of any earlier watch. None only ends the earlier watch."""
    if seconds == limit():
        return
    while _running:
        _running[0].over.set()
        _running.pop().join()
    if seconds:
        _running.append(_Watchdog(seconds))
        _running[0].start()


@contextmanager
def shown_if_slow(doing: str, seconds: float) -> Iterator[None]:
    """Log the stack if the block takes a share of that time. This is for the user's process, which is never ended."""
    watched, wait = threading.get_ident(), seconds * _WARNING_SHARE
    timer = threading.Timer(wait, lambda: _log(f"{doing} has taken {wait:.0f} s.", sys._current_frames().get(watched)))
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def limit() -> float | None:
    """Give the running watchdog's limit in seconds, so that a subprocess can start its own."""
    return _running[0].seconds if _running else None


def _call_into_environment(frame: FrameType | None) -> FrameType | None:
    """Find the stack frame that lasts as long as the current call into an environment. For C, it is the caller's."""
    callee = None
    while frame and "/jax/_src/" not in frame.f_code.co_filename:
        if _CALLS_ENVIRONMENTS.search(frame.f_code.co_filename):
            is_waiting_for_subprocess = frame.f_code.co_name == "receive"  # A subprocess has its own watchdog.
            return None if is_waiting_for_subprocess else callee or frame
        callee, frame = frame, frame.f_back
    return None


def _log(headline: str, frame: FrameType | None) -> None:
    """Write a headline and a stack to stderr, in the form in which faulthandler writes a crash."""
    lines = [f'  File "{one.filename}", line {one.lineno} in {one.name}' for one in traceback.extract_stack(frame)]
    os.write(2, "\n".join([headline, "Stack (most recent call first):", *reversed(lines), ""]).encode())
