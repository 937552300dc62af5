"""Route requests, as a bare ASGI application. A web framework's request objects would cost more than the policy."""

from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from functools import cache
from importlib.resources import files
from time import perf_counter
from typing import Any

import yaml
from pydantic_core import to_json
from starlette.types import Receive, Scope, Send

from longrein_base.errors import InputError, did_you_mean
from longrein_serving import acting, open_inference
from longrein_serving.access import TOKEN_VARIABLE, is_authorized
from longrein_serving.bodies import BodyReader
from longrein_serving.metrics import Counts, Page
from longrein_serving.served import Served
from longrein_serving.wire import JSON, Refusal, check_size, quoted, refuse, respond, status_of

MAX_SOCKETS = 256  # For each replica.

_PROMETHEUS = (b"content-type", b"text/plain; version=0.0.4; charset=utf-8")
_HEALTH = {"/v2/health/live": {"live": True}, "/v2/health/ready": {"ready": True}}


class App:
    """Serves policies by name. Assign to `policies[name]` to swap a version in.

    `totals` fetches the counts of all replicas together.
    """

    def __init__(
        self,
        policies: Iterable[Served],
        token_digest: bytes | None = None,
        totals: Callable[[], Awaitable[Counts]] | None = None,
    ) -> None:
        self.policies = {served.name: served for served in policies}
        self.counts = Counts()
        self.bodies = BodyReader()
        self._token_digest = token_digest
        self._totals = totals

    @property
    def versions(self) -> dict[str, str]:
        return {name: served.version for name, served in self.policies.items()}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            for phase in ("startup", "shutdown"):
                await receive()
                await send({"type": f"lifespan.{phase}.complete"})
            return
        path = scope["path"].removeprefix(scope.get("root_path", "")).rstrip("/")
        parts = path.split("/")[1:]
        try:
            if self._token_digest and path not in _HEALTH:
                _authorize(scope, self._token_digest)
            if scope["type"] == "websocket":
                await self._stream(parts, receive, send)
            else:
                await self._request(path, parts, scope, receive, send)
        except InputError as error:
            name = parts[2] if len(parts) > 2 and parts[2] in self.policies else ""
            self.counts.refused(name, status_of(error))
            await refuse(scope, send, error)

    async def _request(self, path: str, parts: list[str], scope: Scope, receive: Receive, send: Send) -> None:
        page: Any
        match parts:
            case ["v1", "policies", name, "act"]:
                return await self._answer(acting.act, self._find(name), scope, receive, send)
            case ["v2", "models", name, "infer"] | ["v2", "models", name, "versions", _, "infer"]:
                if b"inference-header-content-length" in dict(scope["headers"]):
                    raise InputError("Binary tensors are not supported. Send JSON tensors (binary_data=False).")
                return await self._answer(open_inference.infer, self._find(name, *parts[4:5]), scope, receive, send)
            case ["v1", "policies"]:
                page = {"policies": [served.describe() for served in self.policies.values()]}
            case ["v1", "policies", name]:
                page = self._find(name).describe()
            case ["v1", "policies", _, "stream"]:
                raise Refusal(426, "This route is a WebSocket.", (b"upgrade", b"websocket"))
            case ["v2"]:
                page = open_inference.server_metadata()
            case ["v2", "models", name] | ["v2", "models", name, "versions", _]:
                page = open_inference.model_metadata(self._find(name, *parts[4:5]))
            case ["v2", "models", name, "ready"] | ["v2", "models", name, "versions", _, "ready"]:
                page = {"name": self._find(name, *parts[4:5]).name, "ready": True}
            case ["openapi.json"]:
                page = _openapi() | {"servers": [{"url": scope.get("root_path") or "/"}]}
            case ["metrics"]:
                _allow(scope, "GET", "HEAD")
                counts = await self._totals() if self._totals else self.counts
                return await respond(send, 200, bytes(Page(counts, self.versions)), _PROMETHEUS)
            case _ if path in _HEALTH:
                page = _HEALTH[path]
            case _:
                raise Refusal(404, f"There is no route {quoted(path or '/')}. See /v1/policies and /openapi.json.")
        _allow(scope, "GET", "HEAD")
        return await respond(send, 200, to_json(page, inf_nan_mode="null"), JSON)

    async def _answer(
        self, protocol: Callable[[Served, bytes], Any], served: Served, scope: Scope, receive: Receive, send: Send
    ) -> None:
        start = perf_counter()
        _allow(scope, "POST")
        answer = to_json(protocol(served, await self.bodies.read(scope, receive)))
        self.counts.answered(served.name, perf_counter() - start)
        await respond(send, 200, answer, JSON)

    async def _stream(self, parts: list[str], receive: Receive, send: Send) -> None:
        match parts:
            case ["v1", "policies", name, "stream"]:
                episode = acting.Episode(self._find(name))
            case _:
                raise Refusal(404, "The WebSocket route is /v1/policies/NAME/stream.")
        if sum(self.counts.sockets.values()) >= MAX_SOCKETS:
            raise Refusal(429, f"This replica has its limit of {MAX_SOCKETS} open sockets. Close some or add replicas.")
        self.counts.sockets[name] += 1
        try:
            with suppress(OSError):  # ASGI raises it for a send to a caller who has left.
                await receive()
                version = (b"longrein-version", episode.served.version.encode())
                await send({"type": "websocket.accept", "headers": [version]})
                while (message := await receive())["type"] == "websocket.receive":
                    await send(self._answer_message(episode, message.get("bytes"), message.get("text") or ""))
        finally:
            self.counts.sockets[name] -= 1

    def _answer_message(self, episode: acting.Episode, binary: bytes | None, text: str) -> dict[str, Any]:
        start, name = perf_counter(), episode.served.name
        try:
            if binary is not None:
                answer: dict[str, Any] = {"type": "websocket.send", "bytes": episode.answer_binary(binary)}
            else:
                check_size(len(text))
                result = episode.answer_json(text.encode(), self.policies[name])
                answer = {"type": "websocket.send", "text": to_json(result).decode()}
        except InputError as error:
            self.counts.refused(name, status_of(error))
            return {"type": "websocket.send", "text": to_json({"error": str(error)}).decode()}
        self.counts.answered(name, perf_counter() - start)
        return answer

    def _find(self, name: str, version: str | None = None) -> Served:
        if name not in self.policies:
            hint = did_you_mean(name, self.policies) or f" The policies are: {', '.join(self.policies)}."
            raise Refusal(404, f"There is no policy {quoted(name)}.{hint}")
        served = self.policies[name]
        if version is not None and version != served.version:
            raise Refusal(404, f"Policy {name!r} is at version {served.version}, not {quoted(version)}.")
        return served


def _authorize(scope: Scope, digest: bytes) -> None:
    if not is_authorized(dict(scope["headers"]).get(b"authorization", b""), digest):
        message = f"The token is missing or wrong. Send the server's {TOKEN_VARIABLE} as 'Authorization: Bearer TOKEN'."
        raise Refusal(401, message, (b"www-authenticate", b"Bearer"))


def _allow(scope: Scope, *methods: str) -> None:
    if scope["method"] not in methods:
        allowed = (b"allow", ", ".join(methods).encode())
        raise Refusal(405, f"This route takes {methods[0]}, not {scope['method']}.", allowed)


@cache
def _openapi() -> dict[str, Any]:
    return yaml.load(files(__package__).joinpath("openapi.yaml").read_bytes(), yaml.SafeLoader)
