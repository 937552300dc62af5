"""Import RLlib: an algorithm's checkpoint folder, or one policy's or module's folder, from either API stack."""

import json
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from longrein_base.storage import Location
from longrein_policy.heads import BoxHead, Head
from longrein_policy.importers.actor import Actor, first_outputs, input_width
from longrein_policy.importers.conversion import Conversion
from longrein_policy.importers.readers.files import read_file
from longrein_policy.importers.readers.trees import Instance, fields_of, kind_of, walk
from longrein_policy.importers.spaces import head_of, inputs_of, space_kind, stored_array
from longrein_policy.importers.state_dicts import StateDict, has_key
from longrein_policy.inputs import Normalizer
from longrein_policy.layers import Activation, Dense, Layer

TOOL = "RLlib"
FOLDER = Instance("RLlib checkpoint folder")  # Its content is many files, which `convert` reads.
MARKER = re.compile(r"rllib_checkpoint\.json|(algorithm|policy|module)_state\.(pkl|pt|msgpa?ck)")
# Connectors that only move data about, or that are converted here.
_KNOWN_CONNECTORS = re.compile(
    r"Add(Observations|States|TimeDim)\w+|(Un)?Batch\w+Items|NumpyToTensor|TensorToNumpy|(AgentToModule|ModuleToAgent)\w+"
    r"|GetActions|RemoveSingleTs\w+|ListifyData\w+|NormalizeAndClipActions|FlattenObservations|MeanStdFilter"
    r"|(ObsPreprocessor|StateBuffer|ViewRequirementAgent|ClipRewardAgent|\w*MeanStdObservationFilterAgent)Connector"
    r"|(ConvertToNumpy|NormalizeActions|ClipActions|ImmutableActions)Connector"
)


@dataclass(frozen=True)
class _Saved:
    weights: Any
    config: dict[str, Any]  # The algorithm's; empty for a lone module.
    model: dict[str, Any]
    observations: Any
    actions: Any
    connectors: list[str]
    filters: list[dict[str, Any]]


def recognises(tree: Any) -> bool:
    return tree is FOLDER or isinstance(fields_of(tree).get("worker"), bytes)


def convert(tree: Any, job: Conversion) -> Actor:
    if tree is not FOLDER:
        raise job.refuse("it has the single-file format of Ray 2.0 and earlier. Restore and save it with a later Ray.")
    folder = _choose_policy(job)
    saved = _read_policy(folder, job) if _state_file(folder, "policy") else _read_module(folder, job)
    custom = [name[:80] for name in saved.connectors if not _KNOWN_CONNECTORS.fullmatch(name)]
    custom += [key for key in ("custom_model", "custom_action_dist", "custom_preprocessor") if saved.model.get(key)]
    if saved.config.get("_use_beta_distribution"):
        custom.append("_use_beta_distribution")
    if saved.model.get("use_lstm"):
        custom += [key for key in ("lstm_use_prev_action", "lstm_use_prev_reward") if saved.model.get(key)]
    if custom:
        raise job.refuse(f"it uses {', '.join(custom[:5])}, which Longrein cannot express.")
    if space_kind(saved.actions) == "multibinary":
        raise job.refuse("Longrein cannot express RLlib's binary actions.")

    weights, space = StateDict(_torch_names(saved.weights, job), job), head_of(saved.actions)
    is_module = bool(weights.positions("pi.net.mlp"))
    layers, is_sac = (_module_layers if is_module else _model_layers)(weights, saved, job)
    last = layers.pop()
    if isinstance(space, BoxHead) and isinstance(last, Dense) and len(last.bias) == 2 * space.width:
        last = first_outputs(last, space.width)
    head, squash = _head(space, saved.config, is_sac, is_module, job)
    inputs = inputs_of(saved.observations, sort_keys=is_module)
    if inputs != inputs_of(saved.observations, sort_keys=True):
        job.assumptions.append("The environment gave OrderedDicts, whose keys the old API stack does not sort.")
    if sum(spec.width for spec in inputs) != input_width([*layers, last]):
        raise job.refuse("its observation space does not fit its network, so a custom step lies between them.")
    env_kwargs = _env_kwargs(saved.config)
    algo = "ppo" if "kl_target" in saved.config else None
    return Actor(
        [*layers, last, *squash],
        head,
        inputs,
        space,
        None if job.options.normalizer else _normalizer(saved, job),
        env=None if env_kwargs is None else saved.config.get("env"),
        env_kwargs=env_kwargs or {},
        algo="sac" if is_sac else algo,
    )


def _state_file(folder: Location, owner: str) -> Location | None:
    files = (file for file in folder.children() if MARKER.fullmatch(file.name) and file.name.startswith(owner))
    return next(files, None)


def _algorithm_folder(job: Conversion) -> Location | None:
    places = (job.location, *job.folders(4))
    return next((x for x in places if (x / "learner_group").is_dir() or (x / "algorithm_state.pkl").is_file()), None)


def _choose_policy(job: Conversion) -> Location:
    here = job.location
    for folder in (here / "learner_group/learner/rl_module", here / "policies", here):
        found = [child for child in folder.children() if _state_file(child, "module") or _state_file(child, "policy")]
        if found:
            return found[job.choose({child.name: "" for child in found})]
    if not (_state_file(here, "module") or _state_file(here, "policy")):
        raise job.refuse("it has neither policies/ nor learner_group/learner/rl_module/. Copy the whole folder.")
    return here


def _arguments(folder: Location) -> tuple[Any, list[Any], dict[str, Any]]:
    """Read the class that was saved in the folder, and its positional and named arguments. All may be empty."""
    if not (file := folder / "class_and_ctor_args.pkl").is_file():
        return None, [], {}
    saved = read_file(file)
    args, kwargs = saved["ctor_args_and_kwargs"]
    return saved.get("class"), list(args), kwargs


def _is_custom(cls: Any) -> bool:
    return isinstance(cls, Instance) and not cls.name.startswith("ray.rllib.algorithms.")


def _read_module(folder: Location, job: Conversion) -> _Saved:
    cls, args, kwargs = _arguments(folder)
    # Older versions pass one RLModuleConfig, by position or by name.
    attributes = fields_of(args[0]) if args else fields_of(kwargs.get("config")) or kwargs
    if not attributes:
        raise job.refuse(f"{folder.name}/class_and_ctor_args.pkl, which holds the spaces, is missing.")
    if _is_custom(catalog := attributes.get("catalog_class")):
        raise job.refuse(f"its network and action distribution come from the custom catalog {kind_of(catalog)}.")
    if _is_custom(cls):
        job.check_custom_class(kind_of(cls))
    root = _algorithm_folder(job) or folder
    _, args, kwargs = _arguments(root) if root != folder else (None, [], {})
    config = fields_of(args[0] if args else kwargs.get("config"))
    has_connectors = config.get("_env_to_module_connector") or config.get("env_to_module_connector")
    if not (root / "env_runner").is_dir() and (has_connectors or not config):
        job.require_normalizer("env_runner/ is missing, which holds its connectors and any observation filter")

    pipeline = root / "env_runner/env_to_module_connector"
    _, spaces, kwargs = _arguments(pipeline)
    steps = [
        *kwargs.get("connectors", ()),
        *_arguments(pipeline.parent / "module_to_env_connector")[2].get("connectors", ()),
    ]
    connectors = [kind_of(step[0] if isinstance(step, tuple | list) else step) for step in steps]
    # The pipeline has the environment's own space, before flattening. With several agents it has all their spaces.
    has_space = spaces and spaces[0] is not None and "AgentToModuleMapping" not in connectors
    observations = spaces[0] if has_space else attributes["observation_space"]
    filters: list[dict[str, Any]] = []
    for place in (child for child in pipeline.children() if "MeanStdFilter" in child.name):
        by_agent = read_file(place / ("state.msgpack" if (place / "state.msgpack").is_file() else "state.pkl"))
        filters += [by_agent[folder.name]] if folder.name in by_agent else by_agent.values()
    if connectors.count("MeanStdFilter") > len(filters) and not job.options.normalizer:
        raise job.refuse("the state of its MeanStdFilter is missing. Copy the whole folder, or give --normalizer.")
    model = fields_of(attributes.get("model_config") or attributes.get("model_config_dict"))
    weights = read_file(_state_file(folder, "module") or folder)
    return _Saved(weights, config, model, observations, attributes["action_space"], connectors, filters)


def _read_policy(folder: Location, job: Conversion) -> _Saved:
    state = read_file(_state_file(folder, "policy") or folder)
    spec = state["policy_spec"]
    config = fields_of(spec["config"])
    # SAC's actor has settings of its own, and so did modules when they were still saved inside a policy.
    model = dict(fields_of(config.get("model")))
    is_module = has_key(state["weights"], r"pi\..*")
    for key in ("policy_model_config", "_model_config_dict") if is_module else ("policy_model_config",):
        model |= {name: value for name, value in fields_of(config.get(key)).items() if value or "custom" not in name}
    steps = [step for pipeline in fields_of(state.get("connector_configs")).values() for step in pipeline[1]]
    filters = [settings for name, settings in steps if "MeanStd" in name]
    root = _algorithm_folder(job)
    if not filters and root and config.get("observation_filter", "NoFilter") != "NoFilter":
        # Before connectors, the rollout worker kept the filters.
        worker = fields_of(read_file(root / "algorithm_state.pkl")).get("worker")
        stored = fields_of(fields_of(worker).get("filters")).get(folder.name)
        filters = [fields_of(stored)] if "MeanStd" in kind_of(stored) else []
    observations = spec["observation_space"].get("original_space", spec["observation_space"])["space"]
    names = [name for name, _ in steps]
    return _Saved(state["weights"], config, model, observations, spec["action_space"]["space"], names, filters)


def _torch_names(weights: Any, job: Conversion) -> dict[str, Any]:
    """Rename TensorFlow's weights, such as POLICY/fc_1/kernel, as the torch model of the same shape names them."""
    if not isinstance(weights, dict):
        raise job.refuse("its weights have no names, as eager TensorFlow saves them.")
    renamed = {}
    for name, array in weights.items():
        if match := re.fullmatch(r"[^/]+/fc_(\d+|out)/(kernel|bias)", name):
            layer = "_logits" if match[1] == "out" else f"_hidden_layers.{int(match[1]) - 1}"
            name, array = f"{layer}._model.0.{match[2].replace('kernel', 'weight')}", array.T
        renamed[name] = array
    return renamed


def _activation_name(value: Any) -> Any:
    return kind_of(value) if isinstance(value, Instance) and value.name.startswith("torch.") else value or "linear"


def _module_layers(weights: StateDict, saved: _Saved, job: Conversion) -> tuple[list[Layer], bool]:
    """Return the new API stack's layers, and whether they are SAC's. It stores only settings that are not defaults."""
    activation = job.activation(_activation_name(saved.model.get("fcnet_activation", "tanh")))
    layers: list[Layer] = []
    is_sac = bool(weights.positions("pi_encoder.net.mlp"))
    for encoder in ("pi_encoder", "encoder.actor_encoder", "encoder.encoder"):
        for mlp in (f"{encoder}.net.mlp", f"{encoder}.tokenizer.net.mlp"):
            layers += weights.sequential(mlp, activation, ends_activated=True, norm_epsilon=1e-3)
        layers += weights.recurrent(f"{encoder}.lstm")
    if not job.options.activation and len(weights.positions("pi.net.mlp")) > 1:
        name = saved.model.get("head_fcnet_activation", saved.model.get("post_fcnet_activation", "relu"))
        activation = job.activation(_activation_name(name))
    layers += weights.sequential("pi.net.mlp", activation, norm_epsilon=1e-3)
    weights.check_rest(r"encoder\.critic_encoder|vf\.|qf|target_|_old_|pi\.log_std")
    return layers, is_sac


def _model_layers(weights: StateDict, saved: _Saved, job: Conversion) -> tuple[list[Layer], bool]:
    """Return the old API stack's layers, and whether they are SAC's."""
    is_sac = "action_model._logits._model.0" in weights
    prefix = "action_model." if is_sac else ""
    key = "fcnet_activation" if saved.model.get("fcnet_hiddens", True) else "post_fcnet_activation"
    activation = job.activation(_activation_name(saved.model.get(key, "relu" if is_sac else "tanh")))
    layers: list[Layer] = []
    for n in weights.positions(f"{prefix}_hidden_layers", r"_model\.0\."):
        layers += [weights.dense(f"{prefix}_hidden_layers.{n}._model.0"), *activation]
    recurrent = weights.recurrent("lstm")
    output = "_logits_branch._model.0" if recurrent else f"{prefix}_logits._model.0"
    last = weights.dense(output) if output in weights else None
    weights.check_rest(
        r"(action_model\.)?(_value_branch|_append_free_log_std)|(twin_)?q_net|log_alpha|target_entropy"
        r"|[^/]+/(fc_value|value_out|log_std)"
    )
    if not last:
        raise job.refuse("its model has no output layer of the standard kind.")
    return [*layers, *recurrent, last], is_sac


def _head(
    space: Head, config: dict[str, Any], is_sac: bool, is_module: bool, job: Conversion
) -> tuple[str, list[Layer]]:
    """Return the kind of head, and any squash that must be a layer because there are no bounds to scale to."""
    if not isinstance(space, BoxHead):
        return "argmax", []
    if not config:
        job.assumptions.append("Actions are scaled to their bounds, as RLlib's normalize_actions does by default.")
    normalizes = config.get("normalize_actions", True)
    if normalizes and np.isfinite([space.low, space.high]).all():
        return "tanh" if is_sac else "rescale", []
    squash: list[Layer] = [Activation("tanh")] if is_sac and (is_module or normalizes) else []
    return "clip" if config.get("clip_actions") and not normalizes else "none", squash


def _normalizer(saved: _Saved, job: Conversion) -> Normalizer | None:
    nodes = (fields_of(node) for attributes in saved.filters for _, node in walk(attributes.get("running_stats")))
    stats = [node for node in nodes if "num_pushes" in node]
    if len(stats) > 1:
        raise job.refuse("it has several observation filters. Give this policy's statistics with --normalizer.")
    if not stats or stats[0]["num_pushes"] < 2:
        if saved.filters or saved.config.get("observation_filter", "NoFilter") != "NoFilter":
            job.require_normalizer("its observation filter is empty")
        return None
    attributes = {**saved.filters[0], **stats[0]}  # Each of these names has a newer and an older form.
    mean = stored_array(attributes["mean_array"]).ravel()
    squares = stored_array(attributes.get("sum_sq_diff_array", attributes.get("std_array"))).ravel()
    std = np.sqrt(np.maximum(squares, 0) / (attributes["num_pushes"] - 1)) + 1e-6
    return Normalizer(
        mean if attributes.get("de_mean_to_zero", attributes.get("demean", True)) else np.zeros_like(mean),
        std if attributes.get("de_std_to_one", attributes.get("destd", True)) else np.ones_like(std),
        attributes.get("clip_by_value", attributes.get("clip")) or None,
    )


def _env_kwargs(config: dict[str, Any]) -> dict[str, Any] | None:
    """Return the environment's arguments, or None if they are not plain data and so cannot be kept."""
    try:
        return json.loads(json.dumps(fields_of(config.get("env_config")), allow_nan=False))
    except (TypeError, ValueError):
        return None
