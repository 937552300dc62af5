"""An RLlib module as a policy, with probe actions that come from the torch module."""

from collections.abc import Mapping
from typing import Any

import torch
from ray.rllib.core.columns import Columns

from longrein_policy.inputs import Normalizer, encode
from longrein_policy.layers import Activation, Array, Dense, Layer
from longrein_policy.policy import Policy
from longrein_training.plan import Plan


def module_policy(plan: Plan, module: Any, normalizer: Normalizer) -> Policy:
    encoder = module.pi_encoder if plan.settings.algo == "sac" else module.encoder.actor_encoder
    *hidden, last = (part for part in (*encoder.modules(), *module.pi.modules()) if isinstance(part, torch.nn.Linear))
    layers: list[Layer] = []
    for linear in hidden:
        layers += [_dense(linear, linear.out_features), Activation(plan.settings.network.activation)]

    def actions(observations: Mapping[str, Array]) -> Array:
        """From the raw output: RLlib's own deterministic action for SAC skips the tanh."""
        seen = torch.as_tensor(normalizer(encode(plan.actor_inputs, observations)))
        output = module.forward_inference({Columns.OBS: seen})[Columns.ACTION_DIST_INPUTS]
        return plan.head(output[:, : plan.head.width].detach().numpy())

    return plan.policy(normalizer, (*layers, _dense(last, plan.head.width)), actions)


def _dense(linear: Any, outputs: int) -> Dense:
    """Any further outputs are log deviations."""
    return Dense(linear.weight.detach().numpy()[:outputs].T.copy(), linear.bias.detach().numpy()[:outputs].copy())
