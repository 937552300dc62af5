"""Drop stalled connections in the uvicorn servers that Serve starts, which would wait for a request for ever."""

import asyncio
import math
import re

import uvicorn.config
from starlette.middleware import Middleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from longrein_base.errors import InputError
from longrein_serving import bodies
from longrein_serving.wire import refuse

MAX_CONNECTIONS = 5000
MAX_HEAD_BYTES = 2**15
MAX_HEADERS = 128
_POLICY_CALL = re.compile(r"/(v1/policies/[^/]+/act|v2/models/.+/infer)/*$")  # Other applications may share the proxy.


class GuardedProtocol(HttpToolsProtocol):
    """Drops a connection whose request or answer stalls.

    An application cannot do that: it sees a request only once its headers are whole, and cannot tell whether its answer
    was read.
    """

    _deadline = math.inf  # When a request's next bytes are due. Between requests, uvicorn's own timer applies.
    _head_bytes = 0  # Bytes since the last request or piece of a body, so a trailer counts too.
    _is_first_piece = False  # Whether the request began in the bytes that are being parsed.
    _unsent = 0  # Bytes of answers that the caller had not read at the last check.
    _sent_at = 0.0  # When that number last changed.

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._deadline = self.loop.time() + bodies.STALL_SECONDS
        self._check()
        if len(self.connections) > MAX_CONNECTIONS:
            transport.abort()

    def data_received(self, data: bytes) -> None:
        self._deadline = bodies.extend_deadline(self._deadline, self.loop.time(), len(data))
        self._head_bytes += len(data)
        self._is_first_piece = False
        super().data_received(data)
        if self._head_bytes > MAX_HEAD_BYTES or len(self.headers or ()) > MAX_HEADERS:
            self.transport.abort()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._is_first_piece = True
        if self._deadline == math.inf:  # The request came in one piece with the end of the one before.
            self._deadline = self.loop.time() + bodies.STALL_SECONDS

    def on_body(self, body: bytes) -> None:
        super().on_body(body)
        self._head_bytes = 0

    def on_message_complete(self) -> None:
        super().on_message_complete()
        if self._is_first_piece:  # The request came in one piece, so the application has read none of it.
            self.scope[bodies.ARRIVED] = True  # type: ignore[literal-required]
        self._deadline, self._head_bytes = math.inf, 0
        if self.cycle and self.cycle.response_complete:  # After an early refusal, uvicorn's timer has stopped.
            self._deadline = self.loop.time() + self.timeout_keep_alive

    def on_response_complete(self) -> None:
        if self.cycle.response_complete:  # Otherwise the cycle belongs to a later request.
            self.cycle.body = bytearray()  # What a refusal left unread would stay as long as the connection.
        super().on_response_complete()

    def _check(self) -> None:
        """Drop the connection if it has stalled. Checking periodically costs less than a timer for each request."""
        if self not in self.connections:  # The connection is closed, or has become a WebSocket.
            return
        now, period, unsent = self.loop.time(), bodies.STALL_SECONDS / 5, self.transport.get_write_buffer_size()
        if not unsent or unsent != self._unsent:
            self._unsent, self._sent_at = unsent, now
        if self.flow.read_paused:  # The caller is waiting for us.
            self._deadline = max(self._deadline, now + bodies.STALL_SECONDS)
        # Waiting one more period lets the application answer a stalled body with 408 first.
        if now > min(self._deadline + period, self._sent_at + bodies.STALL_SECONDS):
            self.transport.abort()
        else:
            self.loop.call_later(period, self._check)


def guard_connections() -> None:
    """Make every uvicorn server that this process starts from now on use GuardedProtocol. Serve has no such option."""
    uvicorn.config.HTTP_PROTOCOLS["auto"] = f"{__name__}:{GuardedProtocol.__name__}"


def serve_guard() -> list[Middleware]:
    """Make Serve's proxy drop stalled callers. Name this function in RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH."""
    guard_connections()
    return [Middleware(_whole_bodies)]


def _whole_bodies(app: ASGIApp, /) -> ASGIApp:
    """Read a policy call's whole body, within the limits, before Serve's Python proxy sees the request.

    That proxy would take in a body of any size, and forward each piece in a call to a replica.
    """
    reader = bodies.BodyReader()

    async def read_first(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or not _POLICY_CALL.search(scope["path"]):
            return await app(scope, receive, send)
        try:
            unread = [{"type": "http.request", "body": await reader.read(scope, receive)}]
        except InputError as error:
            return await refuse(scope, send, error)

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        return await app({**scope, bodies.ARRIVED: True}, replay, send)

    return read_first
