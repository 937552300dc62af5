"""Exports a Flax actor as a policy."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from longrein_base.arrays import Array
from longrein_policy.layers import Dense
from longrein_policy.policy import Policy
from longrein_training.engines.policy import make_policy
from longrein_training.nn.models import Actor
from longrein_training.nn.modules import Network, Params
from longrein_training.nn.policy_layers import to_policy_layers
from longrein_training.obs.normalizer import ObsNormalizer
from longrein_training.trial_spec import TrialSpec


def export_actor(trial: TrialSpec, actor: Actor[Any], params: Params, normalizer: ObsNormalizer) -> Policy:
    """Make the policy, without the outputs that the head does not take, such as SAC's log standard deviations."""
    params = jax.device_get(params)
    layers, outputs, is_read = (
        list(to_policy_layers(actor.network, params)),
        trial.head.width,
        trial.obs.is_read_by_actor,
    )
    if isinstance(last := layers[-1], Dense):
        layers[-1] = Dense(last.weight[:, :outputs], last.bias[:outputs])
    if isinstance(first := layers[0], Dense):  # With `network.first_features`, the policy takes the rest with weight 0.
        weight = np.zeros((len(is_read), len(first.bias)))
        weight[is_read] = first.weight
        layers[0] = replace(first, weight=weight)

    def forward(features: Array) -> Array:
        # A GPU's default precision is too coarse for a CPU to reproduce.
        with jax.default_matmul_precision("highest"):
            return np.asarray(_run_episode(actor.network, params, features[:, is_read]))

    return make_policy(trial, normalizer, layers, forward)


@jax.jit(static_argnums=0)
def _run_episode(network: Network, params: Params, features: jax.Array) -> jax.Array:
    dist_params, _ = network.apply({"params": params}, features)
    return dist_params
