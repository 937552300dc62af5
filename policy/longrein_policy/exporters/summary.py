"""Summarise a policy's inputs, layers and action, as JSON and as text. Exported files carry the JSON."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from longrein_base.arrays import Array
from longrein_base.redaction import redacted
from longrein_policy.file import describe, version_of
from longrein_policy.heads import BoxHead, ChoiceHead, Head
from longrein_policy.inputs import Input
from longrein_policy.layers import (
    Activation,
    Conv,
    Dense,
    Fixed,
    Layer,
    Nested,
    Operation,
    Recurrent,
    Select,
    all_layers,
)
from longrein_policy.policy import Policy
from longrein_policy.robot import Actuator, Part, observation_parts


def summarize(policy: Policy) -> dict[str, Any]:
    """Return the policy file's description, with names, sizes and bounds filled in. An infinite bound is null."""
    summary = describe(policy)
    for entry, spec in zip(summary["inputs"], policy.inputs, strict=True):
        entry["name"] = spec.name
    for entry, layer in zip(summary["layers"], policy.layers, strict=True):
        if isinstance(layer, (Dense, *Recurrent)):
            entry["width"] = len(layer.bias) if isinstance(layer, Dense) else layer.width
    if isinstance(head := policy.head, BoxHead):
        low, high = (np.where(np.isfinite(bound), bound.astype(object), None) for bound in (head.low, head.high))  # type: ignore[call-overload]
        summary["head"].update(shape=list(head.shape), low=low.tolist(), high=high.tolist())
    sizes = {"history": policy.history, "state_size": policy.state_size, "parameters": count_parameters(policy)}
    return {"version": version_of(policy), **summary, "robot": summarize_robot(policy), **sizes}


def summarize_robot(policy: Policy) -> dict[str, Any] | None:
    """Describe the robot for JSON. The inputs stand in for the observation's parts if it names none."""
    if policy.robot is None:
        return None
    robot = replace(policy.robot, observation=observation_parts(policy.inputs, policy.robot))
    return json.loads(json.dumps(robot.as_json()))  # JSON has lists for tuples.


def summary_text(policy: Policy) -> str:
    normalizer, period, origin = policy.normalizer, policy.control_period, dict(policy.origin)
    keys = {"Assumed": "assumptions", "Warning": "warnings", "Robot": "no_robot"}
    lists = {label: origin.pop(key, []) for label, key in keys.items()}
    clip = f", clipped to ±{normalizer.clip:g}" if normalizer and normalizer.clip else ""
    rows = [
        *(("Input", _input_text(spec)) for spec in policy.inputs),
        *([("History", f"the last {policy.history} observations, kept in the state")] if policy.history > 1 else []),
        ("Normaliser", f"mean and deviation{clip}" if normalizer else "none"),
        ("Layers", ", ".join(map(_layer_text, policy.layers))),
        ("Parameters", f"{count_parameters(policy):,}"),
        ("Hidden state", f"{policy.state_size} values" if policy.state_size else "none"),
        ("Action", _head_text(policy.head)),
        ("Environment", f"{policy.env or 'unknown'} {redacted(policy.env_kwargs) or ''}".rstrip()),
        ("Control period", f"{period:g} s" if period else "unknown"),
        ("Origin", ", ".join(f"{key} {value}" for key, value in origin.items()) or "unknown"),
        *((label, text) for label, texts in lists.items() for text in (texts if isinstance(texts, list) else [texts])),
        ("Version", version_of(policy)),
    ]
    sections = ["\n".join(f"{label:<16}{text}" for label, text in rows)]
    parts = observation_parts(policy.inputs, policy.robot)
    if len(parts) > 1:
        sections.append(_parts_table(parts))
    if policy.robot and policy.robot.actuators:
        sections.append(_actuators_table(policy.robot.actuators, policy.robot.held))
    return "\n\n".join(sections)


def _parts_table(parts: Sequence[Part]) -> str:
    rows = []
    for part in parts:
        scale, offset = (_values_text(np.array(values)) if values else None for values in (part.scale, part.offset))
        place = {"Observation": part.name, "Start": part.start, "Size": part.size}
        rows.append(place | {"Measures": part.measures, "Scale": scale, "Offset": offset})
    return _table(rows)


def _actuators_table(actuators: Sequence[Actuator], held: Sequence[Actuator]) -> str:
    rows = [
        {"Action": index} | {name.replace("_", " ").capitalize(): value for name, value in asdict(actuator).items()}
        for index, actuator in [*enumerate(actuators), *(("held", actuator) for actuator in held)]
    ]
    return f"{_table(rows)}\nTarget = offset + scale * action. `inspect --json` has every digit."


def _table(rows: Sequence[dict[str, Any]]) -> str:
    """Format rows as aligned columns, leaving out any column that is None throughout."""
    columns = []
    for title in rows[0]:
        values = [row[title] for row in rows]
        if any(value is not None for value in values):
            cells = [title, *map(_cell_text, values)]
            width = max(map(len, cells))
            columns.append([cell.ljust(width) for cell in cells])
    return "\n".join("  ".join(cells).rstrip() for cells in zip(*columns, strict=True))


def _cell_text(value: object) -> str:
    if isinstance(value, float):
        return f"{value:g}"
    return "-" if value is None else str(value)


def count_parameters(policy: Policy) -> int:
    trained = (layer for layer in all_layers(policy.layers) if not isinstance(layer, Fixed))
    return sum(value.size for layer in trained for value in vars(layer).values() if isinstance(value, np.ndarray))


def _input_text(spec: Input) -> str:
    text = f"{spec.name} {list(spec.shape)}"
    if spec.image:
        return f"{text}, an image of {spec.image}"
    return f"{text}, one-hot" if spec.categories else text


def _layer_text(layer: Layer) -> str:
    if isinstance(layer, Conv):
        rows, columns, _, outputs = layer.weight.shape
        return f"conv {outputs} ({rows}x{columns}, stride {layer.stride}), {layer.function}"
    if isinstance(layer, Activation):
        return layer.function if layer.parameter is None else f"{layer.function} {layer.parameter:g}"
    if isinstance(layer, Nested):
        return f"{layer.kind} ({', '.join(map(_layer_text, layer.layers))})"
    if isinstance(layer, Select):
        return f"select {len(layer.columns)}"
    if isinstance(layer, Operation):
        return layer.function
    if isinstance(layer, Dense):
        return f"dense {len(layer.bias)}"
    return f"{layer.kind} {layer.width}" if isinstance(layer, Recurrent) else layer.kind.replace("_", " ")


def _head_text(head: Head) -> str:
    if isinstance(head, ChoiceHead):
        ranges = (f"{low}..{low + n - 1}" for low, n in zip(head.start, head.categories, strict=True))
        return f"the largest output's position, in {', '.join(ranges)}"
    if head.squash != "tanh" and (head.low == -math.inf).all() and (head.high == math.inf).all():
        return f"{list(head.shape)} {head.dtype}, unbounded"
    how = {"clip": "clipped to", "rescale": "rescaled and clipped to", "tanh": "tanh, rescaled to"}[head.squash]
    return f"{list(head.shape)} {head.dtype}, {how} {_values_text(head.low)}..{_values_text(head.high)}"


def _values_text(array: Array) -> str:
    values = [f"{value:g}" for value in array.flat]
    return values[0] if len(set(values)) == 1 else f"[{', '.join(values)}]"
