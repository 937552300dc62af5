"""Send HTTP requests over one kept connection, each with a deadline for the whole exchange.

`http.client` has no such deadline, and parses headers so slowly that a call on loopback takes half as long again.
"""

import socket
import ssl
import time
from contextlib import suppress

import httptools


class _Response:
    """Collects a response from the callbacks of httptools' parser."""

    def __init__(self) -> None:
        self.body = bytearray()
        self.on_body = self.body.extend
        self.whole = False

    def on_message_complete(self) -> None:
        self.whole = True


class Connection:
    """Connects to a server when it is first used, and again after any failure."""

    def __init__(self, host: str, port: int, tls: bool, headers: str) -> None:
        self._address = host, port
        self._tls = ssl.create_default_context() if tls else None
        self._headers = headers
        self._socket: socket.socket | None = None

    def request(self, method: str, path: str, body: bytes, deadline: float) -> tuple[int, bytearray]:
        """Return a request's status and body by a `time.monotonic` deadline. Every failure is an OSError."""
        head = f"{method} {path} HTTP/1.1\r\n{self._headers}Content-Length: {len(body)}\r\n\r\n"
        response = _Response()
        parser = httptools.HttpResponseParser(response)
        try:
            with suppress(BrokenPipeError, ConnectionResetError):  # A server that refuses a body early has said why.
                self._ready(deadline).sendall(head.encode() + body)
            while not response.whole:
                data = self._ready(deadline).recv(65536) if self._socket else b""
                if not data:
                    raise ConnectionError("the server closed the connection")
                parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            raise ConnectionError("the answer is not HTTP") from None
        finally:
            if not response.whole:
                self.close()  # Otherwise the next request would read this one's answer.
        return parser.get_status_code(), response.body

    def close(self) -> None:
        if self._socket:
            self._socket.close()
        self._socket = None

    def _ready(self, deadline: float) -> socket.socket:
        if (seconds := deadline - time.monotonic()) <= 0:
            raise TimeoutError("timed out")
        if not self._socket:
            self._socket = socket.create_connection(self._address, seconds)
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if self._tls:
                self._socket = self._tls.wrap_socket(self._socket, server_hostname=self._address[0])
        self._socket.settimeout(seconds)
        return self._socket
