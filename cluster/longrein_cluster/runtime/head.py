"""The embedded Ray: a head on loopback, in a process of its own that ends when its owner does.

The head has its own session, so a signal to the command's process group leaves Ray alive long enough to save.
It watches a pipe from its owner, so even `kill -9` of the owner leaves nothing behind.
"""

import ctypes
import os
import select
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import IO

import psutil

from longrein_base.errors import LongreinError
from longrein_cluster.private import ON_LOOPBACK, start_lean_head
from longrein_experiments.console import say
from longrein_training.process import environment_with_gpus, usable_cpus

# A Ray head asks the clouds' metadata addresses where it runs. No setting stops that, but it obeys a proxy.
_CLOSED_PORT, _LOOPBACK = "http://127.0.0.1:9", "localhost,127.0.0.1,::1"
PROXY_SHIELD = {
    name: value
    for key, value in {"http_proxy": _CLOSED_PORT, "https_proxy": _CLOSED_PORT, "no_proxy": _LOOPBACK}.items()
    for name in (key, key.upper())
}
LOCAL_ONLY = {**ON_LOOPBACK, "RAY_USAGE_STATS_ENABLED": "0"}  # Ray reads these on import.
# On a crowded machine, Ray's own limits of a minute or less would give up on processes that are only slow.
_LONG_TIMEOUTS = {
    "RAY_gcs_server_port_wait_time_s": "600",
    "RAY_raylet_start_wait_time_s": "600",
    "RAY_agent_register_timeout_ms": "600000",
    "RAY_worker_register_timeout_seconds": "600",
    "RAY_health_check_failure_threshold": "60",
}
_REPORT_SECONDS = 20
_PR_SET_CHILD_SUBREAPER = 36
_OBJECT_STORE_SHARE = 0.05  # Of the memory. The workers' rollouts pass through it, and Ray spills what does not fit.


@contextmanager
def embedded_head(cpus: int | None = None) -> Iterator[Callable[[], str]]:
    """Start a head. Yields a function that waits for its address, so that the caller can import Ray meanwhile."""
    # Ray's socket paths must stay under 104 bytes, which macOS's own temporary folder does not allow.
    folder = tempfile.mkdtemp(prefix="lr-", dir=os.environ.get("RAY_TMPDIR", "/tmp"))
    reader, writer = os.pipe()
    head = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, folder, str(writer), str(cpus or usable_cpus())],
        stdin=subprocess.PIPE,
        pass_fds=[writer],
        start_new_session=True,
        env={**_LONG_TIMEOUTS, **environment_with_gpus(), **LOCAL_ONLY, **PROXY_SHIELD},
    )
    os.close(writer)

    with os.fdopen(reader) as answer:

        def address() -> str:
            _say_what_is_awaited(psutil.Process(head.pid), answer)
            line = answer.readline().strip()
            if not line.startswith("ready "):
                raise LongreinError(f"Ray did not start. {line}")
            return line.removeprefix("ready ")

        try:
            yield address
        finally:
            head.communicate()  # Closes the pipe and waits.
            shutil.rmtree(folder, ignore_errors=True)


def _say_what_is_awaited(head: psutil.Process, answer: IO[str]) -> None:
    while not select.select([answer], [], [], _REPORT_SECONDS)[0]:
        has_node = False
        with suppress(psutil.Error):
            has_node = any(child.name() == "raylet" for child in head.children())
        load = f"This machine's load is {psutil.getloadavg()[0]:.0f} on {usable_cpus()} cores."
        say(f"Waiting for Ray to start its {'node' if has_node else 'head'}. {load}")


def _end_with_owner(folder: str) -> None:
    """Wait until the owner's pipe closes, then kill all of Ray and remove its folder."""
    os.read(0, 1)
    while descendants := [p for p in psutil.Process().children(recursive=True) if _is_alive(p)]:
        for process in descendants:
            with suppress(psutil.Error):
                process.kill()
        while any(map(_is_alive, descendants)):
            time.sleep(0.01)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _is_node_alive() -> bool:
    return any(child.name() == "raylet" and _is_alive(child) for child in psutil.Process().children())


def _run_head(folder: str, answer: int, cpus: int) -> None:
    os.set_inheritable(answer, False)
    if sys.platform == "linux":  # Adopt the workers of a raylet that dies, so that they end with the rest.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    threading.Thread(target=_end_with_owner, args=[folder]).start()
    try:
        address = start_lean_head(
            folder,
            _is_node_alive,
            # A container's quota can be lower than the cores that this process may run on, and Ray knows it.
            num_cpus=None if cpus == os.cpu_count() else cpus,
            include_dashboard=False,
            log_to_driver=False,
            object_store_memory=min(int(_OBJECT_STORE_SHARE * psutil.virtual_memory().total), 2 * 10**9),
        )
        line = f"ready {address}"
    except Exception as error:
        line = " ".join(str(error).split())
    os.write(answer, f"{line}\n".encode())
    threading.Event().wait()


if __name__ == "__main__":
    _run_head(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
