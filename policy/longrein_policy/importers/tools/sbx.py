"""Import SBX, Stable-Baselines3 in JAX: a zip whose `data` holds the whole policy object as a pickle."""

from dataclasses import replace
from typing import Any

from longrein_policy.heads import ChoiceHead
from longrein_policy.importers.actor import Actor
from longrein_policy.importers.conversion import Conversion
from longrein_policy.importers.readers.trees import fields_of, kind_of
from longrein_policy.importers.spaces import head_of, inputs_of
from longrein_policy.importers.tools.sb3 import stored_value, trained_env, vec_normalizer
from longrein_policy.importers.tracing.arithmetic import batch_norm, linear
from longrein_policy.importers.tracing.graph import Graph
from longrein_policy.importers.tracing.lowering import as_actor
from longrein_policy.layers import Dense, Layer

TOOL = "SBX"
# For each class of actor: its head, and whether its last dense layer gives the deviation.
_ACTORS = {
    "sbx.ppo.policies.Actor": ("clip", False),
    "sbx.common.policies.SquashedGaussianActor": ("tanh", True),
    "sbx.sac.policies.Actor": ("tanh", True),
    "sbx.tqc.policies.Actor": ("tanh", True),
    "sbx.crossq.policies.Actor": ("tanh", True),
    "sbx.td3.policies.Actor": ("tanh", False),
    "sbx.dqn.policies.QNetwork": ("argmax", False),
}
_RENORM_EPSILON = 1e-3


def recognises(tree: Any) -> bool:
    return fields_of(tree).keys() == {"data"} and {"policy", "policy_class"} <= fields_of(tree["data"]).keys()


def convert(tree: Any, job: Conversion) -> Actor:
    data = tree["data"]
    policy = fields_of(stored_value(data, "policy"))
    role = "actor" if "actor_state" in policy else "qf"
    network, state = policy[role], fields_of(policy[f"{role}_state"])
    settings, params = fields_of(network), state["params"].get("params", state["params"])
    if network.name not in _ACTORS or settings.get("features_extractor"):
        part = kind_of(settings.get("features_extractor")) or kind_of(network)
        raise job.refuse(f"Longrein cannot express its {part}.")
    head, gives_deviation = _ACTORS[network.name]
    inputs = inputs_of(stored_value(data, "observation_space"), sort_keys=False)
    if any(spec.categories for spec in inputs):
        raise job.refuse("it reads discrete observations as plain numbers, which Longrein cannot express.")
    space = head_of(stored_value(data, "action_space"))
    function = _function_name(settings.get("activation_fn"))
    activation = job.activation(function, "relu", "SBX's default", approximate_gelu=True)

    count = sum(name.startswith("Dense_") for name in params) - gives_deviation
    dense = [Dense(params[f"Dense_{n}"]["kernel"], params[f"Dense_{n}"]["bias"]) for n in range(count)]
    is_ppo = head == "clip"
    normalizer = None if job.options.normalizer else vec_normalizer(data, is_ppo, inputs, job)
    layers: list[Layer] = [dense[0]]
    for layer in dense[1:]:
        layers += [*activation, layer]
    if settings.get("use_batch_norm"):
        folded = _with_batch_norms(dense, activation, params, state["batch_stats"])
        if normalizer:
            raise job.refuse(
                "it has both VecNormalize and a batch norm on its input, which Longrein cannot express. "
                "If the statistics beside it are another model's, give --normalizer none."
            )
        layers, normalizer = list(folded.layers), folded.normalizer
    head = "argmax" if isinstance(space, ChoiceHead) else head
    actor = Actor(layers, head, inputs, space, normalizer, 10.0, env=trained_env(job), algo="ppo" if is_ppo else None)
    return replace(actor, is_normalizer_a_layer=bool(settings.get("use_batch_norm")))


def _function_name(function: Any) -> str | None:
    """Extract an activation's name. JAX's functions are pickled by name, or as objects that wrap them."""
    if function is None or not function.name.startswith(("jax", "flax")):
        return function and function.name
    attributes = fields_of(function)
    return attributes.get("function_name") or attributes.get("__name__") or kind_of(function)


def _with_batch_norms(dense: list[Dense], activation: list[Layer], params: Any, stats: Any) -> Actor:
    """Convert CrossQ's batch norms: the first becomes the normaliser, and the others fold into their dense layers."""
    graph = Graph(sum(layer.weight.size for layer in dense))
    x = observation = graph.add(None, None, (1, len(dense[0].weight)))
    for n, layer in enumerate(dense):
        scales, moments = params[f"BatchRenorm_{n}"], stats[f"BatchRenorm_{n}"]
        for step in activation if n else ():
            x = graph.add(step, x.elements, x.shape)
        normed = batch_norm(x, scales["scale"], scales["bias"], moments["mean"], moments["var"], _RENORM_EPSILON)
        x = linear(normed, layer.weight, layer.bias)
    return as_actor(x, [observation], (), is_choice=False)
