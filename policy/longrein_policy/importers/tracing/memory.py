"""Follow recurrent cells, and find which of a program's outputs go back into which of its inputs."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from longrein_base.arrays import Array
from longrein_policy.importers.tracing.arithmetic import activation, elementwise
from longrein_policy.importers.tracing.graph import Cell, Graph, Signal, Tensor, is_plain
from longrein_policy.importers.tracing.signals import dense, joined, signal, sliced, split, stacked
from longrein_policy.layers import GRU, LSTM, Activation, Operation


def run_cell(layer: GRU | LSTM, x: Any, states: list[Tensor], resets_first: bool = False) -> list[Signal]:
    """Run a cell over x [time, batch, in], from its states [batch, width]. Return its outputs, then its next states.

    With `resets_first`, a GRU's reset gate scales the hidden vector before its product.
    """
    graph, outputs = signal(x, "a recurrent layer").graph, []
    for time in range(x.shape[0]):
        row, before = sliced(x, 0, time), graph.lift(joined(states, -1))
        states = _lstm(layer, row, *states) if isinstance(layer, LSTM) else [_gru(layer, row, states[0], resets_first)]
        elements = (part.elements.flatten() for part in (row, before, graph.lift(joined(states, -1))))
        graph.cells.append(Cell(None if resets_first or row.shape[0] > 1 else layer, *elements))
        outputs.append(states[0])
    return [graph.lift(part) for part in (stacked(outputs), *states)]


def _lstm(layer: LSTM, x: Tensor, hidden: Tensor, cell: Tensor) -> list[Any]:
    gates = dense(joined([x, hidden], -1), np.vstack([layer.input_weight, layer.hidden_weight]), layer.bias)
    input_gate, forget_gate, _, output_gate = split(activation(gates, "sigmoid"), -1, layer.width)
    candidate = activation(split(gates, -1, layer.width)[2], "tanh")
    cell = elementwise("add", elementwise("mul", forget_gate, cell), elementwise("mul", input_gate, candidate))
    return [elementwise("mul", output_gate, activation(cell, "tanh")), cell]


def _gru(layer: GRU, x: Tensor, hidden: Tensor, resets_first: bool) -> Any:
    n, weight, bias = layer.width, layer.hidden_weight, layer.hidden_bias
    input_gates, input_new = split(dense(x, layer.input_weight, layer.input_bias), -1, 2 * n)
    gates = elementwise("add", input_gates, dense(hidden, weight[:, : 2 * n], bias[: 2 * n]))
    reset, update = split(activation(gates, "sigmoid"), -1, n)
    product = dense(elementwise("mul", reset, hidden) if resets_first else hidden, weight[:, 2 * n :], bias[2 * n :])
    new = activation(
        elementwise("add", input_new, product if resets_first else elementwise("mul", reset, product)), "tanh"
    )
    return elementwise("add", new, elementwise("mul", update, elementwise("sub", hidden, new)))


def is_next_state(x: Any) -> bool:
    """Tell whether all of a tensor is the next state of recurrent cells."""
    cells = x.graph.cells if isinstance(x, Signal) else []
    return bool(cells and np.isin(x.values, np.concatenate([cell.next_state["value"] for cell in cells])).all())


def fed_back(inputs: Mapping[str, Signal], outputs: Mapping[str, Any]) -> tuple[dict[str, str], list[str]]:
    """Map each input that is a hidden state to the output that is its next value. Also list those that are guessed."""
    graph = next(iter(inputs.values())).graph
    free = {name: x for name, x in outputs.items() if isinstance(x, Signal)}
    following = np.full(graph.size + 1, -2)
    for cell in graph.cells:
        if is_plain(cell.state):
            following[cell.state["value"]] = cell.next_state["value"]
    states: dict[str, str] = {}

    def pair(name: str, output: str) -> None:
        if len(states) < len(inputs) - 1:  # One input at least is the observation.
            states[name] = output
            del free[output]

    for name, x in inputs.items():
        if found := [output for output, y in free.items() if np.array_equal(following[x.values], y.values)]:
            pair(name, found[0])
    known, names = len(states), list(inputs)
    # A cell that is spelt out passes its state through a gate to the next. An LSTM's cell also reaches its output.
    gated = {name: _gated(graph, x) for name, x in inputs.items() if name not in states and free}
    for name, reached in gated.items():
        alike = [output for output, y in free.items() if y.shape == inputs[name].shape and reached[y.values].all()]
        alike.sort(key=lambda output: free[output].values.max())
        if alike and name not in states:
            pair(name, alike[0])
            others = [other for other in names if other not in states and inputs[other].shape == inputs[name].shape]
            if others and alike[1:]:
                pair(min(others, key=lambda other: abs(names.index(other) - names.index(name))), alike[1])
    return states, list(states)[known:]


def _gated(graph: Graph, x: Signal) -> Array:
    """Tell for each value whether `x` reaches it element by element, through a product with another signal."""
    level = np.zeros(graph.size + 1, np.int8)  # 1 where it is reached, and 2 where through a product.
    level[x.values] = 1
    for node in graph.nodes:
        if isinstance(node.step, Activation | Operation) and len(node.values):
            reached = level[node.inputs["value"]].reshape(-1, len(node.values)).max(0)
            level[node.values] = 2 * (reached > 0) if node.step.function == "multiply" else reached
    return level == 2
