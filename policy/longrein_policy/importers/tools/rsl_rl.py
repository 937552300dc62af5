"""Import rsl_rl, as Isaac Lab, legged_gym, Genesis and mjlab run it: model_ITERATION.pt in each of its layouts."""

from typing import Any

import numpy as np

from longrein_policy.heads import BoxHead
from longrein_policy.importers.actor import Actor, control_period, first_outputs
from longrein_policy.importers.conversion import Conversion
from longrein_policy.importers.readers.trees import fields_of
from longrein_policy.importers.robots import with_robot
from longrein_policy.importers.state_dicts import StateDict, has_key
from longrein_policy.inputs import Normalizer
from longrein_policy.layers import Dense

TOOL = "rsl_rl"
_CONFIGS = ("params/agent.yaml", "params/agent.pkl", "cfgs.pkl", "config.yaml", "config.json", "train_cfg.yaml")
_NOISES = ("std", "log_std", "distribution.std_param", "distribution.log_std_param")
_UNNEEDED = r"critic|teacher|memory_[ct]\.|(distribution\.)?(log_)?std(_param)?$|\w*obs_normalizer\.(_var|count)$"


def recognises(tree: Any) -> bool:
    parts = fields_of(tree)
    joint = parts.get("model_state_dict", parts)
    has_actor = has_key(joint, r"(actor|student)\..*") and (has_key(joint, "(log_)?std") or "iter" in parts)
    return has_actor or any(has_key(parts.get(f"{role}_state_dict"), r"mlp\..*") for role in ("actor", "student"))


def convert(tree: Any, job: Conversion) -> Actor:
    own = tree.get("student_state_dict") or tree.get("actor_state_dict")  # From version 4, each model has its own.
    is_split, state = bool(own), own or tree.get("model_state_dict", tree)
    weights = StateDict(state, job)
    role = "student" if "student_state_dict" in tree or weights.positions("student") else "actor"
    config = job.settings(_CONFIGS, _has_models)
    model = fields_of(config.get(role)) or fields_of(config.get("policy"))
    activation = job.activation(model.get("activation"), "elu", "rsl_rl's default")
    layers = weights.recurrent("rnn.rnn" if is_split else f"memory_{role[0]}.rnn")
    layers += weights.sequential("mlp" if is_split else role, activation)

    normalizer = None
    separate = StateDict(tree.get("obs_norm_state_dict"), job)
    for source, prefix in ((separate, ""), (weights, f"{role}_obs_normalizer."), (weights, "obs_normalizer.")):
        if f"{prefix}_mean" in source:
            normalizer = Normalizer(source.take(f"{prefix}_mean").ravel(), source.take(f"{prefix}_std").ravel() + 0.01)
    wanted = (
        config.get("empirical_normalization")
        or model.get("obs_normalization")
        or model.get(f"{role}_obs_normalization")
    )
    if wanted is True and not normalizer:
        job.require_normalizer("its settings ask for a normaliser, but the file holds none")

    range_names = "distribution.range_scale", "distribution.range_offset"
    squash = [weights.take(name) for name in range_names if name in weights]
    weights.check_rest(_UNNEEDED)
    if not layers or not isinstance(last := layers[-1], Dense):
        raise job.refuse("its actor does not end in a dense layer.")
    if squash or (not any(name in weights for name in _NOISES) and _gives_deviations(last, model, is_split, job)):
        layers[-1] = last = first_outputs(last, len(last.bias) // 2)
    space = None
    if squash:
        scale, offset = (np.broadcast_to(array, last.bias.shape) for array in squash)
        space = BoxHead("tanh", offset - scale, offset + scale)
    if isinstance(limit := config.get("clip_actions"), int | float):
        job.note_clip(limit)
    groups = fields_of(config.get("obs_groups"))
    if isinstance(names := groups.get(role, groups.get("policy")), list | tuple) and len(names) > 1:
        job.assumptions.append(f"The observation is these groups, joined: {', '.join(names)[:200]}.")
    head = "tanh" if squash else "none"
    env_config = fields_of(job.side_file(job.location.parent / "params/env.yaml"))
    period = control_period(fields_of(env_config.get("sim")).get("dt"), env_config.get("decimation"))
    return with_robot(Actor(layers, head, action_space=space, normalizer=normalizer, control_period=period), job)


def _has_models(settings: dict[str, Any]) -> bool:
    return any("activation" in fields_of(settings.get(key)) for key in ("policy", "actor", "student"))


def _gives_deviations(last: Dense, model: dict[str, Any], is_split: bool, job: Conversion) -> bool:
    """Tell whether an actor without a noise parameter gives means and then deviations."""
    distribution = fields_of(model.get("distribution_cfg")).get("class_name")
    if isinstance(distribution, str) and "Heteroscedastic" not in distribution:
        raise job.refuse(f"Longrein cannot express its {distribution[:80]}.")
    if distribution or model.get("state_dependent_std"):
        return True
    if len(last.bias) % 2 or model.get("stochastic") is False or model.get("distribution_cfg", "") is None:
        return False
    if is_split and not job.options.head:
        raise job.refuse(
            "its action distribution is not stored. Put the runner's settings in params/agent.yaml beside it, or give "
            "--head none if the first half of the output is a Gaussian's mean."
        )
    job.assumptions.append("The first half of the output is the action, and the rest its deviation.")
    return True
