"""RLlib: an algorithm's checkpoint folder, or one policy's or module's folder, from either API stack."""

import json
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from longrein_policy.heads import BoxHead, Head
from longrein_policy.importers.actor import Actor, first_outputs, input_width
from longrein_policy.importers.conversion import Conversion
from longrein_policy.importers.normalizers import Moments, joined
from longrein_policy.importers.readers.files import read_file
from longrein_policy.importers.readers.trees import Instance, fields_of, kind_of, walk
from longrein_policy.importers.spaces import head_of, inputs_of, space_kind, stored_array
from longrein_policy.importers.state_dicts import StateDict
from longrein_policy.inputs import Input, Normalizer
from longrein_policy.layers import Activation, Dense, Layer
from longrein_policy.storage import Location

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
    custom += [key for key in ("_use_beta_distribution",) if saved.config.get(key)]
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
    inputs = inputs_of(saved.observations, sort_keys=True)
    if sum(spec.width for spec in inputs) != input_width([*layers, last]):
        raise job.refuse("its observation space does not fit its network, so a custom step lies between them.")
    return Actor(
        [*layers, last, *squash],
        head,
        inputs,
        space,
        None if job.facts.normalizer else _normalizer(saved, inputs, job),
        env=saved.config.get("env") if (env_kwargs := _env_kwargs(saved.config)) is not None else None,
        env_kwargs=env_kwargs or {},
        algo="sac" if is_sac else "ppo" if "kl_target" in saved.config else None,
    )


def _state_file(folder: Location, owner: str) -> Location | None:
    files = (file for file in folder.children() if MARKER.fullmatch(file.name) and file.name.startswith(owner))
    return next(files, None)


def _algorithm_folder(job: Conversion) -> Location | None:
    return next((place for place in (job.location, *job.folders(4)) if _state_file(place, "algorithm")), None)


def _choose_policy(job: Conversion) -> Location:
    here = job.location
    for folder in (here / "learner_group/learner/rl_module", here / "policies", here):
        if found := [
            child for child in folder.children() if _state_file(child, "module") or _state_file(child, "policy")
        ]:
            return found[job.choose({child.name: "" for child in found})]
    if not (_state_file(here, "module") or _state_file(here, "policy")):
        raise job.refuse("it has neither policies/ nor learner_group/learner/rl_module/. Copy the whole folder.")
    return here


def _arguments(folder: Location) -> tuple[Any, list[Any], dict[str, Any]]:
    """The class that was saved in the folder, and its positional and named arguments."""
    saved = read_file(folder / "class_and_ctor_args.pkl")
    args, kwargs = saved["ctor_args_and_kwargs"]
    return saved["class"], list(args), kwargs


def _read_module(folder: Location, job: Conversion) -> _Saved:
    cls, args, kwargs = _arguments(folder)
    if not cls.name.startswith("ray.rllib.algorithms."):
        raise job.refuse(f"its module is the custom class {kind_of(cls)}, whose code cannot be converted.")
    facts = fields_of(args[0]) if args else fields_of(kwargs.get("config")) or kwargs  # Older: one RLModuleConfig.
    if (catalog := facts.get("catalog_class")) and not catalog.name.startswith("ray.rllib.algorithms."):
        raise job.refuse(f"its module is built by the custom catalog {kind_of(catalog)}.")
    observations, config, connectors, filters = facts["observation_space"], {}, [], []
    if root := _algorithm_folder(job):
        _, args, kwargs = _arguments(root)
        config = fields_of(args[0] if args else kwargs["config"])
    if root and (root / "env_runner").is_dir():
        for side in ("module_to_env", "env_to_module"):
            pipeline = root / f"env_runner/{side}_connector"
            _, args, kwargs = _arguments(pipeline)
            connectors += [
                kind_of(part[0] if isinstance(part, tuple | list) else part) for part in kwargs["connectors"]
            ]
        is_multi_agent = "AgentToModuleMapping" in connectors
        if args and args[0] is not None and not is_multi_agent:
            observations = args[0]  # The environment's own space, before it is flattened.
        if "MeanStdFilter" in connectors:
            files = [file for file in (pipeline / "MeanStdFilter").children() if file.name.startswith("state.")]
            by_agent = read_file(files[0] if files else pipeline / "MeanStdFilter/state.pkl")
            own = [by_agent[folder.name]] if folder.name in by_agent else list(by_agent.values())
            filters = own * connectors.count("MeanStdFilter")
    elif not job.facts.normalizer:
        job.warnings.append("env_runner/ is missing, so any observation filter is too. Give the whole checkpoint.")
    model = fields_of(facts.get("model_config") or facts.get("model_config_dict"))
    weights = read_file(_state_file(folder, "module") or folder)
    return _Saved(weights, config, model, observations, facts["action_space"], connectors, filters)


def _read_policy(folder: Location, job: Conversion) -> _Saved:
    state = read_file(_state_file(folder, "policy") or folder)
    spec = state["policy_spec"]
    config = fields_of(spec["config"])
    model = {**fields_of(config.get("model")), **fields_of(config.get("policy_model_config"))}
    steps = [step for pipeline in fields_of(state.get("connector_configs")).values() for step in pipeline[1]]
    filters = [settings for name, settings in steps if "MeanStd" in name]
    root = _algorithm_folder(job)
    if not filters and root and config.get("observation_filter", "NoFilter") != "NoFilter":
        # Before connectors, the rollout worker kept the filters.
        worker = fields_of(read_file(_state_file(root, "algorithm") or root)).get("worker")
        stored = fields_of(fields_of(worker).get("filters")).get(folder.name)
        filters = [fields_of(stored)] if "MeanStd" in kind_of(stored) else []
    observations = spec["observation_space"].get("original_space", spec["observation_space"])["space"]
    names = [name for name, _ in steps]
    return _Saved(state["weights"], config, model, observations, spec["action_space"]["space"], names, filters)


def _torch_names(weights: Any, job: Conversion) -> dict[str, Any]:
    """TensorFlow's POLICY/fc_1/kernel, as the torch model of the same shape would name it."""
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
    """The new stack, which stores only the settings that differ from its defaults."""
    activation = job.activation(_activation_name(saved.model.get("fcnet_activation", "tanh")))
    layers: list[Layer] = []
    is_sac = bool(weights.positions("pi_encoder.net.mlp"))
    for encoder in ("pi_encoder", "encoder.actor_encoder", "encoder.encoder"):
        for mlp in (f"{encoder}.net.mlp", f"{encoder}.tokenizer.net.mlp"):
            layers += weights.sequential(mlp, activation, ends_activated=True, norm_epsilon=1e-3)
        layers += weights.recurrent(f"{encoder}.lstm")
    if not job.facts.activation and len(weights.positions("pi.net.mlp")) > 1:
        activation = job.activation(_activation_name(saved.model.get("head_fcnet_activation", "relu")))
    layers += weights.sequential("pi.net.mlp", activation, norm_epsilon=1e-3)
    weights.check_rest(r"encoder\.critic_encoder|vf\.|qf|target_|_old_|pi\.log_std")
    return layers, is_sac


def _model_layers(weights: StateDict, saved: _Saved, job: Conversion) -> tuple[list[Layer], bool]:
    """The old stack."""
    is_sac = "action_model._logits._model.0" in weights
    prefix = "action_model." if is_sac else ""
    key = "fcnet_activation" if saved.model.get("fcnet_hiddens", True) else "post_fcnet_activation"
    activation = job.activation(_activation_name(saved.model.get(key, "relu" if is_sac else "tanh")))
    layers: list[Layer] = []
    for n in weights.positions(f"{prefix}_hidden_layers", r"_model\.0\."):
        layers += [weights.dense(f"{prefix}_hidden_layers.{n}._model.0"), *activation]
    memory = weights.recurrent("lstm")
    output = "_logits_branch._model.0" if memory else f"{prefix}_logits._model.0"
    last = [weights.dense(output)] if output in weights else []
    weights.check_rest(
        r"(action_model\.)?(_value_branch|_append_free_log_std)|(twin_)?q_net|log_alpha|target_entropy"
        r"|[^/]+/(fc_value|value_out|log_std)"
    )
    if not last:
        raise job.refuse("its model has no output layer of the standard kind.")
    return [*layers, *memory, *last], is_sac


def _head(
    space: Head, config: dict[str, Any], is_sac: bool, is_module: bool, job: Conversion
) -> tuple[str, list[Layer]]:
    if not isinstance(space, BoxHead):
        return "argmax", []
    if not config:
        job.assumptions.append("Actions are scaled to their bounds, as RLlib's normalize_actions does by default.")
    normalizes = config.get("normalize_actions", True)
    if normalizes and np.isfinite([space.low, space.high]).all():
        return "tanh" if is_sac else "rescale", []
    squash: list[Layer] = [Activation("tanh")] if is_sac and (is_module or normalizes) else []
    return "clip" if config.get("clip_actions") and not normalizes else "none", squash


def _normalizer(saved: _Saved, inputs: tuple[Input, ...], job: Conversion) -> Normalizer | None:
    if len(saved.filters) > 1:
        raise job.refuse("it has several observation filters. Give this policy's statistics with --normalizer.")
    facts = saved.filters[0] if saved.filters else {}
    nodes = (fields_of(node) for _, node in walk(facts.get("running_stats")))
    stats = [node for node in nodes if "num_pushes" in node]
    if not any(node["num_pushes"] > 1 for node in stats):
        if facts or saved.config.get("observation_filter", "NoFilter") != "NoFilter":
            job.warnings.append(
                "Its observation filter has no statistics, so actions are probably wrong. See --normalizer."
            )
        return None

    def moments(node: dict[str, Any]) -> Moments:
        mean = stored_array(node["mean_array"]).ravel()
        squares = stored_array(node.get("sum_sq_diff_array", node.get("std_array"))).ravel()
        std = np.sqrt(np.maximum(squares, 0) / (node["num_pushes"] - 1)) + 1e-6
        centres, scales = (
            facts.get("de_mean_to_zero", facts.get("demean")),
            facts.get("de_std_to_one", facts.get("destd")),
        )
        return mean if centres else np.zeros_like(mean), std if scales else np.ones_like(std)

    clip = facts.get("clip_by_value", facts.get("clip")) or None
    if len(stats) == 1:
        return Normalizer(*moments(stats[0]), clip)
    parts = [None if spec.categories else moments(node) for node, spec in zip(stats, inputs, strict=True)]
    return joined(parts, inputs, clip)


def _env_kwargs(config: dict[str, Any]) -> dict[str, Any] | None:
    """None if they are not plain data, and so cannot be kept."""
    try:
        return json.loads(json.dumps(fields_of(config.get("env_config")), allow_nan=False))
    except (TypeError, ValueError):
        return None
