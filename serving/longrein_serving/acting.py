"""Answer Longrein's own protocol: `act` requests, and the messages of an episode on a WebSocket."""

from typing import Any

import numpy as np

from longrein_base.arrays import Array
from longrein_base.errors import InputError
from longrein_policy.policy import Policy
from longrein_serving.json_arrays import from_base64, from_lists, to_base64
from longrein_serving.served import Served
from longrein_serving.wire import check_batch, parse_object


def act(served: Served, body: bytes) -> dict[str, Any]:
    request, policy = parse_object(body, ("observation", "observations", "state")), served.policy
    if ("observation" in request) == ("observations" in request):
        raise InputError("The request needs either the key 'observation' or, for a batch, 'observations'.")
    is_batch, state = "observations" in request, request.get("state")
    arrays = _batch(policy, request["observations"]) if is_batch else _one(policy, request["observation"])
    if state is not None and not policy.state_size:
        raise InputError("This policy has no hidden state, so 'state' must be null or left out.")
    has_images = any(spec.image for spec in policy.inputs)  # Then the state may hold pixels, and goes as base64.
    if has_images and isinstance(state, str):
        batch_shape = (len(arrays[policy.inputs[0].name]),) if is_batch else ()
        state = from_base64(state, "state", (*batch_shape, policy.state_size))
    elif state is not None:
        state = from_lists(state, "state")
    action, state = policy.step(arrays, state)
    if state is not None:
        state = to_base64(state) if has_images else state.tolist()
    if not is_batch:
        return {"action": action.tolist(), "state": state, "version": served.version}
    if state is None:
        return {"actions": action.tolist(), "version": served.version}
    return {"actions": action.tolist(), "state": state, "version": served.version}


class Episode:
    """Keeps a WebSocket's hidden state, and the version that its episode began with. A bad message changes neither."""

    def __init__(self, served: Served) -> None:
        self.served = served
        self._state: Array | None = None

    def answer_binary(self, message: bytes) -> bytes:
        policy = self.served.policy
        size = sum(spec.nbytes for spec in policy.inputs)
        if len(message) != size:
            runs = (f"{spec.size} {spec.image or 'little-endian float32'}" for spec in policy.inputs)
            raise InputError(f"The frame has {len(message)} bytes; expected {size}: {', then '.join(runs)}.")
        start, observation = 0, {}
        for spec in policy.inputs:
            observation[spec.name] = np.frombuffer(message, spec.dtype, spec.size, start).reshape(spec.shape)
            start += spec.nbytes
        action, self._state = policy.step(observation, self._state)
        return action.astype("<f4", copy=False).tobytes()

    def answer_json(self, message: bytes, newest: Served) -> dict[str, Any]:
        request = parse_object(message, ("observation", "reset"))
        reset = request.get("reset", False)
        if not isinstance(reset, bool) or not (reset or "observation" in request):
            raise InputError('A text frame needs "observation", "reset": true, or both.')
        served, state = (newest, None) if reset else (self.served, self._state)
        answer = {}
        if "observation" in request:
            action, state = served.policy.step(_one(served.policy, request["observation"]), state)
            answer["action"] = action.tolist()
        self.served, self._state = served, state
        return {**answer, "version": served.version}


def _one(policy: Policy, observation: Any) -> dict[str, Array]:
    """Parse one observation into an array for each input."""
    arrays = {}
    for spec in policy.inputs:
        value = spec.pick(observation, is_sole=len(policy.inputs) == 1)
        if spec.image and isinstance(value, str):
            array = from_base64(value, spec.name, spec.shape, spec.image)
        else:
            array = from_lists(value, spec.name)
        if array.shape != spec.shape:
            hint = " A batch goes under 'observations' in an act request." if array.shape[1:] == spec.shape else ""
            raise InputError(f"Input {spec.name!r} has shape {array.shape}; expected {spec.shape}.{hint}")
        arrays[spec.name] = array
    return arrays


def _batch(policy: Policy, observations: Any) -> dict[str, Array]:
    """Parse a batch, which is a list of observations or one object that holds a batch under each key."""
    if not isinstance(observations, list | dict):
        raise InputError("'observations' must be a list of observations.")
    arrays, is_sole = {}, len(policy.inputs) == 1
    for spec in policy.inputs:
        if isinstance(observations, list):
            rows = [spec.pick(observation, is_sole) for observation in observations]
        else:
            rows = spec.pick(observations, is_sole)
        if not isinstance(rows, list):
            raise InputError(f"Input {spec.name!r} must be a list with one row for each observation.")
        check_batch(len(rows))
        if spec.image and all(isinstance(row, str) for row in rows):
            array = np.array([from_base64(row, spec.name, spec.shape, spec.image) for row in rows])
        else:
            array = from_lists(rows, spec.name)
        if array.shape[1:] != spec.shape:
            raise InputError(f"Each row of input {spec.name!r} has shape {array.shape[1:]}; expected {spec.shape}.")
        arrays[spec.name] = array
    return arrays
