"""The policy file's layers as a Flax module. Weights keep the file's names, so export and `init_from` copy them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from longrein_policy.errors import InputError, LongreinError
from longrein_policy.layers import GRU, LSTM, Activation, Array, Dense, Layer, LayerNorm, Recurrent
from longrein_training.settings.schema import NetworkSettings

Weights = dict[str, Any]  # By "LAYER.NAME".

_ACTIVATIONS: dict[str, Callable[..., jax.Array]] = {
    "tanh": jnp.tanh,
    "relu": nn.relu,
    "sigmoid": nn.sigmoid,
    "swish": nn.swish,
    "softplus": nn.softplus,
    "softsign": nn.soft_sign,
    "mish": jax.nn.mish,
    "selu": nn.selu,
    "gelu": partial(nn.gelu, approximate=False),
    "gelu_tanh": nn.gelu,
    "elu": nn.elu,
    "leaky_relu": nn.leaky_relu,
    "clip": lambda x, limit: jnp.clip(x, -limit, limit),
}


def _arrays(layer: Layer) -> dict[str, Array]:
    return {name: value for name, value in vars(layer).items() if isinstance(value, np.ndarray)}


def _gru(w: Weights, seen: jax.Array, state: jax.Array) -> jax.Array:
    seen_reset, seen_update, seen_new = jnp.split(seen + w["input_bias"], 3, -1)
    kept_reset, kept_update, kept_new = jnp.split(state @ w["hidden_weight"] + w["hidden_bias"], 3, -1)
    update = nn.sigmoid(seen_update + kept_update)
    return (1 - update) * jnp.tanh(seen_new + nn.sigmoid(seen_reset + kept_reset) * kept_new) + update * state


def _lstm(w: Weights, seen: jax.Array, state: jax.Array) -> jax.Array:
    hidden, cell = jnp.split(state, 2, -1)
    take, keep, candidate, give = jnp.split(seen + hidden @ w["hidden_weight"] + w["bias"], 4, -1)
    cell = nn.sigmoid(keep) * cell + nn.sigmoid(take) * jnp.tanh(candidate)
    return jnp.concatenate([nn.sigmoid(give) * jnp.tanh(cell), cell], -1)


def _through_time(cell: Any, w: Weights, x: jax.Array, state: jax.Array, starts: jax.Array) -> jax.Array:
    def step(state: jax.Array, row: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        seen, start = row
        state = cell(w, seen, jnp.where(start[..., None], 0, state))
        return state, state

    return jax.lax.scan(step, state, (x @ w["input_weight"], starts))[1]


class _Stack(nn.Module):
    layers: tuple[Layer, ...]

    @nn.compact
    def __call__(self, x: jax.Array, memory: Any, starts: Any) -> tuple[jax.Array, jax.Array]:
        memories, used = [jnp.zeros((*x.shape[:-1], 0))], 0
        for index, layer in enumerate(self.layers):
            w = {name: self.get_variable("params", f"{index}.{name}") for name in _arrays(layer)}
            if isinstance(layer, Dense):
                x = x @ w["weight"] + w["bias"]
            elif isinstance(layer, Activation):
                x = _ACTIVATIONS[layer.function](x, *([] if layer.parameter is None else [layer.parameter]))
            elif isinstance(layer, LayerNorm):
                x = nn.standardize(x, epsilon=layer.epsilon, algorithm="stable") * w["scale"] + w["bias"]
            else:
                own = memory[..., used : used + layer.state_size]
                memories.append(_through_time(_gru if isinstance(layer, GRU) else _lstm, w, x, own, starts))
                x, used = memories[-1][..., : layer.width], used + layer.state_size
        return x, jnp.concatenate(memories, -1)


@dataclass(frozen=True, eq=False)
class Network:
    layers: tuple[Layer, ...]  # With their first weights.

    @property
    def first_weights(self) -> Weights:
        return {f"{i}.{name}": array for i, layer in enumerate(self.layers) for name, array in _arrays(layer).items()}

    @property
    def memory_size(self) -> int:
        return sum(layer.state_size for layer in self.layers if isinstance(layer, Recurrent))

    def __call__(self, weights: Weights, x: Any, memory: Any = None, starts: Any = None) -> tuple[Any, Any]:
        """The outputs, and the memory after each step.

        With memory, `x` is [time, ..., width]. `memory` [..., size] precedes it, and `starts` [time, ...] clears it.
        """
        return _Stack(self.layers).apply({"params": weights}, x, memory, starts)

    def numpy_layers(self, weights: Mapping[str, Any]) -> tuple[Layer, ...]:
        try:
            return tuple(
                replace(layer, **{name: weights[f"{index}.{name}"] for name in _arrays(layer)})
                for index, layer in enumerate(self.layers)
            )
        except InputError as error:
            raise LongreinError(
                f"Training diverged: {error} Resume from the last checkpoint with a lower lr."
            ) from None


def fresh_network(
    rng: np.random.Generator, shape: NetworkSettings, inputs: int, outputs: int, *, critic: bool, orthogonal: bool
) -> Network:
    """Initialised in NumPy, which saves a compilation and gives the same weights on every device."""

    def matrix(rows: int, columns: int, gain: float) -> Array:
        if not orthogonal:
            return rng.uniform(-1, 1, (rows, columns)) / np.sqrt(rows)
        q, r = np.linalg.qr(rng.standard_normal((max(rows, columns), min(rows, columns))))
        q *= gain * np.sign(np.diag(r))
        return q if rows >= columns else q.T

    hidden = shape.critic_hidden if critic and shape.critic_hidden is not None else shape.hidden
    layers: list[Layer] = []
    for index, (takes, gives) in enumerate(pairwise([inputs, *hidden])):
        layers.append(Dense(matrix(takes, gives, np.sqrt(2)), np.zeros(gives)))
        if critic and shape.layer_norm and index == 0:
            layers.append(LayerNorm(np.ones(gives), np.zeros(gives)))
        layers.append(Activation(shape.activation))
    n = [inputs, *hidden][-1]
    if shape.memory != "none":
        gates = 3 if shape.memory == "gru" else 4
        seen, kept = (np.hstack([matrix(n, n, 1) for _ in range(gates)]) for _ in range(2))
        bias = np.repeat(np.arange(gates) == 1, n)  # In both cells the second gate keeps the state; it starts open.
        layers.append(GRU(seen, kept, bias, np.zeros(3 * n)) if shape.memory == "gru" else LSTM(seen, kept, bias))
    return Network((*layers, Dense(matrix(n, outputs, 1 if critic else 0.01), np.zeros(outputs))))
