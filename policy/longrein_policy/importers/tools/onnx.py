"""Import ONNX from any exporter by following its graph. The result must give the actions that ONNX Runtime gives."""

import re
from dataclasses import replace
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import numpy as np

from longrein_base.errors import InputError, missing_extra
from longrein_policy.exporters.signature import FIXED
from longrein_policy.heads import BoxHead, ChoiceHead
from longrein_policy.importers.actor import Actor
from longrein_policy.importers.conversion import Conversion
from longrein_policy.importers.readers.files import OnnxFile, reading
from longrein_policy.importers.robots import with_robot
from longrein_policy.importers.tools.own_exports import METADATA_KEY, rebuild
from longrein_policy.importers.tracing.lowering import as_actor
from longrein_policy.importers.tracing.signals import SOFTMAX
from longrein_policy.inputs import Input
from longrein_policy.policy import Policy, Probes
from longrein_policy.probes import check_actions, episode_actions, probe_observations

if TYPE_CHECKING:
    from longrein_policy.importers.tracing.onnx_graph import Graph

TOOL = "ONNX"


def recognises(tree: Any) -> bool:
    return isinstance(tree, OnnxFile)


def convert(tree: Any, job: Conversion) -> Actor | Policy:
    if not all(map(find_spec, ("onnx", "onnxruntime"))):
        raise missing_extra("Reading ONNX", "onnx")
    from longrein_policy.importers.readers.onnx_files import read_model
    from longrein_policy.importers.tracing.onnx_graph import Graph

    with reading(job.location):
        model = read_model(tree.data, job.location)
    graph = Graph(model)
    if METADATA_KEY in graph.metadata:
        return _own_export(graph)
    return with_robot(replace(_actor(graph, job), is_normalizer_a_layer=True), job, graph.metadata)


def _own_export(graph: "Graph") -> Policy:
    weights = [
        (
            FIXED if node.name.startswith(FIXED) else node.op_type,
            [graph.constants[name] for name in node.input if name in graph.constants],
        )
        for node in graph.nodes
    ]
    policy = rebuild(graph.metadata[METADATA_KEY], weights)
    names = list(graph.inputs)
    states = {names[-1]: graph.outputs[1]} if policy.state_size else {}
    graph.trace(graph.outputs[0], states)
    sizes = [int(np.prod(graph.shape(name))) for name in names if name not in states]
    if sizes != [spec.size for spec in policy.inputs]:
        raise InputError("its inputs are not those that its metadata describes.")
    observations = probe_observations(policy.inputs, policy.normalizer, policy.history)
    actions = graph.run_episode(graph.outputs[0], states, dict(zip(names, observations.values(), strict=False)))
    return _checked(policy, Probes(observations, actions.reshape(len(actions), *policy.head.shape)))


def _actor(graph: "Graph", job: Conversion) -> Actor:
    action = _action_output(graph, job)
    states = graph.states(action)
    output = graph.trace(action, states)
    names = [name for name in graph.needed([action, *states.values()])[1] if name not in states]
    for name in names:
        if graph.dtype(name).name not in ("float32", "float64"):
            raise InputError(f"its input {name[:80]} has the type {graph.dtype(name)}. Longrein reads float32 inputs.")
    inputs = tuple(Input(_without_batch(graph.shape(name)), (name,) if len(names) > 1 else ()) for name in names)
    actor = as_actor(output, sum(spec.width for spec in inputs))

    gives = actor.sizes[1]
    bound = np.full(gives, 1.0 if actor.head == "tanh" else np.inf)
    head = actor.action_space or BoxHead("tanh" if actor.head == "tanh" else "clip", -bound, bound)
    observations = probe_observations(inputs, actor.normalizer)
    actions = graph.run_episode(action, states, dict(zip(names, observations.values(), strict=True)))
    actions = actions.reshape(len(actions), -1)
    if isinstance(head, ChoiceHead):
        actions = actions.argmax(1) if output.steps[-1] is SOFTMAX else actions[:, 0]
    probes = Probes(observations, actions.astype(head.dtype))
    _checked(Policy(inputs, actor.normalizer, tuple(actor.layers), head), probes)
    is_plain = len(inputs) == len(inputs[0].shape) == 1  # Then --env or --obs-key may name it.
    return replace(actor, inputs=None if is_plain else inputs, probes=probes)


def _action_output(graph: "Graph", job: Conversion) -> str:
    states = graph.state_outputs()
    names = [name for name in graph.outputs if name not in states] or graph.outputs
    if job.options.network is not None or len(names) == 1:
        return names[job.choose(dict.fromkeys(names, ""))]
    likely = (name for word in ("deterministic", "action|^mus?$") for name in names if re.search(word, name.lower()))
    action = next(likely, names[0])
    job.assumptions.append(f"Of the outputs {', '.join(names)[:200]}, the action is {action[:80]}. See --network.")
    return action


def _without_batch(shape: tuple[int, ...]) -> tuple[int, ...]:
    while len(shape) > 1 and shape[0] == 1:
        shape = shape[1:]
    return shape


def _checked(policy: Policy, probes: Probes) -> Policy:
    policy = replace(policy, probes=probes)
    try:
        check_actions(policy, episode_actions(policy, probes.observations), "The converted network")
    except InputError as error:
        raise InputError(f"its graph acts otherwise in ONNX Runtime than as Longrein reads it. {error}") from None
    return policy
