"""An actor as a policy, with probe actions that come from the Flax network."""

from dataclasses import replace

import jax
import numpy as np

from longrein_base.arrays import Array
from longrein_policy.layers import Dense
from longrein_policy.policy import Policy
from longrein_training.nn.modules import Network, Params
from longrein_training.nn.normalizers import ObsNormalizer, RunningMeanStd
from longrein_training.nn.policy_layers import to_policy_layers
from longrein_training.obs.ignored_inputs import ignoring, is_ignored
from longrein_training.trial_spec import TrialSpec


def export_policy(
    trial: TrialSpec, actor: Network, params: Params, obs_normalizer: ObsNormalizer, obs_rms: RunningMeanStd
) -> Policy:
    """Outputs beyond those that the head takes, such as SAC's log standard deviations, are left out."""
    params = jax.device_get(params)
    layers, outputs = list(to_policy_layers(actor, params)), trial.head.width
    normalizer = obs_normalizer.for_policy(obs_rms, trial.policy_columns)
    is_used = np.repeat(np.isin(trial.policy_columns, trial.actor_columns), trial.layout.features[trial.policy_columns])
    if isinstance(last := layers[-1], Dense):
        layers[-1] = Dense(last.weight[:, :outputs], last.bias[:outputs])
    if isinstance(first := layers[0], Dense):  # With `network.first_features`, the policy takes the rest with weight 0.
        weight = np.zeros((len(is_used), len(first.bias)))
        weight[is_used] = first.weight
        layers[0] = replace(first, weight=weight)
    # The weights of an input that never varied are still random.
    is_constant = obs_normalizer.is_constant(obs_rms, trial.policy_columns)
    layers = list(ignoring(layers, is_constant))
    is_cut = is_constant & is_ignored(layers, len(is_used))

    def forward(norm_obs: Array) -> Array:
        # A GPU's default precision is too coarse for a CPU to reproduce.
        with jax.default_matmul_precision("highest"):
            return np.asarray(_run_episode(actor, params, (norm_obs * ~is_cut)[:, is_used]))

    return trial.policy(normalizer, tuple(layers), forward)


@jax.jit(static_argnums=0)
def _run_episode(actor: Network, params: Params, norm_obs: jax.Array) -> jax.Array:
    dist_params, _ = actor.apply({"params": params}, norm_obs)
    return dist_params
