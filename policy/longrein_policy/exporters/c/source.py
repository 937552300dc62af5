"""Generate the C source: the weights, the kernels that they need, and the step function as a list of calls."""

import math
import re
from collections.abc import Sequence
from importlib.resources import files
from typing import assert_never

import numpy as np

from longrein_base.arrays import Array
from longrein_base.errors import InputError
from longrein_policy.exporters.c.literals import array, block, integers, number
from longrein_policy.exporters.summary import count_parameters
from longrein_policy.file import version_of
from longrein_policy.heads import BoxHead, ChoiceHead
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
from longrein_policy.probes import allowed_error

MAX_PARAMETERS = 10_000_000
_LANE, _ROWS = 8, 4  # As in `dense` of kernels.c. Buffers are padded to whole lanes, so no loop has a remainder.
_ACTIVATIONS = {
    "tanh": "tanh_of({x})",
    "relu": "relu({x})",
    "sigmoid": "sigmoid({x})",
    "swish": "{x} * sigmoid({x})",
    "softplus": "softplus({x})",
    "softsign": "{x} / (1.0f + fabsf({x}))",
    "mish": "{x} * tanh_of(softplus({x}))",
    "selu": "1.05070099f * elu({x}, 1.67326324f)",
    "gelu": "0.5f * {x} * (1.0f + erff({x} * 0.707106781f))",
    "gelu_tanh": "{x} * sigmoid(1.59576912f * clip({x} + 0.044715f * {x} * {x} * {x}, -50.0f, 50.0f))",
    "elu": "elu({x}, {parameter})",
    "leaky_relu": "relu({x}) - ({parameter}) * relu(-{x})",
    "clip": "clip({x}, -({parameter}), {parameter})",
}
_OPERATIONS = {
    "add": "{x} + {y}",
    "multiply": "{x} * {y}",
    "divide": "{x} / {y}",
    "maximum": "{x} < {y} || isnan({y}) ? {y} : {x}",  # Unlike fmaxf, this passes a NaN on.
    "sqrt": "sqrtf({x})",
    "exp": "expf({x})",
    "sin": "sinf({x})",
}


def source_text(policy: Policy, prefix: str, header_name: str) -> str:
    if (count := count_parameters(policy)) > MAX_PARAMETERS:
        raise InputError(f"The policy has {count:,} parameters, and the limit for C is {MAX_PARAMETERS:,}.")
    macro = prefix.upper()
    step = _Step(policy, macro)
    functions = f"""\
void {prefix}_reset({prefix}_state *state) {{
    for (size_t i = 0; i < sizeof *state; i++) ((unsigned char *)state)[i] = 0;
}}

int {prefix}_step({prefix}_state *state, const float *observation, float *action) {{
{block(step.body())}
}}

int {prefix}_self_test(void) {{
    {prefix}_state state;
    float action[{macro}_ACTIONS];
    {prefix}_reset(&state);
    for (size_t row = 0; row < sizeof probe_actions / (sizeof action); row++) {{
        const int error = {prefix}_step(&state, probe_observations + row * {macro}_INPUTS, action);
        if (error) return error;
        for (size_t i = 0; i < {macro}_ACTIONS; i++) {{
            const size_t at = row * {macro}_ACTIONS + i;
            if (!(fabsf(action[i] - probe_actions[at]) <= probe_tolerances[at])) return {macro}_WRONG_ACTION;
        }}
    }}
    return {macro}_OK;
}}"""
    start = f"""\
/* A policy exported by Longrein. Its header says how to call it. */
#include "{header_name}"

#include <stddef.h>
#include <stdint.h>

#ifndef {macro}_H_{version_of(policy)}
#error "The header belongs to another policy. Export both files again."
#endif

#ifdef __cplusplus
#define restrict __restrict
#endif"""
    return "\n\n".join([start, *step.constants, *_probes(policy), *_kernels_for(functions), functions]) + "\n"


class _Step:
    """Generates the statements of the step function. The current values are the first `_width` of the buffer `_x`."""

    def __init__(self, policy: Policy, macro: str) -> None:
        self.constants: list[str] = []
        self._policy, self._macro = policy, macro
        self._lines: list[str] = []
        self._buffers: dict[str, int] = {}
        self._x, self._spare = "a", "b"
        self._width, self._hidden_start = policy.history * policy.feature_width, 0

        self._lines.append(f"if (!all_finite(observation, {macro}_INPUTS)) return {macro}_BAD_OBSERVATION;")
        self._buffer(self._x, self._width)
        self._encode(self._buffer("features", policy.feature_width) if policy.history > 1 else self._x)
        if policy.history > 1:
            self._stack_history()
        if normalizer := policy.normalizer:
            mean = self._constant("input_mean", _padded(normalizer.mean))
            std = self._constant("input_std", _padded(normalizer.std, 1))
            value = f"({self._x}[i] - {mean}[i]) / {std}[i]"
            limit = number(normalizer.clip or 0)
            self._map(f"clip({value}, -{limit}, {limit})" if normalizer.clip else value)
        if policy.is_recurrent:
            hidden = self._buffer("hidden", policy.hidden_size + _ROWS)  # `dense` reads whole groups of rows.
            self._lines.append(f"copy({hidden}, state->hidden, {policy.hidden_size});")
        self._layers(policy.layers, "layer")
        self._lines.append(f"if (!all_finite({self._x}, {self._width})) return {macro}_OVERFLOW;")
        self._head()
        self._keep_state()

    def body(self) -> list[str]:
        buffers = ", ".join(f"{name}[{size}] = {{0}}" for name, size in self._buffers.items())
        return [f"float {buffers};", *self._lines, f"return {self._macro}_OK;"]

    def _constant(self, name: str, values: Array) -> str:
        self.constants.append(array(name, values))
        return name

    def _buffer(self, name: str, size: int) -> str:
        self._buffers[name] = max(self._buffers.get(name, 0), _whole_lanes(size))
        return name

    def _map(self, value: str) -> None:
        self._lines.append(f"for (int i = 0; i < {_whole_lanes(self._width)}; i++) {self._x}[i] = {value};")

    def _set(self, value: str) -> None:
        """Emit a loop over the current values only, for arithmetic that could make the padding NaN."""
        self._lines.append(f"for (int i = 0; i < {self._width}; i++) {self._x}[i] = {value};")

    def _append(self, values: str, count: int) -> None:
        self._lines.append(f"copy({self._buffer(self._x, self._width + count)} + {self._width}, {values}, {count});")
        self._width += count

    def _encode(self, features: str) -> None:
        read = written = 0
        for spec in self._policy.inputs:
            if spec.categories:
                _check_whole_numbers(spec.start, spec.categories, f"Input {spec.name!r}")
                for start, count in zip(spec.start, spec.categories, strict=True):
                    call = f"one_hot({features} + {written}, observation[{read}], {number(start)}, {count})"
                    self._lines.append(f"if (!{call}) return {self._macro}_BAD_OBSERVATION;")
                    read, written = read + 1, written + count
            else:
                self._lines.append(f"copy({features} + {written}, observation + {read}, {spec.size});")
                read, written = read + spec.size, written + spec.size

    def _stack_history(self) -> None:
        width = self._policy.feature_width
        earlier = self._width - width
        self._lines += [
            f"if (!state->has_begun) for (int i = 0; i < {earlier}; i++) {self._x}[i] = features[i % {width}];",
            f"else copy({self._x}, state->earlier, {earlier});",
            f"copy({self._x} + {earlier}, features, {width});",
        ]

    def _keep_state(self) -> None:
        """Store the next state. This comes last, so that an error leaves the state as it was."""
        policy, width = self._policy, self._policy.feature_width
        if policy.is_recurrent:
            self._lines.append(f"copy(state->hidden, hidden, {policy.hidden_size});")
        if policy.history > 1:
            kept = (policy.history - 2) * width
            if kept:
                older = f"state->has_begun ? state->earlier[i + {width}] : features[i % {width}]"
                self._lines.append(f"for (int i = 0; i < {kept}; i++) state->earlier[i] = {older};")
            self._lines += [f"copy(state->earlier + {kept}, features, {width});", "state->has_begun = 1;"]
        if not policy.state_size:
            self._lines.append("(void)state;")

    def _dense(self, y: str, x: str, name: str, weight: Array, bias: Array | str) -> None:
        """Emit y = x @ weight + bias. `bias` is an array, or the name of a buffer."""
        inputs, outputs = weight.shape
        weights = self._constant(f"{name}_weight", np.pad(_padded(weight), [(0, -inputs % _ROWS), (0, 0)]))
        bias = bias if isinstance(bias, str) else self._constant(f"{name}_bias", _padded(bias))
        lanes = _whole_lanes(outputs) // _LANE
        self._lines.append(f"dense({self._buffer(y, outputs)}, {lanes}, {x}, {inputs}, {weights}, {bias});")

    def _conv(self, layer: Conv, name: str) -> None:
        """Emit a convolution, which computes each position of the feature map as a dense layer of its patch."""
        x, y, written = self._x, self._spare, 0
        for part in layer.passed(self._width):
            self._lines.append(f"copy({y} + {written}, {x} + {part.start}, {part.stop - part.start});")
            written += part.stop - part.start
        (height, width, channels), (rows, columns, depth, outputs) = layer.shape, layer.weight.shape
        down, right, inward = (width, 1, height * width) if layer.channels_first else (width * channels, channels, 1)
        map_height, map_width, _ = layer.output_shape
        patch, place = self._buffer("patch", rows * columns * depth), f"row * {map_width} + column"
        self._lines.append(
            f"for (int row = 0; row < {map_height}; row++) for (int column = 0; column < {map_width}; column++) {{"
        )
        first = len(self._lines)
        self._lines.append(f"const float *corner = {x} + {layer.stride} * (row * {down} + column * {right});")
        for frame, start in enumerate(layer.starts):
            sizes = f"{depth}, corner + {start}, {rows}, {columns}, {channels}, {down}, {right}, {inward}"
            self._lines.append(f"read_patch({patch} + {frame * channels}, {sizes});")
        self._dense("pixel", patch, name, layer.weight.reshape(-1, outputs), layer.bias)
        self._lines.append(
            f"for (int i = 0; i < {outputs}; i++) {y}[{written} + ({place}) * {outputs} + i] = "
            f"{_activated(layer.activation, 'pixel')};"
        )
        self._lines[first:] = [block(self._lines[first:]), "}"]
        self._width += layer.added_width
        self._x, self._spare = self._buffer(y, self._width), x

    def _layers(self, layers: Sequence[Layer], prefix: str) -> None:
        for index, layer in enumerate(layers):
            self._layer(layer, f"{prefix}{index}")

    def _branch(self, layer: Branch, name: str) -> None:
        """Emit a branch, which works on a copy in two buffers that the branches of its depth share."""
        outer, depth = (self._x, self._spare, self._width), name.count("_") + 1
        self._lines.append(f"copy({self._buffer(f'a{depth}', self._width)}, {self._x}, {self._width});")
        self._x, self._spare = f"a{depth}", f"b{depth}"
        self._layers(layer.layers, f"{name}_")
        result = self._x, self._width
        self._x, self._spare, self._width = outer
        self._append(*result)

    def _loop(self, layer: Loop, name: str) -> None:
        hidden, size = f"hidden + {self._hidden_start}", layer.state_size
        self._append(hidden, size)
        self._layers(layer.layers, f"{name}_")
        self._width, self._hidden_start = self._width - size, self._hidden_start + size
        self._lines.append(f"copy({hidden}, {self._x} + {self._width}, {size});")

    def _fixed(self, layer: Select | Affine | Clip | Operation, name: str) -> None:
        x = self._x
        if isinstance(layer, Select):
            self.constants.append(integers(f"{name}_columns", layer.columns))
            self._width = len(layer.columns)
            self._x, self._spare = self._buffer(self._spare, self._width), x
            self._set(f"{x}[{name}_columns[i]]")
        elif isinstance(layer, Affine | Clip):
            first, second = (self._constant(f"{name}_{field}", values) for field, values in vars(layer).items())
            form = "{}[i] * {}[i] + {}[i]" if isinstance(layer, Affine) else "clip({}[i], {}[i], {}[i])"
            self._set(form.format(x, first, second))
        elif layer.function == "log_softmax":
            self._lines.append(f"log_softmax({x}, {self._width});")
        else:
            self._width //= layer.operands
            self._set(_OPERATIONS[layer.function].format(x=f"{x}[i]", y=f"{x}[{self._width} + i]"))

    def _layer(self, layer: Layer, name: str) -> None:
        x, spare = self._x, self._spare
        if isinstance(layer, Dense):
            self._dense(spare, x, name, layer.weight, layer.bias)
            self._x, self._spare, self._width = spare, x, len(layer.bias)
        elif isinstance(layer, Activation):
            self._map(_activated(layer, x))
        elif isinstance(layer, Conv):
            self._conv(layer, name)
        elif isinstance(layer, LayerNorm):
            scale, bias = self._constant(f"{name}_scale", layer.scale), self._constant(f"{name}_bias", layer.bias)
            self._lines.append(f"layer_norm({x}, {self._width}, {scale}, {bias}, {number(layer.epsilon)});")
        elif isinstance(layer, GRU | LSTM):
            hidden = f"hidden + {self._hidden_start}"
            if isinstance(layer, GRU):
                self._dense(spare, x, f"{name}_input", layer.input_weight, layer.input_bias)
                self._dense(x, hidden, f"{name}_hidden", layer.hidden_weight, layer.hidden_bias)
                self._lines.append(f"gru({hidden}, {layer.width}, {spare}, {x});")
            else:
                self._dense(spare, x, f"{name}_input", layer.input_weight, layer.bias)
                self._dense(x, hidden, f"{name}_hidden", layer.hidden_weight, spare)
                self._lines.append(f"lstm({hidden}, {layer.width}, {x});")
            self._lines.append(f"copy({x}, {hidden}, {layer.width});")
            self._width, self._hidden_start = layer.width, self._hidden_start + layer.state_size
        elif isinstance(layer, Branch):
            self._branch(layer, name)
        elif isinstance(layer, Loop):
            self._loop(layer, name)
        else:
            self._fixed(layer, name)

    def _head(self) -> None:
        head, x = self._policy.head, self._x
        if isinstance(head, ChoiceHead):
            _check_whole_numbers(head.start, head.categories, "The action")
            for index, (outputs, start, count) in enumerate(zip(head.blocks, head.start, head.categories, strict=True)):
                self._lines.append(f"action[{index}] = {number(start)} + argmax({x} + {outputs.start}, {count});")
        elif isinstance(head, BoxHead):
            if np.abs(head.affine).max() > np.finfo(np.float32).max:
                raise InputError("The action's bounds are too large for C's float.")
            if head.squash == "tanh":
                self._map(f"tanh_of({x}[i])")
            scale, offset = map(self._constant, ("action_scale", "action_offset"), head.affine)
            low = self._constant("action_low", -_float32_at_most(-head.low))
            high = self._constant("action_high", _float32_at_most(head.high))
            value = f"clip({x}[i] * {scale}[i] + {offset}[i], {low}[i], {high}[i])"
            value = value if np.dtype(head.dtype).kind == "f" else f"rintf({value})"
            self._lines.append(f"for (int i = 0; i < {self._macro}_ACTIONS; i++) action[i] = {value};")
        else:
            assert_never(head)


def _activated(layer: Activation, buffer: str) -> str:
    return _ACTIVATIONS[layer.function].format(x=f"{buffer}[i]", parameter=number(layer.parameter or 0))


def _whole_lanes(size: int) -> int:
    return math.ceil(size / _LANE) * _LANE


def _padded(values: Array, fill: float = 0) -> Array:
    """Pad the last axis to whole lanes."""
    missing = _whole_lanes(values.shape[-1]) - values.shape[-1]
    return np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, missing)], constant_values=fill)


def _float32_at_most(bound: Array) -> Array:
    """Round a bound down to a finite float32, so that actions stay inside it. -ffast-math allows no infinity."""
    largest = np.finfo(np.float32).max
    rounded = bound.clip(-largest, largest).astype(np.float32)
    return np.where(rounded > bound, np.nextafter(rounded, np.float32(-np.inf)), rounded)


def _check_whole_numbers(starts: Sequence[int], counts: Sequence[int], what: str) -> None:
    if any(start < -(2**24) or start + count > 2**24 for start, count in zip(starts, counts, strict=True)):
        raise InputError(f"{what} has values beyond ±{2**24:,}, which C's float cannot hold exactly.")


def _probes(policy: Policy) -> list[str]:
    assert policy.probes  # `verify` has checked that.
    rows = len(policy.probes.actions)
    observations = [policy.probes.observations[spec.name].reshape(rows, -1) for spec in policy.inputs]
    return [
        array("probe_observations", np.concatenate(observations, 1)),
        array("probe_actions", policy.probes.actions),
        array("probe_tolerances", allowed_error(policy.head, policy.probes.actions)),
    ]


def _kernels_for(code: str) -> list[str]:
    """Select the paragraphs of kernels.c that the code needs. Compilers warn of a function that nothing calls."""
    needed: list[str] = []
    for paragraph in reversed(files(__package__).joinpath("kernels.c").read_text().strip().split("\n\n")):
        defined = re.search(r"^(?:static [\w ]+ |} )(\w+)", paragraph, re.MULTILINE)
        if defined and re.search(rf"\b{defined[1]}[( ]", code):
            needed.insert(0, paragraph)
            code += re.sub(r"/\*.*?\*/", "", paragraph, flags=re.DOTALL)
    return needed
