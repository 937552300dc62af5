"""Exports an RLlib module as a policy, with probe actions that come from the torch module."""

from typing import Any

import torch
from ray.rllib.core.columns import Columns

from longrein_base.arrays import Array
from longrein_policy.layers import Activation, Dense, Layer
from longrein_policy.policy import Policy
from longrein_training.engines.policy import make_policy
from longrein_training.engines.rllib.private import actor_layers
from longrein_training.obs.normalizer import ObsNormalizer
from longrein_training.trial_spec import TrialSpec


def module_policy(trial: TrialSpec, module: Any, normalizer: ObsNormalizer) -> Policy:
    *hidden, last = actor_layers(module)
    layers: list[Layer] = []
    for linear in hidden:
        layers += [_dense(linear, linear.out_features), Activation(trial.settings.network.activation)]

    def forward(norm_obs: Array) -> Array:
        """Give the raw output, since RLlib's own deterministic action for SAC skips the tanh."""
        output = module.forward_inference({Columns.OBS: torch.as_tensor(norm_obs)})
        return output[Columns.ACTION_DIST_INPUTS].detach().numpy()

    return make_policy(trial, normalizer, [*layers, _dense(last, trial.head.width)], forward)


def _dense(linear: Any, outputs: int) -> Dense:
    """Convert a linear layer's first `outputs`. Any further ones are log deviations."""
    return Dense(linear.weight.detach().numpy()[:outputs].T.copy(), linear.bias.detach().numpy()[:outputs].copy())
