"""Wait for Serve to start, which is slow on a busy machine. Only a step that makes no progress times out."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPException
from urllib.parse import urlsplit

import psutil

from longrein_base.errors import LongreinError

PATIENCE_SECONDS = 300.0  # For one step, on a machine with a core to spare.
REPORT_SECONDS = 20.0
_POLL_SECONDS = 0.25


class Progress:
    """Tracks the step of the start that is awaited, and how long it has taken."""

    def __init__(self) -> None:
        self.step = ""
        self._waited, self._counted_at = 0.0, time.monotonic()

    def waiting_for(self, step: str) -> None:
        """Record the awaited step, and raise if it has taken too long. The limit grows with the load per core."""
        now = time.monotonic()
        crowding = max(1, psutil.getloadavg()[0] / (psutil.cpu_count() or 1))
        if step == self.step:
            self._waited += (now - self._counted_at) / crowding
        else:
            self._waited = 0
        self.step, self._counted_at = step, now
        if self._waited > PATIENCE_SECONDS:
            raise LongreinError(f"Ray Serve did not start: it waited too long for {step}.")

    def wait(self, missing: Callable[[], str | None]) -> None:
        """Poll `missing`, which names the step that is still awaited, until it gives None."""
        while step := missing():
            self.waiting_for(step)
            time.sleep(_POLL_SECONDS)


@contextmanager
def reported_progress(report: Callable[[str], None]) -> Iterator[Progress]:
    """Report the awaited step periodically, from a thread, because some of Serve's calls block for a minute."""
    progress, over, start = Progress(), threading.Event(), time.monotonic()

    def keep_reporting() -> None:
        while not over.wait(REPORT_SECONDS):
            load = f"This machine's load is {psutil.getloadavg()[0]:.0f} on {psutil.cpu_count()} cores."
            report(f"Waiting for {progress.step or 'Ray'}, {time.monotonic() - start:.0f} s into the start. {load}")

    threading.Thread(target=keep_reporting, daemon=True).start()
    try:
        yield progress
    finally:
        over.set()


def proxy_lacks_route(url: str) -> bool:
    """Ask Serve's proxy for the health route. A proxy that takes no connection from this node is not waited for."""
    parts = urlsplit(url)
    try:
        with closing(HTTPConnection(parts.netloc, timeout=10)) as connection:
            connection.request("GET", f"{parts.path}/v2/health/ready")
            status = connection.getresponse().status
    except TimeoutError:
        return True
    except (OSError, HTTPException):
        return False
    return status == 404 or status >= 500
