"""Turn the part of a graph that leads to the action into a normaliser, a list of layers and a head."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from longrein_base.arrays import Array
from longrein_base.errors import InputError
from longrein_policy.heads import BoxHead, ChoiceHead
from longrein_policy.importers.actor import Actor
from longrein_policy.importers.tracing.fusing import fused, gathering
from longrein_policy.importers.tracing.graph import Graph, Node, Signal, Unknown, bounded, evaluated, plain
from longrein_policy.importers.tracing.signals import ARGMAX, maker
from longrein_policy.inputs import Normalizer
from longrein_policy.layers import Activation, Branch, Dense, Layer, Loop, Operation, Recurrent, all_layers


def logits_of(output: Signal) -> tuple[Signal, str | None]:
    """Look behind a final argmax or softmax. Return what it ranks and its name, or else the output and None."""
    logits, kind, x = output, None, output
    while node := maker(x):
        function = node.step.function if isinstance(node.step, Operation) else None
        x = Signal(x.graph, node.inputs)
        if (node.step is ARGMAX and not kind) or function == "log_softmax":
            logits, kind = x, kind or ("softmax" if function else "argmax")
        elif function != "exp":
            break
    return logits, kind


def as_actor(
    output: Signal, observations: Sequence[Signal], states: Sequence[tuple[Signal, Signal]], is_choice: bool
) -> Actor:
    """Build the actor that gives `output`, or the position of its largest value. `states` pairs each with its next."""
    graph, action = output.graph, output.elements.ravel()
    features = np.concatenate([x.values for x in observations])
    following = plain(np.arange(graph.size + 1))  # By value: what a state is in the next step.
    is_state = np.zeros(graph.size + 1, bool)
    for state, next_state in states:
        following[state.values], is_state[state.values] = next_state.elements.ravel(), True

    nodes, kept = graph.needed(action, _as_layers(graph, is_state, following)), np.zeros(0, int)
    if (graph.is_read(action, nodes) & is_state).any():
        nodes, kept = _with_memory(graph, action, is_state, following)
    _check(graph, nodes, is_state)
    nodes = [node for node in nodes if node.step]

    uses = np.concatenate([action, following[kept], *(node.inputs for node in nodes)])
    normalizer, normalized = _normalizer(uses, features, graph.size)
    nodes, action = [replace(node, inputs=normalized(node.inputs)) for node in nodes], normalized(action)
    results = np.concatenate([plain(action["value"]), normalized(following[kept])])
    layers = _scheduled(nodes, np.concatenate([features, kept]), results, graph.size)
    if len(kept):
        layers = [Loop(tuple(fused(layers)), len(kept))]
    if not any(isinstance(layer, (Dense, *Recurrent)) for layer in all_layers(layers)):
        raise InputError("it has no layer with weights between the observation and the action.")
    layers = fused(layers, len(features))
    if is_choice:
        actor = Actor(fused([*layers, *gathering(action)]), "argmax", action_space=ChoiceHead((len(action),)))
    else:
        actor = _with_head(layers, action)
    return replace(actor, normalizer=normalizer, takes=len(features), is_normalizer_a_layer=True)


def _as_layers(graph: Graph, is_state: Array, following: Array) -> dict[Node, Node]:
    """Find the cells whose next state is fed back as it is. Map the node of each one's output to a recurrent layer."""
    layers = {}
    for cell in graph.cells:
        values = cell.state["value"]
        is_own = is_state[values].all() and (cell.state == plain(values)).all()
        is_fed_back = is_own and (following[values] == cell.next_state).all()
        if cell.layer and is_fed_back and (node := maker(Signal(graph, cell.next_state[: cell.layer.width]))):
            layers[node] = Node(cell.layer, cell.inputs, node.values)
    return layers


def _with_memory(graph: Graph, action: Array, is_state: Array, following: Array) -> tuple[list[Node], Array]:
    """Find the nodes and the state's values that the action depends on, in this step or a later one."""
    is_kept = np.zeros_like(is_state)
    while True:
        results = np.concatenate([action, following[is_kept]])
        nodes = graph.needed(results)
        graph.spend([is_kept, *(node.inputs for node in nodes)])
        is_read = graph.is_read(results, nodes) & is_state
        if (is_read == is_kept).all():
            return nodes, np.flatnonzero(is_kept)
        is_kept = is_read


def _check(graph: Graph, nodes: Sequence[Node], is_state: Array) -> None:
    """Refuse a step that is no layer, and a cell whose state is lost, which is a fault of the export."""
    for node in nodes:
        if isinstance(node.step, Unknown):
            raise node.step.refusal()
    is_made = graph.is_read(np.concatenate([plain(node.values) for node in nodes]), ())
    is_passed_on = graph.is_read(np.concatenate([plain([]), *(cell.state for cell in graph.cells)]), ())
    for cell in graph.cells:
        first = cell.next_state["value"][0]
        is_fed = any(node.step or is_state[node.values].any() for node in graph.makers(cell.state))
        if is_made[first] and not (is_fed or is_passed_on[first]):
            raise InputError("it does not keep the state of its recurrent layer, so it has no memory.")


def _normalizer(uses: Array, features: Array, size: int) -> tuple[Normalizer | None, Callable[[Array], Array]]:
    """Make a normaliser of the scale and shift that all uses of a feature share.

    Also return the function that rewrites elements in terms of its results.
    """
    uses = uses[np.isin(uses["value"], features)]
    shared = plain(np.arange(size + 1))
    shared[uses["value"]] = uses
    differs = np.logical_or.reduce([uses[name] != shared[name][uses["value"]] for name in ("scale", "offset")])
    exceptions = uses["value"][differs | (uses["scale"] <= 0)]
    shared[exceptions] = plain(exceptions)
    scale, offset = shared["scale"][features], shared["offset"][features]
    if (scale == 1).all() and not offset.any():
        return None, lambda elements: elements
    limit = uses["high"][0]
    is_symmetric = 0 < limit < np.inf and (uses["high"] == limit).all() and (uses["low"] == -limit).all()
    clips = is_symmetric and not len(exceptions)

    def normalized(elements: Array) -> Array:
        result = elements.copy()
        is_taken = np.isin(elements["value"], features) & ~np.isin(elements["value"], exceptions)
        taken = ("scale", "offset", "low", "high") if clips else ("scale", "offset")
        for name in taken:
            result[name][is_taken] = plain(0)[name]
        return result

    return Normalizer(-offset / scale, 1 / scale, limit if clips else None), normalized


def _scheduled(nodes: Sequence[Node], features: Array, results: Array, size: int) -> list[Layer]:
    """Order the nodes as layers. A node goes into a branch if a later one needs any of the features before it."""
    last_use, position = np.full(size + 1, -1), np.zeros(size + 1, int)
    for index, read in enumerate([*(node.inputs for node in nodes), results]):
        last_use[read["value"]] = index

    def reading(elements: Array, values: Array) -> list[Layer]:
        position[values] = np.arange(len(values))
        return gathering(elements, position[elements["value"]], len(values))

    layers: list[Layer] = []
    newest = features  # The last layer's own results.
    for index, node in enumerate(nodes):
        step: Layer = node.step  # type: ignore[assignment]
        continues = (last_use[newest] <= index).all() and np.isin(node.inputs["value"], newest).all()
        if (last_use[features] <= index).all():
            layers += [*reading(node.inputs, features), step]
            features = features[:0]
        elif continues and layers and isinstance(layers[-1], Branch):
            layers[-1] = Branch((*layers[-1].layers, *reading(node.inputs, newest), step))
            features = features[: -len(newest)]
        else:
            layers.append(Branch((*reading(node.inputs, features), step)))
        features, newest = np.concatenate([features, node.values]), node.values
        bounded(features.shape)
    return [*layers, *reading(results, features)]


def _with_head(layers: list[Layer], end: Array) -> Actor:
    """Turn the scale, shift and bounds of the action's elements, with any tanh before them, into the head."""
    last, unbounded = layers[-1], end.copy()
    unbounded["low"], unbounded["high"] = -np.inf, np.inf
    moves = gathering(unbounded)
    if isinstance(last, Activation) and last.function == "tanh" and (end["scale"] > 0).all():
        low, high = evaluated(end, -1), evaluated(end, 1)
        if np.allclose(
            [low, high], [evaluated(unbounded, -1), evaluated(unbounded, 1)], rtol=0, atol=1e-6 * (high - low).min()
        ):
            space = BoxHead("tanh", low.astype(np.float32), high.astype(np.float32))
            return Actor(layers[:-1], "tanh", action_space=space if moves else None)
    layers = fused([*layers, *moves])
    if (end != unbounded).any():
        space = BoxHead("clip", end["low"].astype(np.float32), end["high"].astype(np.float32))
        return Actor(layers, "clip", action_space=space)
    return Actor(layers, "output")
