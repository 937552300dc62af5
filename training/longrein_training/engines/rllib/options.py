"""Checks which settings the RLlib engine can honour. It imports no RLlib, so mistakes show before Ray starts."""

from operator import attrgetter
from typing import Any, Literal

from pydantic import TypeAdapter, ValidationError

from longrein_base.errors import InputError, did_you_mean
from longrein_training.settings.fields import NonNegative, Number, Positive, Whole
from longrein_training.settings.schema import Settings

_Schedule = NonNegative | list[tuple[Whole, NonNegative]]
_Resources = dict[str, Positive]
# RLlib's own options that pass through, with their types. The first group decides what a trial occupies.
PLACEMENT: dict[str, Any] = {
    "num_env_runners": Whole,
    "num_learners": Whole,
    "num_cpus_per_env_runner": Positive,
    "num_cpus_per_learner": Positive,
    "num_cpus_for_main_process": Positive,
    "custom_resources_per_env_runner": _Resources,
    "custom_resources_per_learner": _Resources,
    "placement_strategy": Literal["PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD"],
}
_COMMON = PLACEMENT | {
    "gym_env_vectorize_mode": Literal["sync", "async"],
    "sample_timeout_s": Positive,
    "max_num_env_runner_restarts": Whole,
    "restart_failed_sub_environments": bool,
    "env_runner_health_probe_timeout_s": Positive,
    "grad_clip_by": Literal["value", "norm", "global_norm"],
    "torch_compile_learner": bool,
    "torch_compile_learner_dynamo_backend": str,
    "torch_compile_learner_dynamo_mode": str,
    "torch_ddp_kwargs": dict[str, Any],
    "torch_skip_nan_gradients": bool,
    "model_config": dict[str, Any],
}
OPTIONS: dict[str, dict[str, Any]] = {
    "ppo": _COMMON
    | {
        "use_kl_loss": bool,
        "kl_coeff": NonNegative,
        "kl_target": Positive,
        "vf_loss_coeff": NonNegative,
        "vf_clip_param": Positive,
        "shuffle_batch_per_epoch": bool,
    },
    "sac": _COMMON
    | {
        "twin_q": bool,
        "target_entropy": Number | Literal["auto"],
        "target_network_update_freq": Whole,
        "grad_clip": Positive,
        "actor_lr": _Schedule,
        "critic_lr": _Schedule,
        "alpha_lr": _Schedule,
    },
}
# RLlib's options that a setting of ours sets.
MAPPED = {
    "ppo": {
        "gamma": "gamma",
        "lr": "lr",
        "num_epochs": "ppo.epochs",
        "clip_param": "ppo.clip",
        "lambda_": "ppo.gae_lambda",
        "entropy_coeff": "ppo.entropy",
        "grad_clip": "ppo.max_grad_norm",
    },
    "sac": {"gamma": "gamma", "tau": "sac.tau", "initial_alpha": "sac.initial_temperature"},
}
_DERIVED = {
    "lr": "lr",
    "minibatch_size": "ppo.minibatch",
    "train_batch_size": "ppo.rollout' or 'sac.batch",
    "train_batch_size_per_learner": "ppo.rollout' or 'sac.batch",
    "rollout_fragment_length": "ppo.rollout' or 'sac.rollout",
    "num_envs_per_env_runner": "num_envs",
    "num_gpus_per_learner": "resources.gpus",
    "training_intensity": "sac.updates_per_step",
    "replay_buffer_config": "sac.buffer",
    "num_steps_sampled_before_learning_starts": "sac.warmup",
    "observation_filter": "normalize_observations",
    "env_config": "env_kwargs",
    "seed": "seeds",
}
# Longrein's settings that this engine reads, singly or by the section. Giving any other earns a warning.
_READS = {
    *("env", "env_kwargs", "algo", "engine", "preset", "steps", "seeds", "num_envs"),
    *("lr", "lr_schedule", "gamma", "normalize_observations", "network.hidden", "network.activation"),
    *("ppo.rollout", "ppo.minibatch", "ppo.initial_std", "ppo.normalize_rewards", "ppo.target_kl"),
    *MAPPED["ppo"].values(),
    *("sac.rollout", "sac.batch", "sac.updates_per_step", "sac.warmup", "sac.buffer", *MAPPED["sac"].values()),
    *("rllib", "health", "checkpoint", "evaluate", "objective", "track", "resources", "sweep"),
}
# Ignoring one of these settings would train something else than was asked for, so they are refused.
_REFUSED = (
    "init_from",
    "optimizer",
    "stages",
    "domain_randomization",
    "network.critic_hidden",
    "network.layer_norm",
    "network.memory",
    "network.history",
    "network.symmetric",
    "network.actor_obs",
    "network.critic_obs",
    "network.first_features",
    "sac.actor_every",
    "sac.critic",
    "sac.hold_noise",
    "sac.initial_std",
    "sac.n_step",
)


def reads(key: str) -> bool:
    return key in _READS or key.partition(".")[0] in _READS


def value_of(settings: Settings, key: str) -> Any:
    return attrgetter(key)(settings)


def _is_default(settings: Settings, key: str) -> bool:
    path, _, name = key.rpartition(".")
    section = value_of(settings, path) if path else settings
    return bool(getattr(section, name) == type(section).model_fields[name].default)


def passed_options(settings: Settings) -> dict[str, Any]:
    """Give the `rllib` section, with its values in their types."""
    known, options = OPTIONS[settings.algo], {}
    for name, value in settings.rllib.items():
        if ours := (_DERIVED | MAPPED[settings.algo]).get(name):
            raise InputError(f"Longrein sets 'rllib.{name}' itself. Set '{ours}' instead.")
        if name not in known:
            inner = next(iter(value), "") if isinstance(value, dict) else ""  # As in `.env_runners(num_env_runners=)`.
            hint = did_you_mean(f"rllib.{inner or name}", [f"rllib.{key}" for key in known])
            raise InputError(
                f"The RLlib engine cannot honour 'rllib.{name}' with {settings.algo}.{hint or ' See docs/rllib.md.'}"
            )
        try:
            options[name] = TypeAdapter(known[name]).validate_python(value)
        except ValidationError as error:
            raise InputError(f"The setting 'rllib.{name}' cannot be {value!r}: {error.errors()[0]['msg']}.") from None
    return options


def check(settings: Settings) -> None:
    """Refuse the settings that this engine cannot honour."""
    if settings.algo not in OPTIONS:
        raise InputError(f"The RLlib engine has {' and '.join(OPTIONS)}, not {settings.algo}. Use engine=jax.")
    options = passed_options(settings)
    for key in _REFUSED:
        applies = key.rpartition(".")[0] in ("", "network", settings.algo)
        if applies and not _is_default(settings, key):
            raise InputError(f"The RLlib engine cannot honour {key!r}. Leave it out, or use engine=jax.")
    if not settings.network.hidden:
        raise InputError("RLlib's networks need at least one layer in 'network.hidden'.")
    for name in options.get("model_config", ()):
        if not ("_initializer" in name or name.startswith("fusionnet_") or name == "log_std_clip_param"):
            raise InputError(f"The RLlib engine cannot honour 'rllib.model_config.{name}'. 'network' shapes the actor.")
    if settings.num_envs % (options.get("num_env_runners") or 1):
        raise InputError(
            f"The {settings.num_envs} environments of 'num_envs' cannot be shared evenly among "
            f"the {options['num_env_runners']} of 'rllib.num_env_runners'."
        )
    learners = options.get("num_learners", settings.resources.devices)
    if settings.algo == "sac" and learners > 1:
        raise InputError("RLlib's SAC does not share its temperature among learners. Use one learner and one GPU.")
    if settings.resources.devices > max(learners, 1):
        raise InputError("A learner uses one GPU, so 'resources.gpus' cannot exceed 'rllib.num_learners'.")
