"""Translates the settings that Playground has tuned for Brax's PPO into ours, for preset=gpu."""

import math
from typing import Any

from longrein_training.envs.playground import tuned_ppo_config

# Brax's own defaults, for what a task's config leaves out.
_DEFAULTS = {"clipping_epsilon": 0.3, "gae_lambda": 0.95, "max_grad_norm": 1e9, "num_resets_per_eval": 0}
_DEFAULT_NETWORKS = {"policy_hidden_layer_sizes": (32,) * 4, "value_hidden_layer_sizes": (256,) * 5}
_INITIAL_STD = round(math.log(2), 2)  # Brax's deviation is the softplus of an output that starts near 0.


def gpu_preset(env: str) -> dict[str, Any]:
    """Give the settings by dotted key, or none if `env` is not one of Playground's tasks."""
    config = tuned_ppo_config(env)
    return from_brax(config.to_dict()) if config else {}


def from_brax(arguments: dict[str, Any]) -> dict[str, Any]:
    """Translate the arguments of Brax's `ppo.train`, in the form in which Playground keeps them."""
    brax: dict[str, Any] = _DEFAULTS | arguments
    networks = _DEFAULT_NETWORKS | brax.get("network_factory", {})
    # Brax counts `batch_size` in unrolls, and takes as many from each environment as fill all its minibatches.
    rollout = brax["batch_size"] * brax["num_minibatches"] // brax["num_envs"] * brax["unroll_length"]
    settings: dict[str, Any] = {
        "steps": brax["num_timesteps"] // brax["action_repeat"],
        "num_envs": brax["num_envs"],
        "lr": brax["learning_rate"],
        "lr_schedule": "constant",
        "gamma": brax["discounting"],
        "normalize_observations": brax["normalize_observations"],
        "network.hidden": list(networks["policy_hidden_layer_sizes"]),
        "network.critic_hidden": list(networks["value_hidden_layer_sizes"]),
        "network.activation": "swish",
        "ppo.objective": "brax",
        "ppo.normalize_rewards": False,
        "ppo.reward_scale": brax["reward_scaling"],
        "ppo.rollout": rollout,
        "ppo.unroll": brax["unroll_length"],
        "ppo.minibatch": brax["batch_size"] * brax["unroll_length"],
        "ppo.epochs": brax["num_updates_per_batch"],
        "ppo.clip": brax["clipping_epsilon"],
        "ppo.gae_lambda": brax["gae_lambda"],
        "ppo.entropy": brax["entropy_cost"],
        "ppo.max_grad_norm": brax["max_grad_norm"],
        "ppo.initial_std": _INITIAL_STD,
    }
    if restarts := brax["num_resets_per_eval"] * max(brax["num_evals"] - 1, 1):
        # Brax restarts all its environments so often in a run, each time after a whole rollout.
        settings["episode_limit"] = rollout * math.ceil(settings["steps"] / (restarts * rollout * brax["num_envs"]))
    if networks.get("value_obs_key", "state") != "state":
        settings["network.critic_obs"] = [networks["value_obs_key"]]
    return settings
