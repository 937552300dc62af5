"""Call a policy on a server like a local one. This module loads no Ray."""

import json
import math
import threading
import time
from contextlib import suppress
from typing import Any, Self
from urllib.parse import quote, urlsplit

import numpy as np

from longrein_base.arrays import Array
from longrein_base.errors import InputError, LongreinError
from longrein_policy.inputs import Input, as_numbers
from longrein_serving.access import read_token
from longrein_serving.connection import Connection
from longrein_serving.json_arrays import from_base64, to_base64

_PORTS = {"http": 80, "https": 443}
_ROUTE = "/v1/policies"


class Client:
    """Calls `act` and `step` on a served policy, over one kept connection. Threads that share it take turns.

    `name` may be left out if the server has one policy. `token` defaults to LONGREIN_TOKEN. A call is tried again
    after a lost connection or a server's failure, and raises LongreinError once `timeout` seconds have passed.
    """

    version: str  # The version of the policy that gave the last answer.
    control_period: float | None
    state_size: int

    def __init__(self, url: str, name: str | None = None, *, token: str | None = None, timeout: float = 10.0) -> None:
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            host, port = parts.hostname, parts.port or _PORTS[parts.scheme]
            authority = parts.netloc.encode("idna").decode()
        except (KeyError, ValueError):
            host = None
        if not host or parts.scheme not in _PORTS or "@" in authority:
            raise InputError("The server's URL must look like http://HOST:PORT, with no user name or password.")
        if not 0 < timeout < math.inf:
            raise InputError(f"The timeout must be a number of seconds above zero, not {timeout}.")
        headers = f"Host: {authority}\r\nContent-Type: application/json\r\n"
        if token := read_token(token):
            headers += f"Authorization: Bearer {token}\r\n"
        self._connection = Connection(host, port, parts.scheme == "https", headers)
        self._url, self._timeout, self._lock = url, timeout, threading.Lock()

        prefix, _, rest = parts.path.partition(_ROUTE)
        root = quote(prefix.rstrip("/"), "/%") + _ROUTE
        name = name or rest.strip("/").partition("/")[0]
        try:
            description = self._describe(root, name)
        except BaseException:
            self.close()
            raise
        self._path = f"{root}/{description['name']}/act"
        self._inputs = [Input(spec["shape"], spec["path"], image=spec.get("image")) for spec in description["inputs"]]
        self._dtype = np.dtype(description["action"]["dtype"])
        self.version, self.state_size = description["version"], description["state_size"]
        self.control_period = description["control_period"]

    def act(self, observation: Any) -> Array:
        """Return the action for one observation, or the actions for a batch."""
        if self.state_size:
            raise InputError("This policy has a state. Call `action, state = client.step(observation, state)`.")
        return self.step(observation)[0]

    def step(self, observation: Any, state: Any = None) -> tuple[Array, Array | None]:
        """Return the action, and the state to pass to the next call. A state of None starts an episode."""
        is_sole = len(self._inputs) == 1
        arrays = {spec.name: as_numbers(spec.pick(observation, is_sole), spec.name) for spec in self._inputs}
        first = self._inputs[0]
        is_batch = arrays[first.name].ndim > len(first.shape)
        values = {spec.name: _as_json(spec, arrays[spec.name]) for spec in self._inputs}
        request: dict[str, Any] = {"observations" if is_batch else "observation": values}
        if self.state_size and state is not None:
            state, has_images = as_numbers(state, "state"), any(spec.image for spec in self._inputs)
            request["state"] = to_base64(state) if has_images else state.tolist()
        answer = self._call("POST", self._path, json.dumps(request).encode())
        action, state = np.array(answer["actions" if is_batch else "action"], self._dtype), answer.get("state")
        self.version = answer["version"]
        if isinstance(state, str):
            state = from_base64(state, "state", (len(action), self.state_size) if is_batch else (self.state_size,))
        return action[()], None if state is None else np.array(state, np.float32)

    def close(self) -> None:
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _describe(self, root: str, name: str) -> dict[str, Any]:
        answer = self._call("GET", f"{root}/{quote(name, '')}" if name else root, retry=False)
        policies = [answer] if name else answer.get("policies")
        if not policies or not all(isinstance(entry, dict) and "state_size" in entry for entry in policies):
            raise LongreinError(f"{self._url} is not a Longrein server.")
        chosen = [entry for entry in policies if len(policies) == 1 or entry["name"] == "default"]
        if not chosen:
            names = ", ".join(entry["name"] for entry in policies)
            raise InputError(f"{self._url} serves several policies. Name one, as in Client(url, name): {names}.")
        return chosen[0]

    def _call(self, method: str, path: str, body: bytes = b"", retry: bool = True) -> dict[str, Any]:
        """Send a request, and retry until the timeout. Any call is safe to repeat, as the caller carries the state."""
        deadline, pause = time.monotonic() + self._timeout, 0.0
        while True:
            try:
                with self._lock:
                    return _read(*self._connection.request(method, path, body, deadline))
            except OSError as error:
                cause = error.strerror or error
                if time.monotonic() + pause >= deadline:
                    raise LongreinError(f"No answer from {self._url} within {self._timeout:g} s: {cause}.") from None
                if not retry:
                    raise LongreinError(f"No Longrein server answers at {self._url}: {cause}.") from None
            time.sleep(pause)
            pause = min(2 * pause + 0.001, 0.1)


def _read(status: int, body: bytearray) -> dict[str, Any]:
    answer = None
    with suppress(ValueError):
        answer = json.loads(body)
    if isinstance(answer, dict) and status == 200:
        return answer
    if isinstance(answer, dict) and "error" in answer and 400 <= status < 500 and status != 408:
        raise InputError(answer["error"])
    raise ConnectionError(f"HTTP status {status}")  # A replica is away or has no room, or the request was held up.


def _as_json(spec: Input, array: Array) -> Any:
    """Encode an input for JSON. An image goes as base64, unless its type or shape is wrong: the server then says so."""
    if not spec.image or (spec.image == "uint8" and array.dtype != np.uint8):
        return array.tolist()
    if array.shape[1:] == spec.shape:
        return [to_base64(image, spec.image) for image in array]
    return to_base64(array, spec.image) if array.shape == spec.shape else array.tolist()
