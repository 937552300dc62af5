"""A learner's actor as a policy, with probe actions that come from the JAX network."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from longrein_policy.inputs import Normalizer, encode
from longrein_policy.policy import Policy, Probes
from longrein_policy.probes import probe_observations
from longrein_training.learners.networks import Network, Weights
from longrein_training.plan import Plan


def actor_policy(plan: Plan, actor: Network, weights: Weights, normalizer: Normalizer) -> Policy:
    observations = probe_observations(plan.actor_inputs, normalizer)
    return Policy(
        plan.actor_inputs,
        normalizer,
        actor.numpy_layers(weights),
        plan.head,
        env=plan.settings.env,
        env_kwargs=plan.settings.env_kwargs,
        control_period=plan.spec.control_period,
        probes=Probes(observations, trainer_actions(plan, actor, weights, normalizer, observations)),
    )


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
