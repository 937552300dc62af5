"""Import Brax and MuJoCo Playground: Orbax folders, and `brax.io.model` pickles of (normaliser, policy, ...)."""

import re
from typing import Any

import numpy as np

from longrein_policy.importers.actor import Actor, control_period, first_outputs
from longrein_policy.importers.conversion import Conversion
from longrein_policy.importers.readers.trees import fields_of, walk
from longrein_policy.inputs import Input, Normalizer
from longrein_policy.layers import Activation, Dense, Layer, LayerNorm

TOOL = "Brax"
_NOISE = {"Dense_1", "std_param", "std_logparam"}


def recognises(tree: Any) -> bool:
    return bool(_statistics(tree)) and bool(_policy(tree))


def convert(tree: Any, job: Conversion) -> Actor:
    algo, config = _config(job)
    settings, (params, is_alone) = fields_of(config.get("network_factory_kwargs")), _policy(tree)
    is_normal = "MLP_0" in params  # distribution_type: normal
    body = params["MLP_0"] if is_normal else params
    dense = [body[f"hidden_{n}"] for n in range(len(body)) if f"hidden_{n}" in body]
    known = {f"{kind}_{n}" for n in range(len(dense)) for kind in ("hidden", "LayerNorm")}
    rest = set(body) - known
    if is_normal:
        rest |= set(params) - {"MLP_0", "Dense_0"} - _NOISE
    if rest:
        raise job.refuse(f"its policy has parts that Longrein cannot express: {', '.join(sorted(rest))[:200]}.")

    # Only PPO saves a value network, but its older pickles lack one too. SAC is then told by its default sizes.
    hidden = dense if is_normal else dense[:-1]
    looks_like_sac = is_alone and [layer["kernel"].shape[1] for layer in hidden] == [256, 256]
    default, owner = ("relu", "SAC") if algo == "sac" or (not algo and looks_like_sac) else ("swish", "PPO")
    is_unusual = "LayerNorm_0" in body and not algo
    activation = job.activation(
        _function_name(settings.get("activation")),
        None if is_unusual else default,
        f"Brax's default for {owner}" + ("" if algo or not is_alone else " (PPO's is swish and SAC's is relu)"),
        approximate_gelu=True,
    )
    layers: list[Layer] = []
    for n, layer in enumerate(hidden):
        layers += [Dense(layer["kernel"], layer["bias"]), *activation]
        if norm := body.get(f"LayerNorm_{n}"):
            layers.append(LayerNorm(norm["scale"], norm["bias"], 1e-6))
    final = params["Dense_0"] if is_normal else dense[-1]
    last = Dense(final["kernel"], final["bias"])
    actions = len(last.bias) / (1 if is_normal else 2)
    if not actions.is_integer() or config.get("action_size", actions) != actions:
        raise job.refuse(f"its {len(last.bias)} outputs are not a mean and a deviation for each action.")
    layers.append(first_outputs(last, int(actions)))
    if is_normal and (scale := settings.get("mean_clip_scale")) is not None:
        layers += [Activation("softsign"), Dense(scale * np.eye(int(actions)), np.zeros(int(actions)))]
    elif is_normal and not settings:
        job.assumptions.append("The network has no mean_clip_scale.")

    inputs, normalizer = _observation(_statistics(tree), config, len(dense[0]["kernel"]), job)
    head = "none" if is_normal else "tanh"
    env_config = fields_of(job.side_file(job.location.parent / "config.json"))  # Playground writes it there.
    period = control_period(env_config.get("ctrl_dt"), env_config.get("action_repeat", 1))
    return Actor(
        layers, head, inputs, normalizer=normalizer, control_period=period, algo=algo, has_spare_statistics=True
    )


def _statistics(tree: Any) -> dict[str, Any]:
    nodes = (fields_of(node) for _, node in walk(tree))
    return next((node for node in nodes if {"mean", "std", "count"} <= node.keys()), {})


def _policy(tree: Any) -> Any:
    """Return the policy's parameters and whether they are the only network, or None if there is no policy."""
    networks = [(path, fields_of(fields_of(node).get("params"))) for path, node in walk(tree)]
    networks = [(path, params) for path, params in networks if _has_brax_names(params)]
    actors = [params for path, params in networks if not re.search("value|critic|q_|target|optim", "/".join(path))]
    return (actors[0], len(networks) == 1) if actors else None


def _has_brax_names(params: dict[str, Any]) -> bool:
    return "hidden_0" in params or "hidden_0" in fields_of(params.get("MLP_0")) or "VisionMLP_0" in params


def _config(job: Conversion) -> tuple[str | None, dict[str, Any]]:
    for folder in (job.location, *job.folders(1)):
        for algo in ("ppo", "sac", "bc"):
            if (file := folder / f"{algo}_network_config.json").is_file():
                return algo, fields_of(job.side_file(file))
    config = fields_of(job.side_file(job.location / "config.json"))  # Its name in some older versions.
    return None, config if "network_factory_kwargs" in config else {}


def _function_name(value: Any) -> Any:
    """Extract an activation's name. Older configs hold the function's attributes or its repr."""
    value = value.get("__name__", value) if isinstance(value, dict) else value
    if not isinstance(value, str):
        return value
    match = re.search(r"function '?(?:\w+\.)*(\w+)", value.replace("PjitFunction", ""))
    return match[1] if match else value


def _observation(
    stats: dict[str, Any], config: dict[str, Any], width: int, job: Conversion
) -> tuple[tuple[Input, ...] | None, Normalizer | None]:
    mean, std, inputs = stats["mean"], stats["std"], None
    if isinstance(mean, dict):
        key = job.take("obs_key") or fields_of(config.get("network_factory_kwargs")).get("policy_obs_key")
        fitting = [name for name, values in mean.items() if np.shape(values) == (width,)]
        if key is None and ("state" in fitting or len(fitting) == 1):
            key = "state" if "state" in fitting else fitting[0]
            job.assume(f"The policy reads the observation key {key!r}. If not, give --obs-key.", "obs_key")
        if key not in fitting:
            sizes = ", ".join(f"{name} ({np.size(values)})" for name, values in mean.items())
            raise job.refuse(f"the policy reads {width} values. Give --obs-key with their key, of {sizes[:300]}.")
        mean, std, inputs = mean[key], std[key], (Input((width,), (str(key),)),)
    normalizes = config.get("normalize_observations")
    if not isinstance(normalizes, bool) and not job.options.normalizer:
        job.assumptions.append("Observations were normalised in training. If not, give --normalizer none.")
    return inputs, None if normalizes is False else Normalizer(mean, std)
