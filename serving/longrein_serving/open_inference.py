"""Answer the Open Inference Protocol (KServe v2), with JSON tensors."""

import math
from collections import Counter
from importlib.metadata import version
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, Field, NonNegativeInt, ValidationError

from longrein_base.arrays import Array
from longrein_base.errors import InputError
from longrein_serving.json_arrays import from_lists
from longrein_serving.served import Served
from longrein_serving.wire import MAX_DEPTH, check_batch, check_known, first_problem, parse_object

STATE = "policy_state"  # Not "state", which is a common key of observations.
_Numeric = Literal[
    "FP16", "FP32", "FP64", "INT8", "INT16", "INT32", "INT64", "UINT8", "UINT16", "UINT32", "UINT64", "BOOL"
]


class _Named(BaseModel, strict=True):
    name: str


class _Tensor(_Named):
    shape: list[NonNegativeInt] = Field(max_length=MAX_DEPTH)
    datatype: _Numeric
    data: list[Any]


class _Request(BaseModel, strict=True):
    id: str | None = None
    parameters: dict[str, Any] | None = None
    inputs: list[_Tensor] = Field(fail_fast=True)
    outputs: list[_Named] = Field(default=[], fail_fast=True)


def server_metadata() -> dict[str, Any]:
    return {"name": "longrein", "version": version("longrein"), "extensions": []}


def model_metadata(served: Served) -> dict[str, Any]:
    policy = served.policy
    inputs = [
        _spec(spec.name, "int64" if spec.categories else spec.image or "float32", (-1, *spec.shape))
        for spec in policy.inputs
    ]
    hidden_state = [_spec(STATE, "float32", (-1, policy.state_size))] if policy.state_size else []
    return {
        "name": served.name,
        "versions": [served.version],
        "platform": "longrein",
        "inputs": inputs + hidden_state,
        "outputs": [_spec("action", policy.head.dtype, (-1, *policy.head.shape)), *hidden_state],
    }


def infer(served: Served, body: bytes) -> dict[str, Any]:
    try:
        request = _Request.model_validate(parse_object(body, ("inputs", "outputs", "id", "parameters")))
    except ValidationError as error:
        raise InputError(first_problem(error)) from None
    policy = served.policy
    hidden_state = {STATE: (policy.state_size,)} if policy.state_size else {}
    shapes = {spec.name: spec.shape for spec in policy.inputs} | hidden_state
    _check_names(request.inputs, list(shapes), "input")
    _check_names(request.outputs, ["action", *hidden_state], "output")
    arrays = {tensor.name: _to_array(tensor, shapes[tensor.name]) for tensor in request.inputs}
    if missing := [spec.name for spec in policy.inputs if spec.name not in arrays]:
        raise InputError(f"The request lacks the input {missing[0]!r}.")
    action, state = policy.step(arrays, arrays.get(STATE))
    results = {"action": action} if state is None else {"action": action, STATE: state}
    wanted = {output.name: results[output.name] for output in request.outputs} or results
    return {
        "model_name": served.name,
        "model_version": served.version,
        **({} if request.id is None else {"id": request.id}),
        "outputs": [_spec(name, a.dtype.name, a.shape) | {"data": np.ravel(a).tolist()} for name, a in wanted.items()],
    }


def _spec(name: str, dtype: str, shape: tuple[int, ...]) -> dict[str, Any]:
    return {"name": name, "datatype": dtype.upper().replace("FLOAT", "FP"), "shape": shape}


def _check_names(tensors: list[_Tensor] | list[_Named], known: list[str], kind: str) -> None:
    counts = Counter(tensor.name for tensor in tensors)
    check_known(counts, known, kind)
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise InputError(f"The {kind} {repeated[0]!r} is given twice.")


def _to_array(tensor: _Tensor, row: tuple[int, ...]) -> Array:
    name, shape = tensor.name, tuple(tensor.shape)
    if shape != row:
        if shape[1:] != row:
            raise InputError(f"Input {name!r} has shape {str(shape)[:80]}; expected {row} or a batch of those.")
        check_batch(shape[0])
    array = from_lists(tensor.data, name)
    if array.shape not in (shape, (math.prod(shape),)):
        raise InputError(f"Input {name!r} declares shape {shape}, but its data has shape {array.shape}.")
    return array.reshape(shape)
