"""Treats Ctrl-C, SIGTERM and the SIGHUP of a closed terminal alike."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import NoReturn

from longrein_base.errors import Interrupted


@contextmanager
def on_stop_signal(handler: Callable[[int], None]) -> Iterator[None]:
    """Call `handler` with the signal's number. Only the main thread can take signals; elsewhere nothing changes."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    stops = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As it is under nohup.
        stops.append(signal.SIGHUP)
    before = {stop: signal.signal(stop, lambda number, _: handler(number)) for stop in stops}
    try:
        yield
    finally:
        for stop, earlier in before.items():
            signal.signal(stop, earlier or signal.SIG_DFL)


@contextmanager
def ctrl_c_deferred() -> Iterator[None]:
    """Hold back a first Ctrl-C until the block has ended. A second takes effect at once."""
    usual = signal.getsignal(signal.SIGINT)
    if not callable(usual) or threading.current_thread() is not threading.main_thread():
        yield
        return
    is_deferring, is_pending = True, False

    def handle(number: int, frame: FrameType | None) -> None:
        nonlocal is_deferring, is_pending
        is_pending, is_deferring = is_deferring, False
        if not is_pending:
            usual(number, frame)

    signal.signal(signal.SIGINT, handle)
    try:
        yield
    finally:
        is_deferring = False  # A debugger may put this handler back later.
        signal.signal(signal.SIGINT, usual)
    if is_pending:
        usual(signal.SIGINT, None)


def interrupt(number: int) -> NoReturn:
    raise Interrupted(number)
