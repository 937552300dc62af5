"""Read request bodies under limits of time and memory, so that a stalled caller cannot hold up the server."""

import asyncio

from starlette.types import Message, Receive, Scope

from longrein_base.errors import InputError
from longrein_serving.wire import Refusal, check_depth, check_size

STALL_SECONDS = 5.0
MIN_BYTES_PER_SECOND = 2**14
MAX_UNFINISHED_BYTES = 64 * 2**20
SMALL_BODY_BYTES = 2**14  # A body up to this size is never refused because of the others.
ARRIVED = "longrein.arrived"  # An ASGI scope has this key if its next message holds the whole body.


def extend_deadline(deadline: float, now: float, received: int) -> float:
    """Move a deadline on for the bytes received, but never so far that a fast start would allow a long pause."""
    return min(deadline + received / MIN_BYTES_PER_SECOND, now + STALL_SECONDS)


class BodyReader:
    """Reads the request bodies of one process. Those that are unfinished share MAX_UNFINISHED_BYTES."""

    def __init__(self) -> None:
        self.unfinished_bytes = 0

    async def read(self, scope: Scope, receive: Receive) -> bytes:
        if not scope.get(ARRIVED):
            return await self._read_arriving(scope, receive)
        body = _piece(await receive())  # A timer would add a sixth to the time of a small request.
        check_size(len(body))
        return body

    async def _read_arriving(self, scope: Scope, receive: Receive) -> bytes:
        """Read a body piece by piece, and refuse it as soon as it passes a limit."""
        check_size(int(dict(scope["headers"]).get(b"content-length", 0)))
        loop, body, checked = asyncio.get_running_loop(), bytearray(), 0
        deadline = loop.time() + STALL_SECONDS
        try:
            while True:
                async with asyncio.timeout_at(deadline):
                    message = await receive()
                piece = _piece(message)
                check_size(len(body) + len(piece))
                if not message.get("more_body"):
                    return b"".join((body, piece))
                body += piece
                self.unfinished_bytes += len(piece)
                if self.unfinished_bytes > MAX_UNFINISHED_BYTES and len(body) > SMALL_BODY_BYTES:
                    problem = "Too many large requests are arriving at once. Try again."
                    raise Refusal(503, problem, (b"retry-after", b"1"))
                if len(body) >= 2 * checked:  # Checking at each doubling keeps the cost linear in the size.
                    check_depth(body)
                    checked = len(body)
                deadline = extend_deadline(deadline, loop.time(), len(piece))
        except TimeoutError:
            raise Refusal(408, "The request's body stopped, or came too slowly.", (b"connection", b"close")) from None
        finally:
            self.unfinished_bytes -= len(body)
            body.clear()  # A refusal's traceback would keep the body in memory.


def _piece(message: Message) -> bytes:
    if message["type"] != "http.request":
        raise InputError("The connection closed before the request was whole.")
    return message.get("body", b"")
