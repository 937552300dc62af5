"""Import CleanRL's torch models: a state dict, or for DDPG, TD3 and SAC a tuple of them with the actor first."""

from typing import Any

from longrein_policy.heads import BoxHead
from longrein_policy.importers.actor import Actor, env_in_path
from longrein_policy.importers.conversion import Conversion
from longrein_policy.importers.state_dicts import StateDict, has_key
from longrein_policy.layers import Layer

TOOL = "CleanRL"


def recognises(tree: Any) -> bool:
    state = _actor_state(tree)
    is_discrete_ppo = has_key(state, r"actor\.0\.weight") and has_key(state, r"critic\.0\.weight")
    if is_discrete_ppo:
        return not has_key(state, ".*std.*")
    return has_key(state, r"(actor_mean|network)\.0\.weight|action_scale")


def convert(tree: Any, job: Conversion) -> Actor:
    weights = StateDict(_actor_state(tree), job)
    is_ppo = bool(weights.positions("actor_mean") or weights.positions("actor"))
    activation = job.activation(None, "tanh" if is_ppo else "relu", "as in CleanRL's script")
    layers: list[Layer]
    space = None
    if "action_scale" in weights:
        layers = [weights.dense("fc1"), *activation, weights.dense("fc2"), *activation]
        layers.append(weights.dense("fc_mu" if "fc_mu" in weights else "fc_mean"))
        scale, offset = (weights.take(name).ravel() for name in ("action_scale", "action_bias"))
        head, space = "tanh", BoxHead("tanh", offset - scale, offset + scale)
    elif layers := weights.sequential("actor_mean", activation):
        head = "clip"
        job.require_normalizer("CleanRL's continuous PPO normalises observations, and saves only the network")
    else:
        head, layers = "argmax", weights.sequential("actor" if is_ppo else "network", activation)
    weights.check_rest(r"critic\.|actor_logstd|fc_logstd")
    return Actor(layers, head, None, space, normalizer_clip=10.0, env=env_in_path(job), algo="ppo" if is_ppo else None)


def _actor_state(tree: Any) -> Any:
    if isinstance(tree, dict):
        return tree.get("model_state_dict", tree)
    return tree[0] if isinstance(tree, tuple | list) and tree else None
