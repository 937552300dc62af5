"""Follows a run for one tracker: `python -m longrein_experiments.tracking RUN TRACKER`.

A line on stdin asks for a last round, and the exit code says whether that went through. The end of stdin means that
the driver is gone. Each line on stdout is for the user.
"""

import fcntl
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from pkgutil import resolve_name

from longrein_base.redaction import redacted
from longrein_base.storage import Location
from longrein_experiments.tracking.ledger import FOLDER
from longrein_experiments.tracking.protocol import TRACKERS
from longrein_experiments.tracking.uploader import Uploader

_ROUND_SECONDS = 5
_LONGEST_PAUSE = 60
_ORPHAN_SECONDS = 10


def _end_with_driver(is_ending: threading.Event) -> None:
    while os.read(0, 1):
        is_ending.set()
    is_ending.set()
    time.sleep(_ORPHAN_SECONDS)
    os.killpg(os.getpid(), signal.SIGKILL)


def _wait_for_predecessor(run: Location, name: str) -> None:
    """Wait for the tracker's process of a killed driver, which may still be closing its trials."""
    if run.is_local:
        with suppress(OSError):
            descriptor = os.open(Path(run.path, FOLDER, f".{name}.lock"), os.O_CREAT | os.O_WRONLY, 0o666)
            fcntl.flock(descriptor, fcntl.LOCK_EX)  # Held until this process ends.


def _with_causes(error: BaseException) -> str:
    """Describe an error, and each one behind it that it does not quote."""
    text, cause = str(error) or repr(error), error.__cause__ or error.__context__
    if cause and str(cause) not in text:
        return f"{text} {type(cause).__name__}: {_with_causes(cause)}"
    return text


def _follow(run: Location, name: str) -> int:
    to_driver, is_ending = os.dup(1), threading.Event()
    os.dup2(2, 1)  # The trackers' libraries print too.

    def tell(text: str) -> None:
        with suppress(OSError):
            os.write(to_driver, f"{' '.join(redacted(text).split())}\n".encode(errors="replace"))

    threading.Thread(target=_end_with_driver, args=[is_ending], daemon=True).start()
    _wait_for_predecessor(run, name)
    uploader, failures, told = None, 0, set[type[Exception]]()
    while True:
        is_last = is_ending.is_set()
        try:
            uploader = uploader or Uploader(run, name, resolve_name(TRACKERS[name])(run), tell)
            uploader.sync(is_last=is_last)
        except Exception as error:
            if type(error) not in told:
                tell(f"Warning: sending to {name} failed, which does not affect training. {_with_causes(error)}")
                told.add(type(error))
            failures += 1
        else:
            if failures:
                tell(f"{name} has caught up.")
            failures = 0
            told.clear()
        if is_last:
            return 1 if failures else 0
        is_ending.wait(min(_ROUND_SECONDS * (1 + failures), _LONGEST_PAUSE))


if __name__ == "__main__":
    sys.exit(_follow(Location.parse(sys.argv[1]), sys.argv[2]))
