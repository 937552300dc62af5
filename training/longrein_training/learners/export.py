"""A learner's actor as a policy, with probe actions that come from the JAX network."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from longrein_policy.inputs import Normalizer, encode
from longrein_policy.policy import Policy
from longrein_training.learners.moments import Moments
from longrein_training.learners.networks import Network, Weights
from longrein_training.learners.senses import Senses
from longrein_training.plan import Plan


def actor_policy(plan: Plan, actor: Network, weights: Weights, senses: Senses, moments: Moments) -> Policy:
    if unread := len(senses.policy_columns) - len(senses.actor_columns):  # The policy takes these too, with weight 0.
        weights = weights | {"0.weight": np.pad(weights["0.weight"], ((0, unread), (0, 0)))}
    normalizer = senses.normalizer(moments, senses.policy_columns)
    actions = partial(trainer_actions, plan, actor, weights, normalizer)
    return plan.policy(normalizer, actor.numpy_layers(weights), actions)


def trainer_actions(
    plan: Plan, actor: Network, weights: Weights, normalizer: Normalizer, observations: Mapping[str, Any]
) -> Any:
    """The deterministic actions for raw observations, taken as one episode."""
    # A GPU's default precision is too coarse for a CPU to reproduce.
    with jax.default_matmul_precision("highest"):
        outputs = _episode(actor, weights, normalizer(encode(plan.actor_inputs, observations)))
    return plan.head(np.asarray(outputs))


@jax.jit(static_argnums=0)
def _episode(actor: Network, weights: Weights, x: jax.Array) -> jax.Array:
    return actor(weights, x, jnp.zeros(actor.memory_size), jnp.zeros(len(x), bool))[0]
