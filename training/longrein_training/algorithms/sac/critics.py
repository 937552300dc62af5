"""Defines the value, the target and the loss of each kind of critic, as pure functions.

`outputs` are the twin critics', each [batch, size]. The other arrays are [batch, 1]. A time limit bootstraps from the
observation that it cut off; a true end does not.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

Twins = tuple[Array, Array]
MAX_VALUE = 5.0
_ATOMS = np.linspace(-MAX_VALUE, MAX_VALUE, 101, dtype=np.float32)


class ScalarCritic:
    """A critic whose output is the Q-value."""

    size = 1

    def q_values(self, outputs: Twins) -> Twins:
        return outputs

    def target(self, reward: Array, discount: Array, next_outputs: Twins, entropy_bonus: Array) -> Array:
        return reward + discount * (jnp.minimum(*next_outputs) + entropy_bonus)

    def loss(self, outputs: Twins, target: Array) -> Array:
        q1, q2 = outputs
        return 0.5 * (jnp.square(q1 - target) + jnp.square(q2 - target)).mean()


class DistributionalCritic:
    """A critic that gives the logits of the return's distribution over fixed atoms (Bellemare et al., 2017)."""

    size = len(_ATOMS)

    def q_values(self, outputs: Twins) -> Twins:
        q1, q2 = ((jax.nn.softmax(logits) * _ATOMS).sum(-1, keepdims=True) for logits in outputs)
        return q1, q2

    def target(self, reward: Array, discount: Array, next_outputs: Twins, entropy_bonus: Array) -> Array:
        """Give the distribution of the critic with the lower mean, after the Bellman update of each atom."""
        q1, q2 = self.q_values(next_outputs)
        probabilities = jax.nn.softmax(jnp.where(q1 <= q2, *next_outputs))
        return _project(reward + discount * (_ATOMS + entropy_bonus), probabilities)

    def loss(self, outputs: Twins, target: Array) -> Array:
        """Give the cross-entropy between the target distribution and each critic's."""
        log_p1, log_p2 = map(jax.nn.log_softmax, outputs)
        return -(target * (log_p1 + log_p2)).sum(-1).mean()


CRITICS: dict[str, ScalarCritic | DistributionalCritic] = {
    "scalar": ScalarCritic(),
    "distributional": DistributionalCritic(),
}


def _project(values: Array, probabilities: Array) -> Array:
    """Share each value's probability between the two atoms around it."""
    last = len(_ATOMS) - 1
    position = (values.clip(-MAX_VALUE, MAX_VALUE) + MAX_VALUE) * (last / (2 * MAX_VALUE))
    lower = jnp.minimum(position.astype(jnp.int32), last - 1)
    upper_share = probabilities * (position - lower)
    rows = jnp.arange(len(values))[:, None]
    projected = jnp.zeros_like(probabilities).at[rows, lower].add(probabilities - upper_share)
    return projected.at[rows, lower + 1].add(upper_share)
