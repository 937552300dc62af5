"""Import skrl's torch agents: RUN/checkpoints/best_agent.pt or agent_STEP.pt, with Isaac Lab's RUN/params/agent.yaml.

The file holds each model's state dict. Only the settings tell what `compute` does, and only for a generated model.
"""

import re
from typing import Any

import numpy as np

from longrein_policy.heads import BoxHead, Head
from longrein_policy.importers.actor import Actor, input_width, network_sizes
from longrein_policy.importers.conversion import Conversion
from longrein_policy.importers.readers.files import read_file
from longrein_policy.importers.readers.trees import fields_of
from longrein_policy.importers.state_dicts import StateDict, has_key
from longrein_policy.inputs import Normalizer
from longrein_policy.layers import Layer, Recurrent

TOOL = "skrl"
_CLIP, _EPSILON = 5.0, 1e-8
_ROLES = ("policy", "q_network")
_COMPANIONS = r"value|critic(_1)?|target_q_network|\w+_preprocessor"
_UNNEEDED = r".*(log_std|value|critic)"


def recognises(tree: Any) -> bool:
    return bool(_agents(tree)) or has_key(tree, r"log_std_parameter|\w+_container\.\d+\.weight")


def convert(tree: Any, job: Conversion) -> Actor:
    agents = _agents(tree)
    agent = list(agents.values())[job.choose(dict.fromkeys(agents, ""))] if agents else _stored_separately(tree, job)
    role = next(role for role in _ROLES if role in agent)
    if isinstance(agent[role], bytes):
        raise job.refuse("it is from skrl's JAX agents, and Longrein reads those of torch.")
    weights = StateDict(agent[role], job)
    config = job.settings(("params/agent.yaml", "params/agent.pkl"), lambda node: "models" in node, folders=2)
    model = fields_of(fields_of(config.get("models")).get(role))
    is_generated = isinstance(model.get("network"), list) and not job.options.layers
    layers = _generated(weights, model, job) if is_generated else _written_by_hand(weights, job)
    normalizer = _normalizer(agent, config, model, input_width(layers), job)
    head, space = _head(agent, model if is_generated else {}, network_sizes(layers)[1], job)
    return Actor(layers, head, None, space, normalizer, _CLIP)


def _head(agent: dict[str, Any], model: dict[str, Any], gives: int, job: Conversion) -> tuple[str | None, Head | None]:
    """Return the kind of head and any action space. `model` holds a generated model's settings, or else is empty."""
    kind = str(model.get("class"))
    if "MultiCategorical" in kind and not job.options.env:
        raise job.refuse("it does not store how its outputs divide into discrete actions. Give --env.")
    if "policy" not in agent or "Categorical" in kind:
        return "argmax", None
    if model:
        output = re.fullmatch(
            r"(?:([\d.]+)\*)?(tanh)\(\w+\)(?:\*([\d.]+))?|\w+", str(model.get("output")).replace(" ", "")
        )
        if not output:
            raise job.refuse(f"Longrein cannot express its output, {str(model.get('output'))[:80]}.")
        bound = np.full(gives, float(output[1] or 1) * float(output[3] or 1))
        if output[2]:
            return "tanh", BoxHead("tanh", -bound, bound)
        clips = model.get("clip_actions" if "Deterministic" in kind else "clip_mean_actions")
        return "clip" if clips else "none", None
    if job.options.head:
        return None, None
    if has_key(agent, r"critic(_1)?"):  # SAC, TD3 and DDPG.
        raise job.refuse("it does not say whether its output is squashed. Give --head tanh, clip or none.")
    if has_key(agent["policy"], r".*log_std.*"):
        job.assume("The action is the last layer's output, without tanh. If not, give --head.", "head")
        return "none", None
    return None, None


def _agents(tree: Any) -> dict[str, dict[str, Any]]:
    """Find the file's one agent, or those of a multi-agent run by name."""

    def is_agent(node: Any) -> bool:
        model = next((fields_of(node)[role] for role in _ROLES if role in fields_of(node)), None)
        return has_key(node, _COMPANIONS) and (isinstance(model, bytes) or has_key(model, r".*\.weight"))

    nodes = {"agent": tree} if is_agent(tree) else fields_of(tree)
    return {str(name): node for name, node in nodes.items() if is_agent(node)}


def _stored_separately(tree: Any, job: Conversion) -> dict[str, Any]:
    """Assemble an agent from `store_separately` files, such as best_policy.pt and best_observation_preprocessor.pt."""
    if "value" in job.location.name or "critic" in job.location.name:
        raise job.refuse("it is a critic. Name the policy's file.")
    role = "q_network" if "q_network" in job.location.name else "policy"
    agent = {role: tree}
    for name in ("observation_preprocessor", "state_preprocessor"):
        file = job.location.parent / job.location.name.replace(role, name)
        if role in job.location.name and file.is_file():
            agent[name] = read_file(file)
    if len(agent) == 1 and not job.options.normalizer:
        job.assumptions.append("Observations are not normalised, as no preprocessor is beside it. See --normalizer.")
    return agent


def _generated(weights: StateDict, model: dict[str, Any], job: Conversion) -> list[Layer]:
    """Convert a model from skrl's instantiators. Its output layer ends the last container, or is `policy_layer`."""
    layers: list[Layer] = []
    sources = ["OBSERVATIONS", "STATES"]
    for container in model["network"]:
        if container["input"] not in sources:
            raise job.refuse(f"Longrein cannot express the input {str(container['input'])[:80]} of its network.")
        sources, name = [container["name"]], f"{container['name']}_container"
        stored = container.get("activations") or ["identity"]
        functions = [stored] if isinstance(stored, str) else stored
        functions = functions * len(container["layers"]) if len(functions) == 1 else functions
        functions = [f for f, layer in zip(functions, container["layers"], strict=True) if "flatten" not in str(layer)]
        for position in weights.positions(name):
            layers.append(weights.dense(f"{name}.{position}"))
            if functions:
                layers += job.activation(functions.pop(0) or "identity")
    if "policy_layer" in weights:
        layers.append(weights.dense("policy_layer"))
    weights.check_rest(_UNNEEDED)
    return layers


def _written_by_hand(weights: StateDict, job: Conversion) -> list[Layer]:
    """Convert the modules in their saved order, or that of --layers, with the activation between dense layers."""
    activation = job.activation(None, "elu", "as in skrl's Isaac Lab examples")
    given = job.take("layers")
    names = given or [name for name in weights.modules() if not re.match(_UNNEEDED, name)]
    if len(names) > 1 and not given:
        job.assumptions.append(f"The actor is {','.join(names)[:200]}. If not, give --layers.")
    layers: list[Layer] = []
    for name in names:
        if layers and not isinstance(layers[-1], Recurrent):
            layers += activation
        layers += weights.recurrent(name) or weights.sequential(name, activation) or [weights.dense(name)]
    weights.check_rest(".*" if given else _UNNEEDED)
    return layers


def _normalizer(
    agent: dict[str, Any], config: dict[str, Any], model: dict[str, Any], takes: int, job: Conversion
) -> Normalizer | None:
    """Read the observations' preprocessor. skrl 1 calls observations states; in skrl 2, states are the critic's."""
    names = ["observation_preprocessor", "state_preprocessor"]
    if "STATES" in str(model.get("network")):
        names.reverse()
    elif names[0] in fields_of(config.get("agent")):  # Only skrl 2 has that setting.
        names.pop()
    for name in (name for name in names if agent.get(name)):
        scaler = StateDict(agent[name], job)
        mean, variance = scaler.take("running_mean"), scaler.take("running_variance")
        if name == "observation_preprocessor" or mean.size == takes:
            if name != names[0] and name == "state_preprocessor" and not job.options.normalizer:
                job.assumptions.append(
                    "state_preprocessor is the actor's, as in skrl 1. If not, give --normalizer none."
                )
            settings = fields_of(fields_of(config.get("agent")).get(f"{name}_kwargs"))
            std = np.sqrt(variance) + float(settings.get("epsilon", _EPSILON))
            return Normalizer(mean, std, settings.get("clip_threshold", _CLIP))
    settings = fields_of(config.get("agent"))
    name = next((name for name in names if name in settings), names[0])
    if settings.get(name):
        job.require_normalizer(f"the {name} that its settings name was not saved with it")
    return None
