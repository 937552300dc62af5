"""Parse a request's untrusted bytes into a JSON object, within stated limits, and send answers."""

import json
import re
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
from pydantic_core import ValidationError, from_json, to_json
from starlette.types import Scope, Send

from longrein_base.errors import InputError, did_you_mean

MAX_BODY_BYTES = 4 * 2**20
MAX_DEPTH = 32
MAX_BATCH = 4096
JSON = (b"content-type", b"application/json")

_STRINGS = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_BRACKET_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))


class Refusal(InputError):
    """Refuses bad input with another HTTP status than 400."""

    def __init__(self, status: int, message: str, *headers: tuple[bytes, bytes]) -> None:
        super().__init__(message)
        self.status = status
        self.headers = headers


def status_of(error: InputError) -> int:
    return error.status if isinstance(error, Refusal) else 400


async def respond(send: Send, status: int, body: bytes, *headers: tuple[bytes, bytes], kind: str = "http") -> None:
    length = (b"content-length", b"%d" % len(body))
    await send({"type": f"{kind}.response.start", "status": status, "headers": [*headers, length]})
    await send({"type": f"{kind}.response.body", "body": body})


async def refuse(scope: Scope, send: Send, error: InputError) -> None:
    headers = error.headers if isinstance(error, Refusal) else ()
    kind = "websocket.http" if scope["type"] == "websocket" else "http"
    await respond(send, status_of(error), to_json({"error": str(error)}), JSON, *headers, kind=kind)


def quoted(text: str) -> str:
    """Quote a caller's text, cut to a length that suits a message."""
    return repr(text[:80])


def first_problem(error: ValidationError) -> str:
    first = error.errors()[0]
    return f"{'.'.join(map(str, first['loc']))}: {first['msg']}."


def check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise Refusal(413, f"The request is larger than the limit of {MAX_BODY_BYTES:,} bytes.")


def check_depth(start: bytes | bytearray) -> None:
    """Refuse JSON, or the start of it, that nests too deep."""
    if start.count(b"[") + start.count(b"{") > MAX_DEPTH:
        steps = np.frombuffer(_STRINGS.sub(b"", start).translate(_BRACKET_STEPS, _NOT_BRACKETS), np.int8)
        if steps.cumsum(dtype=np.int32).max(initial=0) > MAX_DEPTH:
            raise InputError(f"The JSON is nested deeper than the limit of {MAX_DEPTH} levels.")


def parse_object(body: bytes, keys: Collection[str]) -> dict[str, Any]:
    """Parse a JSON object that has no keys but these. NaN is left for the policy, which names its input."""
    try:
        if not body.startswith(b'{"') and (encoding := json.detect_encoding(body)) != "utf-8":
            body = body.decode(encoding).encode()  # Windows tools write byte order marks and UTF-16.
        check_depth(body)
        value = from_json(body, cache_strings=False)
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"The request is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise InputError(f"The request must be a JSON object with keys from: {', '.join(keys)}.")
    check_known(value, keys, "key")
    return value


def check_known(names: Iterable[str], known: Collection[str], kind: str) -> None:
    for name in names:
        if name not in known:
            hint = did_you_mean(name, known) or f" The {kind}s are: {', '.join(known)}."
            raise InputError(f"Unknown {kind} {quoted(name)}.{hint}")


def check_batch(size: int) -> None:
    if size == 0:
        raise InputError("The batch is empty.")
    if size > MAX_BATCH:
        raise Refusal(413, f"The batch has {size:,} observations, and the limit is {MAX_BATCH:,}.")
