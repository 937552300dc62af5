"""Read and write the policy file: safetensors arrays, with a JSON description as metadata. See docs/policy-file.md."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from longrein_base.arrays import Array
from longrein_base.errors import InputError
from longrein_base.redaction import redacted
from longrein_base.storage import Location
from longrein_policy.heads import HEAD_KINDS
from longrein_policy.inputs import Input, Normalizer
from longrein_policy.layers import LAYER_KINDS, Conv, Fixed, Layer, Nested
from longrein_policy.policy import Policy, Probes
from longrein_policy.probes import verify
from longrein_policy.robot import Robot

FORMAT_VERSION = 3
MAX_BYTES = 2**30
_MAX_HEADER_BYTES = 2**22
_KEY = "longrein_policy"
_DAMAGED = (SafetensorError, ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)


def version_of(policy: Policy) -> str:
    """Return the policy's version, which is a short hash of its whole content."""
    return _checksum(*_take_apart(policy))[:12]


def describe(policy: Policy) -> dict[str, Any]:
    """Return the description that the policy's file holds, which is everything but the arrays."""
    return json.loads(_take_apart(policy)[0])


def to_bytes(policy: Policy) -> bytes:
    verify(policy)
    description, arrays = _take_apart(policy)
    # One metadata entry, because safetensors writes several in a random order.
    return safetensors.numpy.save(arrays, {_KEY: f"{_checksum(description, arrays)} {description}"})


def save_policy(policy: Policy, location: Location) -> None:
    location.write_bytes(to_bytes(policy))


def is_policy_file(start: bytes) -> bool:
    """Tell from its first bytes (64 are enough) whether a file is a policy file, whole or damaged."""
    return start[8:].startswith(b'{"__metadata__":{"' + _KEY.encode())


def read_policy(location: Location) -> Policy:
    return from_bytes(location.read_bytes(limit=MAX_BYTES), str(location))


def from_bytes(data: bytes, name: str) -> Policy:
    """Check and load a policy file. `name` is for messages."""
    header_size = int.from_bytes(data[:8], "little")
    try:
        if header_size > _MAX_HEADER_BYTES:
            raise ValueError
        checksum, description = json.loads(data[8 : 8 + header_size])["__metadata__"][_KEY].split(" ", 1)
        version = json.loads(description)["format_version"]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        problem = "is damaged: its header is cut short or changed" if is_policy_file(data) else "is not a policy file"
        raise InputError(f"{name} {problem}.") from None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(
            f"{name} has policy format {version}, and this Longrein reads up to {FORMAT_VERSION}. Upgrade Longrein."
        )
    try:
        arrays = safetensors.numpy.load(data)
        if _checksum(description, arrays) != checksum:
            raise ValueError("its content does not match its checksum")
        policy = _put_together(json.loads(description), arrays)
        verify(policy)
    except _DAMAGED as error:
        raise InputError(f"{name} is damaged: {str(error).rstrip('.')}. Copy or export it again.") from None
    return policy


def _checksum(description: str, arrays: Mapping[str, Array]) -> str:
    digest = hashlib.sha256(description.encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype.name} {list(array.shape)}".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()


def _oldest_format(policy: Policy) -> int:
    """Find the oldest format whose readers give the policy's actions. They may ignore a robot, which changes none."""
    has_new_layers = any(isinstance(layer, (*Nested, *Fixed)) for layer in policy.layers)
    if has_new_layers or (policy.robot and policy.robot.needs_format_3):
        return 3
    has_images = any(spec.image for spec in policy.inputs) or any(isinstance(layer, Conv) for layer in policy.layers)
    return 2 if policy.history > 1 or has_images else 1


def _take_apart(policy: Policy) -> tuple[str, dict[str, Array]]:
    """Split a policy into its JSON description and its named arrays."""
    arrays: dict[str, Array] = {}

    def split(part: Any, prefix: str) -> dict[str, Any]:
        entry = {"kind": part.kind} if hasattr(part, "kind") else {}
        for field in fields(part):
            value = getattr(part, field.name)
            if isinstance(value, np.ndarray):
                arrays[f"{prefix}.{field.name}"] = value
            elif field.name == "layers":
                entry["layers"] = [split(layer, f"{prefix}.layers.{index}") for index, layer in enumerate(value)]
            else:
                entry[field.name] = value
        return entry

    description = {
        "format_version": _oldest_format(policy),
        "inputs": [spec.as_json() for spec in policy.inputs],
        "normalizer": policy.normalizer and split(policy.normalizer, "normalizer"),
        "layers": [split(layer, f"layers.{index}") for index, layer in enumerate(policy.layers)],
        "head": split(policy.head, "head"),
        "env": policy.env,
        "env_kwargs": redacted(policy.env_kwargs),
        "control_period": policy.control_period,
        "origin": dict(policy.origin),
    }
    if description["format_version"] != 1:
        description |= {"history": policy.history, "robot": None}
    if policy.robot:
        description["robot"] = policy.robot.as_json()
    if policy.probes:
        for index, spec in enumerate(policy.inputs):
            arrays[f"probes.inputs.{index}"] = np.ascontiguousarray(policy.probes.observations[spec.name])
        arrays["probes.actions"] = np.ascontiguousarray(policy.probes.actions)
    return json.dumps(description, separators=(",", ":")), arrays


def _put_together(description: dict[str, Any], arrays: Mapping[str, Array]) -> Policy:
    """Rebuild a policy from its description and its named arrays."""

    def join(cls: Any, entry: dict[str, Any], prefix: str) -> Any:
        stored = {field.name: arrays[key] for field in fields(cls) if (key := f"{prefix}.{field.name}") in arrays}
        given = {name: value for name, value in entry.items() if name != "kind"}
        if cls in Nested:
            given["layers"] = layers(entry["layers"], f"{prefix}.layers")
        return cls(**given, **stored)

    def layers(entries: list[dict[str, Any]], prefix: str) -> tuple[Layer, ...]:
        return tuple(join(LAYER_KINDS[entry["kind"]], entry, f"{prefix}.{n}") for n, entry in enumerate(entries))

    inputs = tuple(Input(**entry) for entry in description["inputs"])
    head, normalizer, period = description["head"], description["normalizer"], description["control_period"]
    return Policy(
        inputs=inputs,
        normalizer=None if normalizer is None else join(Normalizer, normalizer, "normalizer"),
        layers=layers(description["layers"], "layers"),
        head=join(HEAD_KINDS[head["kind"]], head, "head"),
        env=description["env"] and str(description["env"]),
        env_kwargs=dict(description["env_kwargs"]),
        control_period=period and float(period),
        origin=dict(description["origin"]),
        probes=Probes(
            {spec.name: arrays[f"probes.inputs.{index}"] for index, spec in enumerate(inputs)}, arrays["probes.actions"]
        ),
        history=description.get("history", 1),
        robot=Robot.from_json(description["robot"]) if description.get("robot") else None,
    )
