"""Lets only one driver write a run. It takes a kernel lock, which dies with its owner, or else a lease.

The `filelock` library does not serve here: `status` must test the lock of a folder that it may not write, and a file
system without locks needs the same lease as object storage.
"""

import fcntl
import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from longrein_base.errors import InputError, LongreinError
from longrein_base.storage import Location
from longrein_experiments.console import say
from longrein_experiments.runs.json_records import write_record

LOCK_FILE = ".lock"
LEASE_VERSION = 1
LEASE_SECONDS = 30.0
_RENEWAL_SECONDS = 3.0
_RELEASE_SECONDS = 3.0  # In an outage, a driver ends without giving its lease back.


class Lock:
    """A driver's right to write a run."""

    is_lost = False

    def confirm(self) -> bool:
        """Tell whether the run is still this driver's. Call this before each write."""
        return not self.is_lost


class _KernelLock(Lock):
    def __init__(self, path: Path, descriptor: int) -> None:
        self._path, self._locked = path, os.fstat(descriptor)

    def confirm(self) -> bool:
        """Count the lock as lost if the folder has moved, since a write would then make a new one in its place."""
        try:
            self.is_lost |= not os.path.samestat(self._path.stat(), self._locked)
        except FileNotFoundError:
            self.is_lost = True
        return super().confirm()


class _Lease(Lock):
    def __init__(self, run: Location) -> None:
        self._run, self._renewed = run, 0.0
        self._record = {"owner": uuid.uuid4().hex, "host": _host(), "pid": os.getpid()}

    def write(self) -> None:
        now = time.time()
        write_record(self._run / LOCK_FILE, LEASE_VERSION, {**self._record, "renewed": now})
        self._renewed = now

    def renew(self) -> None:
        if not self.check():
            return
        checked, before = time.time(), self._renewed
        self.write()
        # A write that was held up until the lease had lapsed may have replaced another driver's.
        if time.time() > max(checked + _RENEWAL_SECONDS, before + LEASE_SECONDS):
            self.is_lost = True

    def check(self) -> bool:
        """Tell whether the stored lease is ours. If it is gone, another driver may have taken over and finished."""
        stored = _read_lease(self._run)
        if not stored or stored["owner"] != self._record["owner"]:
            self.is_lost = True
        return not self.is_lost

    def confirm(self) -> bool:
        # After an outage or a sleep, a write must not come before the driver sees that its lease has lapsed.
        return super().confirm() and (time.time() - self._renewed < LEASE_SECONDS / 2 or self.check())


@contextmanager
def locked(run: Location) -> Iterator[Lock]:
    """Lock a run, or refuse it if another driver holds it."""
    with ExitStack() as stack:
        lock = stack.enter_context(_kernel_lock(run)) if run.is_local else None
        yield lock or stack.enter_context(_lease(run))


def is_locked(run: Location) -> bool:
    if run.is_local:
        try:
            with Path(run.path, LOCK_FILE).open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except OSError:  # There is no such file, or the file system has no locks.
            pass
    lease = _read_lease(run)
    return lease is not None and _is_fresh(lease)


def _taken(run: Location) -> InputError:
    return InputError(f"Another process is training {run}. Stop it first, or watch it with `longrein status`.")


@contextmanager
def _kernel_lock(run: Location) -> Iterator[Lock | None]:
    """Take the kernel's lock, or yield None on a file system that has none, such as some mounts of Lustre and NFS."""
    with (run / LOCK_FILE).explained("write"):
        Path(run.path).mkdir(parents=True, exist_ok=True)
        file = Path(run.path, LOCK_FILE).open("ab")  # noqa: SIM115
    with file:
        lock: Lock | None = _KernelLock(Path(run.path, LOCK_FILE).absolute(), file.fileno())
        for _ in range(20):  # `status` takes the lock for an instant.
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                time.sleep(0.05)
            except OSError:
                lock = None
                break
        else:
            raise _taken(run)
        yield lock


@contextmanager
def _lease(run: Location) -> Iterator[Lock]:
    earlier = _read_lease(run)
    if earlier and _is_fresh(earlier):
        say(f"{run} has a lease from {earlier['host']}. Waiting up to {LEASE_SECONDS:.0f} s to see if it is renewed.")
        deadline = time.monotonic() + LEASE_SECONDS
        while _is_fresh(earlier) and time.monotonic() < deadline:
            time.sleep(1)
            if _read_lease(run) not in (earlier, None):
                raise _taken(run)
    lease, finished = _Lease(run), threading.Event()

    def renew() -> None:
        while not (finished.wait(_RENEWAL_SECONDS) or lease.is_lost):
            with suppress(LongreinError):  # An outage; the next round tries again.
                lease.renew()

    lease.write()
    time.sleep(0.5)  # pyarrow has no conditional write, so of two drivers that start together the later write wins.
    if not lease.check():
        raise _taken(run)
    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        yield lease
    finally:
        finished.set()
        renewer.join(_RELEASE_SECONDS)
        with suppress(LongreinError):
            if not renewer.is_alive() and lease.check():
                (run / LOCK_FILE).remove()


def _read_lease(run: Location) -> dict[str, Any] | None:
    try:
        lease = json.loads((run / LOCK_FILE).read_bytes(limit=4096))
        if lease.get("format_version", 1) <= LEASE_VERSION:  # The first release wrote none.
            return {key: lease[key] for key in ("owner", "host", "pid", "renewed")}
    except (InputError, ValueError, KeyError, TypeError, AttributeError):  # A copied local run has an empty file here.
        return None
    raise InputError(f"{run / LOCK_FILE} is from a newer Longrein. Upgrade Longrein.")


def _is_fresh(lease: dict[str, Any]) -> bool:
    is_known_dead = lease["host"] == _host() and not psutil.pid_exists(lease["pid"])
    return not is_known_dead and time.time() - lease["renewed"] < LEASE_SECONDS


def _host() -> str:
    """Name this host and its namespace of process ids, since containers can share a name without sharing those."""
    namespace = Path("/proc/self/ns/pid")
    return f"{socket.gethostname()} {namespace.readlink() if namespace.exists() else ''}".strip()
