"""The losses of SAC's actor and temperature, as pure functions. Those of its critics are in critics.py."""

import jax.numpy as jnp
from jax import Array


def actor_loss(q_values: tuple[Array, Array], log_prob: Array, temperature: Array) -> Array:
    return (temperature * log_prob - jnp.minimum(*q_values)).mean()


def temperature_loss(log_temperature: Array, entropy: Array, target_entropy: float) -> Array:
    """Give a loss that lowers the temperature while the entropy is above its target."""
    return log_temperature * (entropy - target_entropy)
