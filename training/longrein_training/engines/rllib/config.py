"""Translates our settings into RLlib's config."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from longrein_training.engines.rllib.algorithms import RllibAlgorithm
from longrein_training.engines.rllib.envs import FlatEnv, module_spaces
from longrein_training.engines.rllib.options import MAPPED, passed_options, value_of
from longrein_training.engines.rllib.runner import Runner
from longrein_training.envs.interface import EnvMaker
from longrein_training.envs.kinds import make_env
from longrein_training.trial_spec import TrialSpec

_ACTIVATIONS = {"gelu": "GELU", "leaky_relu": "LeakyReLU"}  # RLlib takes the others by our names.


def can_use_gpus() -> bool:
    return bool(torch.backends.cuda.is_built())


def make_config(trial: TrialSpec, algorithm: RllibAlgorithm, maker: EnvMaker | None = None) -> Any:
    """Build and validate RLlib's config for a trial. The options in `rllib` go on top of ours."""
    settings = trial.settings
    options = passed_options(settings)
    activation = _ACTIVATIONS.get(settings.network.activation, settings.network.activation)
    runners, learners = options.get("num_env_runners", 0), max(options.get("num_learners", 0), 1)
    gpus = settings.resources.gpus if settings.resources.gpus != "auto" and can_use_gpus() else 0
    observations, actions = module_spaces(trial)
    make = partial(make_env, settings.env, settings.env_kwargs, maker=maker)
    config, values, model = algorithm.configure(activation, learners)
    model |= {"fcnet_hiddens": settings.network.hidden, "fcnet_activation": activation}
    values |= {name: value_of(settings, key) for name, key in MAPPED[settings.algo].items()}
    values |= {
        "env": partial(
            FlatEnv, make, replace(trial.env, inputs=trial.obs.actor.groups), actions, settings.health.skip_errors
        ),
        "observation_space": observations,
        "action_space": actions,
        "normalize_actions": False,  # The policy's own head maps them onto the environment's.
        "env_runner_cls": Runner,
        "num_env_runners": runners,
        "num_envs_per_env_runner": settings.num_envs // max(runners, 1),
        "sample_timeout_s": None,  # This engine is for slow simulators.
        "env_runner_health_probe_timeout_s": 0.1,  # The others sample on while a runner restarts.
        "num_gpus_per_learner": gpus / learners,
    }
    config.rl_module(model_config=model | options.pop("model_config", {}))
    config.update_from_dict(values | options).debugging(seed=settings.seeds[0] % 2**31).validate()
    return config
