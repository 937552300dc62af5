"""Follow an ONNX model's graph, and run it."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import repeat
from typing import Any

import numpy as np
import onnx

from longrein_base.arrays import Array
from longrein_base.errors import InputError
from longrein_policy.exporters.signature import GUARD
from longrein_policy.exporters.to_onnx import session_for
from longrein_policy.importers.readers.onnx_files import array_of
from longrein_policy.importers.tracing.graph import Graph, Unknown, bounded
from longrein_policy.importers.tracing.onnx_operators import OPERATORS
from longrein_policy.importers.tracing.programs import Followed

_MAX_NODES = 10_000


class Model:
    """Holds an ONNX model's constants, inputs and nodes, without the guards of Longrein's own exports."""

    def __init__(self, model: onnx.ModelProto) -> None:
        if max(map(len, (model.graph.node, model.graph.input, model.graph.output))) > _MAX_NODES:
            raise InputError(f"its graph has more than the limit of {_MAX_NODES:,} nodes.")
        self.model = model
        self.metadata = {entry.key: entry.value for entry in model.metadata_props}
        self.constants = {tensor.name: array_of(tensor) for tensor in model.graph.initializer}
        self.inputs = {spec.name: spec for spec in model.graph.input if spec.name not in self.constants}
        self.outputs = [spec.name for spec in model.graph.output]
        self.nodes = list(map(_without_guard, model.graph.node))
        names = [*self.constants, *self.inputs, *(name for node in self.nodes for name in node.output if name)]
        if len(set(names)) < len(names):
            raise ValueError("two tensors have one name")

    def shape(self, name: str) -> tuple[int, ...]:
        """Return an input's shape for one observation."""
        sizes = _sizes(self.inputs[name])
        if not sizes or (len(sizes) > 1 and not sizes[-1]):
            raise InputError(f"it does not state the size of its input {name[:80]}.")
        # A fixed first axis is the batch only if an output has it too. Else it may count the frames of a history.
        firsts = [(_sizes(spec) or [0])[0] for spec in self.model.graph.output]
        is_batch = len(sizes) == 2 and (sizes[0] in firsts or not any(firsts))
        return bounded([1, sizes[1]] if is_batch else [size or 1 for size in sizes])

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

    def follow(self, outputs: Sequence[str]) -> Followed:
        """Follow the inputs to these outputs. This also bounds what a run can cost.

        What cannot be followed is unknown, as is all that is made from it. The action must not depend on it.
        """
        nodes, names = self.needed(outputs)
        graph = Graph(sum(array.size for array in self.constants.values()) + self.model.ByteSize() // 4)
        values: dict[str, Any] = dict(self.constants)
        for name in names:
            try:
                values[name] = graph.add(None, None, self.shape(name))
            except InputError as error:
                values[name] = Unknown(name, str(error))
        inputs = {name: values[name] for name in names if not isinstance(values[name], Unknown)}
        for node in nodes:
            operands = [values[name] if name else None for name in node.input]
            graph.spend(operands)
            results = _applied(node, operands)
            graph.spend(results)
            values.update(zip(node.output, results if isinstance(results, list) else repeat(results), strict=False))
        return Followed(inputs, {name: values[name] for name in outputs})

    def run_episode(self, action: str, states: Mapping[str, str], observations: Mapping[str, Array]) -> Array:
        """Run the rows through ONNX Runtime as one episode. Only the nodes that `follow` has followed are run."""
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
        state = {name: np.zeros(self.shape(name), self.dtype(name)) for name in states}
        actions = []
        try:
            session = session_for(model.SerializeToString(), optimizes=False)
            for row in zip(*observations.values(), strict=True):
                values = zip(observations, row, strict=True)
                feed = {name: np.array(x, self.dtype(name)).reshape(self.shape(name)) for name, x in values}
                result, *following = session.run(outputs, feed | state)
                actions.append(result)
                state = dict(zip(states, following, strict=True))
        except Exception as error:  # ONNX Runtime's errors have no base class of their own.
            raise InputError(f"ONNX Runtime cannot run it ({' '.join(str(error)[:400].split())}).") from None
        return np.array(actions)


def _sizes(spec: onnx.ValueInfoProto) -> list[int]:
    """List a tensor's declared sizes, with 0 for one that is not fixed."""
    return [max(dim.dim_value, 0) for dim in spec.type.tensor_type.shape.dim]


def _applied(node: onnx.NodeProto, operands: list[Any]) -> Any:
    """Follow one node to its result, or to a list of them."""
    if unknown := next((x for x in operands if isinstance(x, Unknown)), None):
        return unknown
    name = f"the operator {node.op_type[:80]}"
    if node.op_type not in OPERATORS or node.domain not in ("", "ai.onnx"):
        return Unknown(name)
    while operands and operands[-1] is None:
        operands.pop()
    try:
        return OPERATORS[node.op_type](*operands, **_attributes(node))
    except InputError as error:
        return Unknown(name, str(error))
    except (ValueError, IndexError) as error:
        return Unknown(name, f"its shapes do not fit for one observation, at {name} ({str(error)[:200]}).")
    except (TypeError, AttributeError):
        return Unknown(f"{name} with {', '.join(entry.name for entry in node.attribute) or 'these inputs'}")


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
