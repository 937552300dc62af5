"""Import ONNX from any exporter by following its graph. The result must give the actions that ONNX Runtime gives."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from longrein_base.errors import InputError
from longrein_policy.exporters import require_extra
from longrein_policy.exporters.signature import CONTROLLER_KEY, FIXED, METADATA_KEY
from longrein_policy.exporters.unitree_layout import layout_of, trial_episode
from longrein_policy.heads import BoxHead, ChoiceHead
from longrein_policy.importers.actor import Actor
from longrein_policy.importers.conversion import Conversion
from longrein_policy.importers.readers.files import OnnxFile, reading
from longrein_policy.importers.robots import compare_with_deploy_yaml, with_robot
from longrein_policy.importers.tools.own_exports import rebuild
from longrein_policy.importers.tracing.graph import Unknown
from longrein_policy.importers.tracing.programs import nameless
from longrein_policy.policy import Policy, Probes
from longrein_policy.probes import check_actions, episode_actions, probe_observations

if TYPE_CHECKING:
    from longrein_policy.importers.tracing.onnx_graph import Model

TOOL = "ONNX"


def recognises(tree: Any) -> bool:
    return isinstance(tree, OnnxFile)


def convert(tree: Any, job: Conversion) -> Actor | Policy:
    require_extra("onnx", "Reading ONNX")
    from longrein_policy.importers.readers.onnx_files import read_model
    from longrein_policy.importers.tracing.onnx_graph import Model

    with reading(job.location):
        proto = read_model(tree.data, job.location)
    model = Model(proto)
    if METADATA_KEY in model.metadata:
        return _own_export(model, job)
    return with_robot(_actor(model, job), job, model.metadata)


def _own_export(model: "Model", job: Conversion) -> Policy:
    weights = [
        (
            FIXED if node.name.startswith(FIXED) else node.op_type,
            [model.constants[name] for name in node.input if name in model.constants],
        )
        for node in model.nodes
    ]
    policy = rebuild(model.metadata[METADATA_KEY], weights)
    names = list(model.inputs)
    is_for_controller = CONTROLLER_KEY in model.metadata
    states = {names[-1]: model.outputs[1]} if policy.state_size and not is_for_controller else {}
    for output in model.follow([model.outputs[0], *states.values()]).outputs.values():
        if isinstance(output, Unknown):
            raise output.refusal()
    if is_for_controller and policy.robot:
        compare_with_deploy_yaml(policy.robot, job)
        job.notes += [f"Warning: {text}" for text in job.warnings]
        observations, buffers = trial_episode(policy, layout_of(policy))
        actions = model.run_episode(model.outputs[0], {}, {names[0]: buffers})[:, 0, : policy.head.width]
        return _checked(policy, Probes(observations, actions.reshape(len(actions), *policy.head.shape)))
    sizes = [int(np.prod(model.shape(name))) for name in names if name not in states]
    if sizes != [spec.size for spec in policy.inputs]:
        raise InputError("its inputs are not those that its metadata describes.")
    observations = probe_observations(policy.inputs, policy.normalizer, policy.history)
    actions = model.run_episode(model.outputs[0], states, dict(zip(names, observations.values(), strict=False)))
    return _checked(policy, Probes(observations, actions.reshape(len(actions), *policy.head.shape)))


def _actor(model: "Model", job: Conversion) -> Actor:
    followed = model.follow(model.outputs)
    action, states = followed.action_and_states(job)
    names = [name for name in model.needed([action, *states.values()])[1] if name not in states]
    for name in names:
        if model.dtype(name).name not in ("float32", "float64"):
            raise InputError(f"its input {name[:80]} has the type {model.dtype(name)}. Longrein reads float32 inputs.")
    actor = followed.actor(action, states, names, job)

    inputs, bound = actor.inputs or (), np.full(actor.sizes[1], 1.0 if actor.head == "tanh" else np.inf)
    head = actor.action_space or BoxHead("tanh" if actor.head == "tanh" else "clip", -bound, bound)
    observations = probe_observations(inputs, actor.normalizer)
    actions = model.run_episode(action, states, dict(zip(names, observations.values(), strict=True)))
    actions = actions.reshape(len(actions), -1)
    if isinstance(head, ChoiceHead):
        actions = actions.argmax(1) if actions.dtype.kind == "f" and actions.shape[1] > 1 else actions[:, 0]
    probes = Probes(observations, actions.astype(head.dtype))
    _checked(Policy(inputs, actor.normalizer, tuple(actor.layers), head), probes)
    return replace(nameless(actor), probes=probes)


def _checked(policy: Policy, probes: Probes) -> Policy:
    policy = replace(policy, probes=probes)
    try:
        check_actions(policy, episode_actions(policy, probes.observations), "The converted network")
    except InputError as error:
        raise InputError(f"Longrein's reading of its graph disagrees with ONNX Runtime. {error}") from None
    return policy
