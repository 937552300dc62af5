"""Import rl_games, as Isaac Gym and Isaac Lab run it: RUN/nn/NAME.pth, with the settings in RUN."""

from dataclasses import replace
from typing import Any

import numpy as np

from longrein_policy.heads import BoxHead, ChoiceHead, Head
from longrein_policy.importers.activations import activation_layers
from longrein_policy.importers.actor import Actor, first_outputs, input_width, network_sizes
from longrein_policy.importers.conversion import Conversion
from longrein_policy.importers.readers.trees import fields_of
from longrein_policy.importers.state_dicts import StateDict, has_key
from longrein_policy.inputs import Normalizer
from longrein_policy.layers import Activation, Dense, Layer, LayerNorm

TOOL = "rl_games"
_CLIP, _EPSILON = 5.0, 1e-5
_CONFIGS = ("params/agent.yaml", "params/agent.pkl", "config.yaml", "config.yml")
_UNNEEDED = r"a2c_network\.(critic_|c_rnn|c_layer_norm|value|sigma)|(value|reward)_mean_std|running_mean_std\.count"


def recognises(tree: Any) -> bool:
    parts = fields_of(tree)
    is_sac = has_key(parts.get("actor"), r"trunk\.0\.weight") and "critic_target" in parts
    return is_sac or has_key(parts.get("model", parts), r"a2c_network\..*")


def convert(tree: Any, job: Conversion) -> Actor:
    params = job.settings(_CONFIGS, lambda node: "mlp" in fields_of(node.get("network")), folders=2)
    network, config = fields_of(params.get("network")), fields_of(params.get("config"))
    activation = job.activation(fields_of(network.get("mlp")).get("activation"), "elu", "as in most Isaac tasks")
    is_sac = "critic_target" in tree
    weights = StateDict(tree["actor"] if is_sac else tree.get("model", tree), job)
    space: Head | None = None
    if is_sac:
        layers: list[Any] = weights.sequential("trunk", activation)
        layers[-1], head = first_outputs(layers[-1], len(layers[-1].bias) // 2), "tanh"
    elif "a2c_network.mu" in weights:
        layers = [*_body(weights, activation, network, job), weights.dense("a2c_network.mu")]
        continuous = fields_of(fields_of(network.get("space")).get("continuous"))
        layers += activation_layers(str(continuous.get("mu_activation")))
        head, space = _continuous_head(params, network_sizes(layers)[1], job)
    else:
        names = [f"a2c_network.logits.{n}" for n in weights.positions("a2c_network.logits")]
        parts = [weights.dense(name) for name in names or ["a2c_network.logits"]]
        logits = Dense(np.hstack([part.weight for part in parts]), np.hstack([part.bias for part in parts]))
        layers, head = [*_body(weights, activation, network, job), logits], "argmax"
        space = ChoiceHead(tuple(len(part.bias) for part in parts), (len(parts),) if names else ())

    normalizer = None
    # In early versions, and in SAC, the statistics are beside the model.
    for source, prefix in ((weights, "running_mean_std."), (StateDict(tree.get("running_mean_std"), job), "")):
        if f"{prefix}running_mean" in source:
            mean, variance = (source.take(f"{prefix}running_{name}").ravel() for name in ("mean", "var"))
            normalizer = Normalizer(mean, np.sqrt(variance + _EPSILON), _CLIP)
    weights.check_rest(_UNNEEDED)
    if config.get("normalize_input") is True and not normalizer:
        job.require_normalizer("its settings have normalize_input, but the file holds no running_mean_std")
    algo = "sac" if is_sac else "ppo"
    actor = Actor(layers, head, None, space, normalizer, _CLIP, env=config.get("env_name"), algo=algo)
    limit = fields_of(params.get("env")).get("clip_observations")
    if isinstance(limit, int | float) and limit < np.inf:
        return _with_observation_clip(actor, limit, job)
    return actor


def _with_observation_clip(actor: Actor, limit: float, job: Conversion) -> Actor:
    """Clip raw observations before they are normalised, as Isaac Lab's wrapper for rl_games does.

    A policy's normaliser clips only afterwards. So it does this clip alone, and the statistics become a dense layer.
    """
    if job.options.normalizer:
        job.warnings.append(f"Its environment clips raw observations to ±{limit}. Do the same before the policy.")
        return actor
    layers = list(actor.layers)
    if stats := actor.normalizer:
        if (np.abs(stats.mean) + _CLIP * stats.std).max() <= limit:  # The normaliser's own clip is the tighter one.
            return actor
        layers = [Dense(np.diag(1 / stats.std), -stats.mean / stats.std), Activation("clip", _CLIP), *layers]
    width = input_width(layers)
    return replace(actor, layers=layers, normalizer=Normalizer(np.zeros(width), np.ones(width), limit))


def _body(weights: StateDict, activation: list[Layer], network: dict[str, Any], job: Conversion) -> list[Layer]:
    mlp = weights.sequential("a2c_network.actor_mlp", activation, norm_epsilon=_EPSILON)
    if mlp and not isinstance(mlp[-1], LayerNorm):
        mlp += activation
    cell = weights.recurrent("a2c_network.rnn.rnn") or weights.recurrent("a2c_network.a_rnn.rnn")
    norms = (name for name in ("a2c_network.layer_norm", "a2c_network.a_layer_norm") if name in weights)
    cell += [weights.layer_norm(name, _EPSILON) for name in norms]
    if not (cell and mlp):
        return mlp + cell
    settings = fields_of(network.get("rnn"))
    if skips := [name for name in ("concat_input", "concat_output") if settings.get(name)]:
        raise job.refuse(f"its recurrent layer has {' and '.join(skips)}, which Longrein cannot express.")
    if settings:
        return cell + mlp if settings.get("before_mlp") else mlp + cell
    is_after = network_sizes(mlp)[1] == input_width(cell)
    job.assumptions.append(
        f"The recurrent layer comes {'after' if is_after else 'before'} the MLP, as their sizes fit."
    )
    return mlp + cell if is_after else cell + mlp


def _continuous_head(params: dict[str, Any], gives: int, job: Conversion) -> tuple[str, Head | None]:
    if fields_of(params.get("model")).get("name") == "continuous_a2c_tanh":
        return "tanh", None
    if not params:
        assumption = "The mean is clipped to -1..1 and rescaled, as by default. If not, give --head none."
        job.assume(assumption, "head", "action_bounds")
    limit: Any = fields_of(params.get("env")).get("clip_actions")  # Isaac Lab makes this its action space.
    has_limit = isinstance(limit, int | float) and 0 < limit < np.inf
    if fields_of(params.get("config")).get("clip_actions") is False:
        if has_limit:
            job.note_clip(limit)
        return "none", None
    if has_limit:
        return "rescale", BoxHead("rescale", np.full(gives, -limit), np.full(gives, limit))
    return "rescale", None
