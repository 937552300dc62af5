"""`longrein serve` under load while versions are swapped, a replica is killed, or a million requests pass.

Exits 1 if a request fails or memory grows.
"""

import argparse
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
from serve_load import OBSERVATION, load, server, write_policy

import longrein

REPLICA = "ray::ServeReplica:longrein:policies"
SERVE = ("-m", "longrein", "serve")


def family(pid: int, title: str = "") -> list[psutil.Process]:
    """The command's processes whose command line holds this text."""
    found = []
    for process in [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]:
        with suppress(psutil.Error):
            found += [process] * (title in " ".join(process.cmdline()))
    return found


def wait_until(condition: Callable[[], object]) -> float:
    start = time.monotonic()
    while not condition():
        if time.monotonic() > start + 120:
            raise TimeoutError
        time.sleep(0.02)
    return time.monotonic() - start


def swaps(path: Path) -> bool:
    stop, delays = threading.Event(), []
    with server(*SERVE, path, "--watch") as (port, _), ThreadPoolExecutor(1) as pool:
        traffic = pool.submit(load, port, 32, 280, lambda _: stop.is_set())  # These callers never retry.
        try:
            with longrein.Client(f"http://127.0.0.1:{port}") as client:
                for seed in range(1, 21):
                    new = write_policy(path, seed)
                    delays.append(wait_until(lambda new=new: client.step(OBSERVATION) and client.version == new))
        finally:
            stop.set()
        statuses = traffic.result()
    failed = statuses.total() - statuses[200]
    print(
        f"{len(delays)} swaps: {failed} of {statuses.total():,} requests failed; the slowest took {max(delays):.1f} s"
    )
    return not failed


def kill(path: Path) -> bool:
    stop, calls, failures = threading.Event(), [], []

    def drive(port: int) -> None:
        with longrein.Client(f"http://127.0.0.1:{port}") as client:
            while not stop.is_set() and len(calls) < 1_000_000:
                start = time.perf_counter()
                try:
                    client.act(OBSERVATION)
                except longrein.LongreinError as error:
                    failures.append(error)
                calls.append(time.perf_counter() - start)

    def listening(pid: int) -> int:
        sockets = [c for replica in family(pid, REPLICA) for c in replica.net_connections()]
        return sum(c.status == "LISTEN" and c.laddr.ip == "127.0.0.1" for c in sockets)

    with server(*SERVE, path, "--replicas", 2) as (port, pid), ThreadPoolExecutor(8) as pool:
        wait_until(lambda: listening(pid) == 2)
        drivers = [pool.submit(drive, port) for _ in range(8)]
        try:
            time.sleep(3)
            victim = family(pid, REPLICA)[0]
            victim.kill()
            back = wait_until(lambda: not victim.is_running() and listening(pid) == 2)
            time.sleep(3)
        finally:
            stop.set()
        for driver in drivers:
            driver.result()
    print(
        f"One of two replicas killed: {len(failures)} of {len(calls):,} Client calls failed; "
        f"the slowest took {max(calls) * 1000:.0f} ms; its replacement was up after {back:.0f} s"
    )
    return not failures


def memory(path: Path) -> bool:
    sizes, answered = [], 0
    with server(*SERVE, path) as (port, pid):
        for _ in range(10):
            answered += load(port, 32, 300, lambda count: count >= 100_000)[200]
            sizes.append([sum(p.memory_info().rss for p in family(pid, t)) / 1e6 for t in (REPLICA, "haproxy", "")])
            print("{:>9,} answers: replica {:.1f} MB, HAProxy {:.1f} MB, all {:.0f} MB".format(answered, *sizes[-1]))
    return answered >= 1_000_000 and all(
        last < 1.02 * first + 1 for first, last in zip(sizes[0], sizes[-1], strict=True)
    )


def main() -> None:
    checks = {check.__name__: check for check in (swaps, kill, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=checks)
    only = parser.parse_args().only
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "policy.safetensors")
        write_policy(path)
        passed = [check(path) for name, check in checks.items() if only in (None, name)]
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
