"""Import lagom's logs/NAME/JOB/SEED/agent_ITERATION.pth, with JOB/config.yml and obs_moments_ITERATION.pth."""

from typing import Any

from longrein_policy.importers.actor import Actor, input_width
from longrein_policy.importers.conversion import Conversion
from longrein_policy.importers.normalizers import read_normalizer
from longrein_policy.importers.readers.trees import fields_of
from longrein_policy.importers.state_dicts import StateDict, has_key
from longrein_policy.inputs import Input, Normalizer
from longrein_policy.layers import Layer

TOOL = "lagom"
_CLIP = 5.0
_BODIES = ("policy.", "actor.", "feature_network.", "policy.feature_network.", "")
# Each output layer's name, and the head that follows it.
_OUTPUTS = {
    "policy.action_head.mean_head": "clip",
    "policy.action_head.action_head": "argmax",
    "action_head.mean_head": "clip",
    "action_head.action_head": "argmax",
    "actor.mean_head": "tanh",  # SAC
    "actor.action_head": "tanh",  # DDPG and TD3
}


def recognises(tree: Any) -> bool:
    return has_key(tree, r"(\w+\.)*feature_layers\.0\.weight")


def convert(tree: Any, job: Conversion) -> Actor:
    weights = StateDict(tree, job)
    config = next(filter(None, (fields_of(job.side_file(folder / "config.yml")) for folder in job.folders(2))), {})
    body = next((name for name in _BODIES if weights.positions(f"{name}feature_layers")), "")
    has_norms = bool(weights.positions(f"{body}layer_norms"))
    default = "relu" if has_norms or body == "actor." else "tanh"
    activation = job.activation(None, default, "as in lagom's agent with these layers")
    layers: list[Layer] = []
    for n in weights.positions(f"{body}feature_layers"):
        layers += [weights.dense(f"{body}feature_layers.{n}"), *activation]
        if has_norms:
            layers.append(weights.layer_norm(f"{body}layer_norms.{n}", 1e-5))
    output = next((name for name in _OUTPUTS if name in weights), "action_head.mean_head")
    layers.append(weights.dense(output))
    weights.check_rest(r"value\.|V_head|critic|actor_target|log_alpha|total_timestep|.*\b(logstd|logvar|std)_head")

    if job.location.name == "agent_1.pth":
        job.warnings.append("agent_1.pth is from the first iteration, so this policy is all but untrained.")
    head = "none" if _OUTPUTS[output] == "clip" and config.get("env.clip_action") is False else _OUTPUTS[output]
    normalizer = None if job.options.normalizer else _normalizer(config, input_width(layers), body == "actor.", job)
    return Actor(layers, head, normalizer=normalizer, normalizer_clip=_CLIP, env=config.get("env.id"))


def _normalizer(config: dict[str, Any], width: int, is_off_policy: bool, job: Conversion) -> Normalizer | None:
    switches = [config[key] for key in ("env.normalize_obs", "env.standardize_obs") if key in config]
    if any(not isinstance(switch, bool) for switch in switches):
        raise job.refuse("config.yml must say true or false for normalising observations. Or give --normalizer.")
    if switches and not any(switches):
        return None
    name = job.location.name
    file = job.location.parent / (name.replace("agent", "obs_moments", 1) if "agent" in name else "obs_moments.pth")
    if file.is_file():
        return read_normalizer(file, [Input((width,))], _CLIP)
    if switches or not is_off_policy:
        job.require_normalizer(f"{file.name} is missing")
    return None
