"""Analyse an ONNX graph: tell observations from hidden state, follow it to the action, and run it."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import onnx
import onnxruntime

from longrein_base.arrays import Array
from longrein_base.errors import InputError
from longrein_policy.exporters.signature import GUARD
from longrein_policy.importers.readers.onnx_files import array_of
from longrein_policy.importers.tracing.onnx_operators import OPERATORS
from longrein_policy.importers.tracing.signals import Budget, Signal, bounded, opaque, source

_MAX_NODES = 10_000
_STATE_INPUTS = {"LSTM": {1: 5, 2: 6}, "GRU": {1: 5}}  # The position of each state as an output, and as an input.


class Graph:
    def __init__(self, model: onnx.ModelProto) -> None:
        if max(map(len, (model.graph.node, model.graph.input, model.graph.output))) > _MAX_NODES:
            raise InputError(f"its graph has more than the limit of {_MAX_NODES:,} nodes.")
        self.model = model
        self.metadata = {entry.key: entry.value for entry in model.metadata_props}
        self.constants = {tensor.name: array_of(tensor) for tensor in model.graph.initializer}
        self.inputs = {spec.name: spec for spec in model.graph.input if spec.name not in self.constants}
        self.outputs = [spec.name for spec in model.graph.output]
        self.nodes = list(map(_without_guard, model.graph.node))
        self._makers = {name: node for node in self.nodes for name in node.output if name}
        names = [*self.constants, *self.inputs, *(name for node in self.nodes for name in node.output if name)]
        if len(set(names)) < len(names):
            raise ValueError("two tensors have one name")

    def shape(self, name: str) -> tuple[int, ...]:
        """Return an input's shape for one observation."""
        sizes = [max(dim.dim_value, 0) for dim in self.inputs[name].type.tensor_type.shape.dim]
        if not sizes or (len(sizes) > 1 and not sizes[-1]):
            raise InputError(f"it does not state the size of its input {name[:80]}.")
        return bounded([1, sizes[1]] if len(sizes) == 2 else [size or 1 for size in sizes])

    def dtype(self, name: str) -> np.dtype[Any]:
        return onnx.helper.tensor_dtype_to_np_dtype(self.inputs[name].type.tensor_type.elem_type)

    def needed(self, outputs: Iterable[str]) -> tuple[list[onnx.NodeProto], list[str]]:
        """Find the nodes and inputs that these outputs depend on, which leaves out a critic beside the actor."""
        wanted, nodes = set(outputs), []
        for node in reversed(self.nodes):
            if wanted.intersection(node.output):
                nodes.append(node)
                wanted.update(filter(None, node.input))
        return nodes[::-1], [name for name in self.inputs if name in wanted]

    def state_outputs(self) -> dict[str, tuple[onnx.NodeProto, int]]:
        """Map each output that is an LSTM's or GRU's next state to that node, and the state's position as its input."""
        found = {}
        for output in self.outputs[:100]:
            name = self._origin(output)
            node = self._makers.get(name)
            if node and name != node.output[0]:  # A recurrent node's first output is no state.
                place = list(node.output).index(name)
                found[output] = node, _STATE_INPUTS[node.op_type][place]
        return found

    def states(self, action: str) -> dict[str, str]:
        """Map each input that is the actor's hidden state to the output that must be fed back into it."""
        cells = [node for node in self.needed([action])[0] if node.op_type in _STATE_INPUTS]
        bounded([len(cells)], 100)
        states = {self._state_input(*where): name for name, where in self.state_outputs().items() if where[0] in cells}
        for node in cells:
            if any(self._state_input(node, place) not in states for place in _STATE_INPUTS[node.op_type].values()):
                raise InputError(f"the state of its {node.op_type} is not an output, so it has no memory.")
        return states

    def _state_input(self, node: onnx.NodeProto, place: int) -> str:
        name = self._origin(node.input[place]) if place < len(node.input) else ""
        if name not in self.inputs:
            raise InputError(f"the state of its {node.op_type} is not an input, so it has no memory.")
        return name

    def _origin(self, name: str) -> str:
        """Go back along first operands to an input, a constant or a recurrent layer's result, and return its name."""
        for _ in self.nodes:
            node = self._makers.get(name)
            if node is None or not node.input or node.op_type in _STATE_INPUTS:
                break
            name = node.input[0]
        node = self._makers.get(name)
        return name if node is None or node.op_type in _STATE_INPUTS else ""

    def trace(self, action: str, states: Mapping[str, str]) -> Any:
        """Follow the action as a signal of the joined observation inputs. This also bounds what a run can cost."""
        nodes, inputs = self.needed([action, *states.values()])
        values: dict[str, Any] = {"": None, **self.constants}
        values |= {name: opaque(f"the state {name[:80]}", self.shape(name)) for name in states}
        shapes = {name: self.shape(name) for name in inputs if name not in states}
        observation, start = source([sum(map(math.prod, shapes.values()))]), 0
        for name, shape in shapes.items():
            values[name] = Signal((), observation.columns[start:][: math.prod(shape)].reshape(shape), observation.width)
            start += math.prod(shape)
        budget = Budget(sum(array.size for array in self.constants.values()) + self.model.ByteSize() // 4)
        for node in nodes:
            if node.op_type not in OPERATORS or node.domain not in ("", "ai.onnx"):
                raise InputError(
                    f"its action depends on the operator {node.op_type[:80]}, which Longrein cannot express."
                )
            operands, attributes = [values[name] for name in node.input], _attributes(node)
            while operands and operands[-1] is None:
                operands.pop()
            budget.spend(operands)
            results = OPERATORS[node.op_type](*operands, **attributes)
            budget.spend(results)
            values.update(zip(node.output, results if isinstance(results, list) else [results], strict=False))
            values[""] = None
        return values[action]

    def run_episode(self, action: str, states: Mapping[str, str], observations: Mapping[str, Array]) -> Array:
        """Run the rows through ONNX Runtime as one episode. Only the nodes that `trace` has followed are run."""
        outputs = [action, *states.values()]
        nodes, inputs = self.needed(outputs)
        used = {name for node in nodes for name in node.input}
        types = {name: self.inputs[name].type.tensor_type.elem_type for name in inputs}
        graph = onnx.helper.make_graph(
            nodes,
            "actor",
            [onnx.helper.make_tensor_value_info(name, types[name], self.shape(name)) for name in inputs],
            [onnx.ValueInfoProto(name=name) for name in outputs],
            [onnx.numpy_helper.from_array(array, name) for name, array in self.constants.items() if name in used],
        )
        opsets = [opset for opset in self.model.opset_import if opset.domain in ("", "ai.onnx")]
        model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=8)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        state = {name: np.zeros(self.shape(name), self.dtype(name)) for name in states}
        actions = []
        try:
            session = onnxruntime.InferenceSession(
                model.SerializeToString(), options, providers=["CPUExecutionProvider"], enable_fallback=False
            )
            for row in zip(*observations.values(), strict=True):
                values = zip(observations, row, strict=True)
                feed = {name: np.array(x, self.dtype(name)).reshape(self.shape(name)) for name, x in values}
                result, *following = session.run(outputs, feed | state)
                actions.append(result)
                state = dict(zip(states, following, strict=True))
        except Exception as error:  # ONNX Runtime's errors have no base class of their own.
            raise InputError(f"ONNX Runtime cannot run it ({' '.join(str(error)[:400].split())}).") from None
        return np.array(actions)


def _without_guard(node: onnx.NodeProto) -> onnx.NodeProto:
    """Skip our own exports' check for unusable observations, which every policy makes for itself."""
    is_guard = node.op_type == "Where" and node.name.startswith(GUARD)
    return onnx.helper.make_node("Identity", node.input[1:2], node.output) if is_guard else node


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, list):
            return [plain(part) for part in value]
        if isinstance(value, onnx.TensorProto):
            if value.data_location == onnx.TensorProto.EXTERNAL:
                raise InputError("it keeps a node's attribute in a side file, which Longrein does not read.")
            return array_of(value)
        return value.decode() if isinstance(value, bytes) else value

    attributes = {entry.name: plain(onnx.helper.get_attribute_value(entry)) for entry in node.attribute}
    return {"num_outputs": len(node.output), **attributes} if node.op_type == "Split" else attributes
