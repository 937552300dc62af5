"""What the serving benchmarks share: the policy, servers in processes of their own, and callers on bare sockets.

An HTTP library takes longer than the servers do, so these callers send prepared bytes and read only the framing.
"""

import json
import re
import selectors
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
from websockets.frames import Frame, Opcode

from longrein_base.storage import Location
from longrein_policy.file import save_policy, version_of
from longrein_serving.access import reserved_port

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from policies import random_policy

ROUTE = "/v1/policies/default"
OBSERVATION = np.random.default_rng(0).normal(size=17).astype("<f4")
_BODY = json.dumps({"observation": OBSERVATION.tolist()})
_REQUEST = (
    f"POST {ROUTE}/act HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    f"Content-Length: {len(_BODY)}\r\n\r\n{_BODY}"
).encode()
_UPGRADE = (
    f"GET {ROUTE}/stream HTTP/1.1\r\nHost: localhost\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
    f"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: {'A' * 22}==\r\n\r\n"
).encode()
_FRAME = Frame(Opcode.BINARY, OBSERVATION.tobytes()).serialize(mask=True)


def write_policy(path: Path, seed: int = 0) -> str:
    """A 17-64-64-6 policy with a normaliser. Returns its version."""
    policy = random_policy(seed=seed)
    save_policy(policy, Location(str(path)))
    return version_of(policy)


@contextmanager
def server(*args: object, host: str = "127.0.0.1") -> Iterator[tuple[int, int]]:
    """Run `python ARGS --port PORT` until it gives actions. Yields the port and the process id."""
    with reserved_port(host, 0) as port:
        command = [sys.executable, *map(str, args), "--port", str(port)]
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            deadline = time.monotonic() + 300
            while not _answers(port, host):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    sys.exit(f"{command} did not start:\n{log.read()}")
                time.sleep(0.2)
            time.sleep(2)  # Serve's proxies are still settling.
            yield port, process.pid
        finally:
            process.terminate()


def _answers(port: int, host: str) -> bool:
    try:
        with http_caller(port, host) as call:
            call()
    except OSError:
        return False
    return True


def _connect(port: int, host: str = "127.0.0.1") -> socket.socket:
    connection = socket.create_connection((host, port), timeout=30)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def _receive(connection: socket.socket) -> bytes:
    if not (data := connection.recv(65536)):
        raise ConnectionError("The server closed the connection.")
    return data


def _is_whole(response: bytes) -> bool:
    head, gap, body = response.partition(b"\r\n\r\n")
    length = re.search(rb"(?i)content-length: (\d+)", head)
    return bool(gap) and (len(body) >= int(length[1]) if length else body.endswith(b"0\r\n\r\n"))


@contextmanager
def http_caller(port: int, host: str = "127.0.0.1") -> Iterator[Callable[[], list[float]]]:
    """Yields a function that gets one action."""
    with _connect(port, host) as connection:

        def call() -> list[float]:
            connection.sendall(_REQUEST)
            response = _receive(connection)
            while not _is_whole(response):
                response += _receive(connection)
            if not response.startswith(b"HTTP/1.1 200"):
                raise ConnectionError(response)
            return json.loads(response[response.index(b"{") : response.rindex(b"}") + 1])["action"]

        yield call


@contextmanager
def socket_caller(port: int, host: str = "127.0.0.1") -> Iterator[Callable[[], np.ndarray]]:
    with _connect(port, host) as connection, connection.makefile("rb") as stream:
        connection.sendall(_UPGRADE)
        while stream.readline().strip():
            pass

        def call() -> np.ndarray:
            connection.sendall(_FRAME)
            while True:
                first, length = stream.read(2)
                opcode, payload = Opcode(first & 15), stream.read(length)
                if opcode is Opcode.BINARY:
                    return np.frombuffer(payload, "<f4")
                if opcode is not Opcode.PING:
                    raise ConnectionError(payload)
                connection.sendall(Frame(Opcode.PONG, payload).serialize(mask=True))

        yield call


def load(port: int, connections: int, seconds: float, done: Callable[[int], bool] = lambda _: False) -> Counter[int]:
    """Keep a request in flight on each connection, for `seconds` or until `done(answers)`. Counts each status."""
    statuses: Counter[int] = Counter()
    deadline = time.monotonic() + seconds
    with ExitStack() as stack, selectors.DefaultSelector() as selector:
        for _ in range(connections):
            connection = stack.enter_context(_connect(port))
            selector.register(connection, selectors.EVENT_READ, bytearray())
            connection.sendall(_REQUEST)
        while selector.get_map():
            if not (ready := selector.select(30)):
                raise TimeoutError("No answer for 30 s.")
            for (connection, _, _, response), _ in ready:
                response += _receive(connection)
                if _is_whole(response):
                    statuses[int(response[9:12])] += 1
                    response.clear()
                    if time.monotonic() > deadline or done(statuses.total()):
                        selector.unregister(connection)
                    else:
                        connection.sendall(_REQUEST)
    return statuses
