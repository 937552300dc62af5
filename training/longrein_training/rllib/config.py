"""Our settings as RLlib's config."""

import math
from functools import partial
from typing import Any

import torch
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.sac import SACConfig

from longrein_training.plan import Plan
from longrein_training.rllib.envs import FeatureEnv, module_spaces
from longrein_training.rllib.runner import Runner
from longrein_training.settings.rllib import MAPPED, passed_options, value_of

_ACTIVATIONS = {"gelu": "GELU", "leaky_relu": "LeakyReLU"}  # RLlib takes the others by our names.


def can_use_gpus() -> bool:
    return bool(torch.backends.cuda.is_built())


def make_config(plan: Plan, seed: int) -> Any:
    settings = plan.settings
    options = passed_options(settings)
    activation = _ACTIVATIONS.get(settings.network.activation, settings.network.activation)
    model: dict[str, Any] = {"fcnet_hiddens": settings.network.hidden, "fcnet_activation": activation}
    config = PPOConfig() if settings.algo == "ppo" else SACConfig()
    runners, learners = options.get("num_env_runners", 0), max(options.get("num_learners", 0), 1)
    gpus = settings.resources.gpus if settings.resources.gpus != "auto" and can_use_gpus() else 0
    observations, actions = module_spaces(plan)
    values = {name: value_of(settings, key) for name, key in MAPPED[settings.algo].items()} | {
        "env": partial(FeatureEnv, settings.env, settings.env_kwargs, plan.spec, actions, settings.gamma),
        "observation_space": observations,
        "action_space": actions,
        "normalize_actions": False,  # The policy's own head maps them onto the environment's.
        "env_runner_cls": Runner,
        "num_env_runners": runners,
        "num_envs_per_env_runner": settings.num_envs // max(runners, 1),
        "sample_timeout_s": None,  # A slow simulator is what this engine is for.
        "env_runner_health_probe_timeout_s": 0.1,  # The others sample on while a runner restarts.
        "num_gpus_per_learner": gpus / learners,
    }
    if settings.algo == "ppo":
        model |= {"vf_share_layers": False, "free_log_std": plan.head.kind == "box"}
        minibatches = max(settings.iteration_steps // settings.ppo.minibatch, 1)
        share = max(settings.iteration_steps // learners, 1)
        # RLlib's default clips the critic's loss at 10, which stops its learning wherever returns are large.
        values |= {"vf_clip_param": math.inf, "train_batch_size_per_learner": share}
        values |= {"minibatch_size": max(share // minibatches, 1)}
    else:
        model |= {"fusionnet_hiddens": settings.network.hidden[-1:], "fusionnet_activation": activation}
        values |= dict.fromkeys(("actor_lr", "critic_lr", "alpha_lr"), settings.lr)
    config.rl_module(model_config=model | options.pop("model_config", {}))
    config.update_from_dict(values | options).debugging(seed=seed % 2**31).validate()
    return config
