"""Running `longrein` as a user does, in a process of its own."""

import os
import secrets
import socket
import subprocess
import sys
import time
from pathlib import Path

LONGREIN = str(Path(sys.executable).with_name("longrein"))
FIXTURES = Path(__file__).parent / "fixtures"
SHARED = Path(__file__).parents[2] / "shared"


def start(*args, env=None, **options):
    return subprocess.Popen(
        [LONGREIN, *map(str, args)],
        env={**os.environ, **(env or {})},
        text=True,
        **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "start_new_session": True, **options},
    )


def longrein(*args, code=0, **options):
    """Run a command to its end, and check its exit code."""
    with start(*args, **options) as process:
        try:
            stdout, stderr = process.communicate(timeout=400)
        finally:
            process.kill()
    assert process.returncode == code, stderr
    return subprocess.CompletedProcess(args, code, stdout, stderr)


def wait_for(condition, timeout=300):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return result


_ports_given = set()


def free_port():
    """Its taker listens only seconds later, so it is never given twice, and lies below the ephemeral ports."""
    port = 20_000 + secrets.randbelow(12_000)
    if port in _ports_given or is_listening(port):
        return free_port()
    _ports_given.add(port)
    return port


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
