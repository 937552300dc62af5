"""Every use that the engine makes of RLlib's private or unstable parts. Check these when Ray is upgraded."""

from typing import Any

import torch
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.env.env_runner_group import EnvRunnerGroup


def open_runners(config: Any) -> Any:
    """Start the env runners without an `Algorithm`, which would own the loop and the statistics."""
    return EnvRunnerGroup(config=config)


def coefficients(learner: Any) -> dict[str, torch.Tensor]:
    """Give SAC's temperature or PPO's KL coefficient, which a learner's own `get_state` leaves out."""
    if hasattr(learner, "curr_log_alpha"):
        return {"log_temperature": learner.curr_log_alpha[DEFAULT_MODULE_ID]}
    return {"kl_coefficient": learner.curr_kl_coeffs_per_module[DEFAULT_MODULE_ID]}


def actor_layers(module: Any) -> list[torch.nn.Linear]:
    """List the linear layers of the actor in SAC's or PPO's default module, from its input to its output."""
    encoder = module.pi_encoder if hasattr(module, "pi_encoder") else module.encoder.actor_encoder
    return [part for part in (*encoder.modules(), *module.pi.modules()) if isinstance(part, torch.nn.Linear)]


def log_std(module: Any) -> torch.Tensor | None:
    """Give the parameter for the noise of PPO's continuous actions, or None if they are discrete."""
    return getattr(module.pi, "log_std", None)
