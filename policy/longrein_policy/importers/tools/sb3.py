"""Import Stable-Baselines3 and sb3-contrib: a zip, or its unpacked folder, of `data` and `policy.pth`."""

import base64
import re
from typing import Any

import numpy as np

from longrein_base.errors import InputError
from longrein_base.storage import Location
from longrein_policy.heads import ChoiceHead
from longrein_policy.importers.actor import Actor, env_in_path
from longrein_policy.importers.conversion import Conversion
from longrein_policy.importers.normalizers import read_normalizer
from longrein_policy.importers.readers.files import START_BYTES
from longrein_policy.importers.readers.pickles import read_pickle
from longrein_policy.importers.readers.trees import Instance, fields_of, kind_of
from longrein_policy.importers.spaces import head_of, inputs_of, space_kind
from longrein_policy.importers.state_dicts import StateDict
from longrein_policy.importers.tools.sb3_images import with_encoders
from longrein_policy.inputs import Input, Normalizer
from longrein_policy.layers import Activation, Dense, Layer

TOOL = "Stable-Baselines3"
_UNNEEDED = (
    r"log_std|value_net|mlp_extractor\.value_net|vf_features_extractor|lstm_critic|critic|sde_features_extractor"
    r"|actor\.(log_std|sde_features_extractor)|actor_target|q_net_target"
)


def recognises(tree: Any) -> bool:
    return fields_of(tree).keys() == {"data", "policy.pth"}


def convert(tree: Any, job: Conversion) -> Actor:
    data, weights = tree["data"], StateDict(tree["policy.pth"], job)
    options, observations, actions = (
        stored_value(data, key) for key in ("policy_kwargs", "observation_space", "action_space")
    )
    options, inputs, space = options or {}, inputs_of(observations, sort_keys=False), head_of(actions)
    _check_standard(data, options, job)
    is_on_policy = "action_net" in weights
    function = options.get("activation_fn") or Instance(f"torch.nn.{'Tanh' if is_on_policy else 'ReLU'}")
    activation = job.activation(kind_of(function) if function.name.startswith("torch.nn.") else function.name)

    layers: list[Layer]
    if is_on_policy:
        algo = "ppo" if "clip_range" in data else None
        layers = weights.recurrent("lstm_actor")
        for part in ("shared_net", "policy_net"):
            layers += weights.sequential(f"mlp_extractor.{part}", activation, ends_activated=True)
        last = weights.dense("action_net")
        layers.append(_as_pairs(last) if space_kind(actions) == "multibinary" else last)
        head = "clip"
        if options.get("squash_output"):
            head = "tanh" if data.get("use_sde") else "rescale"
    elif "actor.log_std" in weights:
        algo, head = "sac", "tanh"
        layers = weights.sequential("actor.latent_pi", activation, ends_activated=True)
        if "actor.mu.0" in weights:  # gSDE
            layers += [weights.dense("actor.mu.0"), Activation("clip", options.get("clip_mean", 2.0))]
        else:
            layers.append(weights.dense("actor.mu"))
    else:  # TD3, DDPG and DQN.
        algo, head = None, "tanh"
        layers = weights.sequential("actor.mu", activation) or weights.sequential("q_net.q_net", activation)
    # The extractor has the third name in older versions, and the fourth in SAC and TD3.
    names = "pi_features_extractor", "q_net.features_extractor", "features_extractor", "actor.features_extractor"
    extractor = next(filter(weights.has_below, names), names[-1])
    scales = options.get("normalize_images", True)
    layers, inputs = with_encoders(layers, inputs, observations, scales, weights, extractor)
    weights.check_rest(f"{_UNNEEDED}|features_extractor" if extractor == "pi_features_extractor" else _UNNEEDED)

    normalizer = None if job.options.normalizer else vec_normalizer(data, is_on_policy, inputs, job)
    head = "argmax" if isinstance(space, ChoiceHead) else head
    return Actor(layers, head, inputs, space, normalizer, 10.0, env=trained_env(job), algo=algo)


def stored_value(data: dict[str, Any], key: str) -> Any:
    value: Any = data.get(key)
    return read_pickle(base64.b64decode(value[":serialized:"])) if ":serialized:" in fields_of(value) else value


def _check_standard(data: dict[str, Any], options: dict[str, Any], job: Conversion) -> None:
    extractor = kind_of(options.get("features_extractor_class"))
    if extractor not in ("", "FlattenExtractor", "CombinedExtractor", "NatureCNN"):
        raise job.refuse(f"Longrein cannot express its features extractor, {extractor}.")
    policy_class = getattr(stored_value(data, "policy_class"), "name", "")
    if policy_class and not policy_class.startswith(("stable_baselines3.", "sb3_contrib.")):
        job.check_custom_class(policy_class)
    if "Maskable" in policy_class and not job.options.head:
        raise job.refuse(
            "it was trained with action masks, so it may choose an action that is not allowed. "
            "Give --head none for the logits, and mask them yourself; or --head argmax if every action is allowed."
        )


def _as_pairs(layer: Dense) -> Dense:
    """Turn each binary action's logit into a choice between an output of zero and that logit."""
    weight, bias = (np.stack([np.zeros_like(x), x], -1).reshape(*x.shape[:-1], -1) for x in (layer.weight, layer.bias))
    return Dense(weight, bias)


def trained_env(job: Conversion) -> str | None:
    """Return the environment id in the model's path, unless the zoo wrapped that environment for training.

    The bare environment would give other observations, or take other actions, so it must not be evaluated unasked.
    """
    zoo = _zoo_settings(job)
    wrappers = [key for key in ("env_wrapper", "vec_env_wrapper", "frame_stack") if zoo.get(key)]
    if wrappers:
        job.warnings.append(f"config.yml sets {' and '.join(wrappers)}. Give --env an environment with the same.")
    return None if wrappers or job.damage else env_in_path(job)


def _side_folders(job: Conversion) -> list[Location]:
    folder = job.location.parent
    return [folder, *(child for child in folder.children() if _belongs(child, job.location))]


def _zoo_settings(job: Conversion) -> dict[str, Any]:
    for folder in _side_folders(job):
        if settings := fields_of(job.side_file(folder / "config.yml")):
            return settings
    return {}


def vec_normalizer(
    data: dict[str, Any], is_on_policy: bool, inputs: tuple[Input, ...], job: Conversion
) -> Normalizer | None:
    """Read the model's VecNormalize file. Refuse a model that needs one and has none."""
    # On-policy models keep a last raw observation only when VecNormalize wraps the environment.
    was_wrapped = is_on_policy and data.get("_last_original_obs") is not None
    files = [file for folder in _side_folders(job) for file in folder.children() if _is_vecnormalize(file)]
    found = _nearest(files, job)
    if found:
        job.assumptions.append(f"{found.name} holds this model's observation statistics. If not, give --normalizer.")
        if is_on_policy and not was_wrapped and data.get("_last_obs") is not None:
            raise job.refuse(
                f"it seems to have been trained without VecNormalize, yet {found.name} lies beside it. "
                "Give --normalizer none, or that file if the statistics are this model's."
            )
        try:
            return read_normalizer(found, inputs, 10.0)
        except InputError as error:
            raise InputError(f"{error} Give --normalizer with the right file, or --normalizer none.") from None
    zoo = _zoo_settings(job)
    only_rewards = re.search(r"norm_obs\W+False", str(zoo.get("normalize")))  # The zoo takes a dict, or its code.
    if (was_wrapped or zoo.get("normalize")) and not only_rewards:
        job.require_normalizer("it was trained with VecNormalize, but vecnormalize.pkl is missing")
    else:
        job.assume("Observations are not normalised, as no vecnormalize.pkl is near. See --normalizer.", "normalizer")
    return None


def _belongs(folder: Location, model: Location) -> bool:
    """Tell whether a subfolder is named for the model, an environment or statistics, and holds no other model."""
    is_named = folder.name in model.name or re.search(r"(?i)-v\d+$|norm|stats", folder.name)
    return bool(is_named) and folder.is_dir() and not any(file.name.endswith(".zip") for file in folder.children())


def _is_vecnormalize(file: Location) -> bool:
    if not re.search(r"(?i)norm|stats|\.(pkl|pickle)$", file.name) or not file.is_file():
        return False
    start = file.read_start(START_BYTES)
    # A damaged file or an LFS pointer of that name must be reported, not passed over.
    return b"VecNormalize" in start[:200] or bool(re.search(r"(?i)vec_?norm.*\.pkl$", file.name))


def _nearest(files: list[Location], job: Conversion) -> Location | None:
    """Choose the file that shares the most words and numbers with the model's name, and names no other step."""

    def words(location: Location) -> set[str]:
        text = location.path.removeprefix(job.location.parent.path)
        return set(re.findall(r"[a-z]+\d*|\d+", text.lower())) - {"zip", "pkl", "vec", "normalize", "vecnormalize"}

    own = words(job.location)
    same_step = [file for file in files if not any(word.isdigit() for word in words(file) - own)]
    scores = [(len(words(file) & own), -len(words(file) - own)) for file in same_step]
    if files and (not scores or scores.count(max(scores)) > 1):
        names = ", ".join(map(str, (same_step or files)[:5]))
        raise job.refuse(f"it is unclear whether its statistics are in {names}. Give --normalizer FILE, or none.")
    return same_step[scores.index(max(scores))] if files else None
