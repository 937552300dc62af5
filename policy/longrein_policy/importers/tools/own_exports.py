"""Import Longrein's own ONNX exports. The metadata describes the policy, and the graph holds its weights in order."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from longrein_base.arrays import Array
from longrein_base.errors import InputError
from longrein_policy.exporters.signature import FIXED
from longrein_policy.file import FORMAT_VERSION
from longrein_policy.heads import BoxHead, ChoiceHead, Head
from longrein_policy.inputs import Input, Normalizer
from longrein_policy.layers import (
    GRU,
    LSTM,
    Activation,
    Affine,
    Branch,
    Clip,
    Conv,
    Dense,
    Layer,
    LayerNorm,
    Loop,
    Operation,
    Select,
)
from longrein_policy.policy import Policy
from longrein_policy.robot import Robot


def rebuild(metadata: str, operators: Sequence[tuple[str, list[Array]]]) -> Policy:
    """Rebuild the policy, without probes. `operators` are the graph's, each with its constant operands."""
    about = json.loads(metadata)
    if about["format_version"] > FORMAT_VERSION:
        raise InputError("it was exported by a newer Longrein. Upgrade Longrein.")

    def constants(*kinds: str) -> Iterator[list[Array]]:
        yield from (arrays for kind, arrays in operators if kind in kinds)
        raise InputError("its graph has been changed since Longrein exported it. Remove the metadata entry `longrein`.")

    normalizer = None
    if about["normalizer"]:
        normalizer = Normalizer(next(constants("Sub"))[0], next(constants("Div"))[0], about["normalizer"]["clip"])
    inputs = (Input(x["shape"], x["path"], x["categories"], x["start"], x.get("image")) for x in about["inputs"])
    weights = constants("Gemm", "MatMul", "Conv", "LayerNormalization", FIXED)
    return Policy(
        inputs=tuple(inputs),
        normalizer=normalizer,
        layers=tuple(_layer(entry, weights) for entry in about["layers"]),
        head=_head(about["head"]),
        env=about["env"] and str(about["env"]),
        env_kwargs=dict(about["env_kwargs"]),
        control_period=about["control_period"] and float(about["control_period"]),
        origin=dict(about["origin"]),
        history=about.get("history", 1),
        robot=Robot.from_json(about["robot"]) if about.get("robot") else None,
    )


def _layer(entry: dict[str, Any], weights: Iterator[list[Array]]) -> Layer:
    if entry["kind"] == Activation.kind:
        return Activation(entry["function"], entry["parameter"])
    if entry["kind"] == Operation.kind:
        return Operation(entry["function"])
    if entry["kind"] in (Branch.kind, Loop.kind):
        inner = tuple(_layer(part, weights) for part in entry["layers"])
        return Branch(inner) if entry["kind"] == Branch.kind else Loop(inner, entry["state_size"])
    first = next(weights)
    if entry["kind"] == Select.kind:
        return Select(*first)
    if entry["kind"] == Dense.kind:
        return Dense(*first)
    if entry["kind"] == Conv.kind:
        details = (entry[key] for key in ("stride", "shape", "starts", "channels_first", "function"))
        return Conv(first[0].transpose(2, 3, 1, 0), first[1], *details)
    if entry["kind"] == LayerNorm.kind:
        return LayerNorm(first[0], first[1], entry["epsilon"])
    second = next(weights)
    if entry["kind"] in (Affine.kind, Clip.kind):
        return (Affine if entry["kind"] == Affine.kind else Clip)(first[0], second[0])
    if entry["kind"] == GRU.kind:
        return GRU(first[0], second[0], first[1], second[1])
    if entry["kind"] == LSTM.kind:
        return LSTM(second[0], first[0], second[1])
    raise InputError(f"it has a layer of the unknown kind {str(entry['kind'])[:80]}.")


def _head(entry: dict[str, Any]) -> Head:
    if entry["kind"] == ChoiceHead.kind:
        return ChoiceHead(entry["categories"], entry["shape"], entry["start"], entry["dtype"])
    low, high = (np.array(entry[side], np.float64) for side in ("low", "high"))  # An infinite bound is null: NaN here.
    low, high = np.where(np.isnan(low), -np.inf, low), np.where(np.isnan(high), np.inf, high)
    return BoxHead(entry["squash"], low, high, entry["dtype"])
