"""Networks as Flax modules. The recurrent layers are our own, to have the policy file's gates and biases."""

from collections.abc import Callable
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from longrein_policy import layers as file

Params = dict[str, Any]  # A tree of arrays, as Flax keeps them: {"layers_0": {"kernel": ..., "bias": ...}, ...}

_CACHED_VALUES = 2**19


def _elu(x: jax.Array, alpha: float = 1.0) -> jax.Array:
    """Compute ELU with `exp`, which on a CPU is faster than the `expm1` of JAX's own."""
    return jnp.where(x > 0, x, alpha * (jnp.exp(jnp.where(x > 0, 0, x)) - 1))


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
    "elu": _elu,
    "leaky_relu": nn.leaky_relu,
    "clip": lambda x, limit: jnp.clip(x, -limit, limit),
}


class Activation(nn.Module):
    function: str
    parameter: float | None = None

    def __call__(self, x: jax.Array) -> jax.Array:
        function = _ACTIVATIONS[self.function]
        return function(x) if self.parameter is None else function(x, self.parameter)


class Conv(nn.Module):
    kernel_shape: tuple[int, ...]
    stride: int
    shape: tuple[int, ...]
    starts: tuple[int, ...]
    channels_first: bool
    function: str

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        details = self.stride, self.shape, self.starts, self.channels_first, self.function
        layer = file.Conv(np.zeros(self.kernel_shape), np.zeros(self.kernel_shape[-1]), *details)  # For its geometry.
        kernel = self.param("kernel", nn.initializers.lecun_normal(), layer.weight.shape)
        bias = self.param("bias", nn.initializers.zeros, layer.bias.shape)
        image, (rows, columns, channels, outputs) = layer.image(x), kernel.shape
        corners = layer.stride * np.moveaxis(np.indices(layer.output_shape[:2]), 0, -1) * [1, channels]

        # On a CPU, XLA's own convolution is more than ten times slower than this within a loop of gradient steps.
        @jax.checkpoint
        def convolve(one: jax.Array) -> jax.Array:
            axes = jax.lax.GatherDimensionNumbers(offset_dims=(2, 3), collapsed_slice_dims=(), start_index_map=(0, 1))
            patches = jax.lax.gather(one, corners, axes, (rows, columns * channels), mode="promise_in_bounds")
            return patches.reshape(-1, rows * columns * channels) @ kernel.reshape(-1, outputs)

        # The patches of a few images stay in a CPU's cache, and the gradient gathers them again.
        cached = max(1, _CACHED_VALUES // (corners[..., 0].size * rows * columns * channels))
        at_once = 2 ** (cached.bit_length() - 1) if jax.default_backend() == "cpu" else len(image)
        y = jax.lax.map(convolve, image.reshape(*image.shape[:2], -1), batch_size=at_once) + bias
        feature_map = Activation(layer.function, layer.activation.parameter)(y).reshape(*x.shape[:-1], -1)
        return jnp.concatenate([*(x[..., part] for part in layer.passed(x.shape[-1])), feature_map], -1)


class Recurrent(nn.Module):
    """A recurrent layer takes `x` [time, ..., inputs], and gives the hidden state after each step."""

    width: int  # Of its output, which is the start of its hidden state.

    @property
    def state_size(self) -> int:
        return self.width


class GRU(Recurrent):
    @nn.compact
    def __call__(self, x: jax.Array, hidden_state: jax.Array, episode_start: jax.Array) -> jax.Array:
        gates = 3 * self.width
        input_kernel = self.param("input_kernel", nn.initializers.lecun_normal(), (x.shape[-1], gates))
        hidden_kernel = self.param("hidden_kernel", nn.initializers.lecun_normal(), (self.width, gates))
        input_bias = self.param("input_bias", nn.initializers.zeros, (gates,))
        hidden_bias = self.param("hidden_bias", nn.initializers.zeros, (gates,))

        def cell(hidden: jax.Array, projected_input: jax.Array) -> jax.Array:
            input_reset, input_update, input_new = jnp.split(projected_input + input_bias, 3, -1)
            hidden_reset, hidden_update, hidden_new = jnp.split(hidden @ hidden_kernel + hidden_bias, 3, -1)
            update_gate = nn.sigmoid(input_update + hidden_update)
            reset_gate = nn.sigmoid(input_reset + hidden_reset)
            return (1 - update_gate) * jnp.tanh(input_new + reset_gate * hidden_new) + update_gate * hidden

        return _unroll(cell, x @ input_kernel, hidden_state, episode_start)


class LSTM(Recurrent):
    """An LSTM, whose hidden state is its output and then its cell state."""

    @property
    def state_size(self) -> int:
        return 2 * self.width

    @nn.compact
    def __call__(self, x: jax.Array, hidden_state: jax.Array, episode_start: jax.Array) -> jax.Array:
        gates = 4 * self.width
        input_kernel = self.param("input_kernel", nn.initializers.lecun_normal(), (x.shape[-1], gates))
        hidden_kernel = self.param("hidden_kernel", nn.initializers.lecun_normal(), (self.width, gates))
        bias = self.param("bias", nn.initializers.zeros, (gates,))

        def cell(hidden_state: jax.Array, projected_input: jax.Array) -> jax.Array:
            hidden, cell_state = jnp.split(hidden_state, 2, -1)
            logits = projected_input + hidden @ hidden_kernel + bias
            input_gate, forget_gate, candidate, output_gate = jnp.split(logits, 4, -1)
            cell_state = nn.sigmoid(forget_gate) * cell_state + nn.sigmoid(input_gate) * jnp.tanh(candidate)
            return jnp.concatenate([nn.sigmoid(output_gate) * jnp.tanh(cell_state), cell_state], -1)

        return _unroll(cell, x @ input_kernel, hidden_state, episode_start)


def _unroll(
    cell: Callable[[jax.Array, jax.Array], jax.Array],
    inputs: jax.Array,
    hidden_state: jax.Array,
    episode_start: jax.Array,
) -> jax.Array:
    def step(hidden_state: jax.Array, row: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        step_input, is_start = row
        hidden_state = cell(jnp.where(is_start[..., None], 0, hidden_state), step_input)
        return hidden_state, hidden_state

    _, hidden_states = jax.lax.scan(step, hidden_state, (inputs, episode_start))
    return hidden_states


class Fixed(nn.Module):
    """Applies one of the policy file's layers that have nothing to train."""

    layer: file.Select | file.Affine | file.Clip | file.Operation

    def __call__(self, x: jax.Array) -> jax.Array:
        is_root = isinstance(self.layer, file.Operation) and self.layer.function == "sqrt"
        return self.layer(jnp.maximum(x, 1e-30) if is_root else x)  # A root's gradient is infinite at 0.


class Branch(nn.Module):
    """Gives its input followed by its network's output, and that network's hidden states."""

    network: "Network"

    @property
    def state_size(self) -> int:
        return self.network.state_size

    def __call__(self, x: jax.Array, hidden_state: jax.Array, episode_start: jax.Array) -> tuple[jax.Array, jax.Array]:
        y, hidden_states = self.network(x, hidden_state, episode_start)
        return jnp.concatenate([x, y], -1), hidden_states


class Loop(nn.Module):
    """Applies its network to each step's input followed by the hidden state. The last outputs are the next state."""

    network: "Network"
    state_size: int

    def __call__(self, x: jax.Array, hidden_state: jax.Array, episode_start: jax.Array) -> tuple[jax.Array, jax.Array]:
        def step(loop: Loop, state: jax.Array, step_input: jax.Array, is_start: jax.Array) -> tuple[jax.Array, ...]:
            y, _ = loop.network(jnp.concatenate([step_input, jnp.where(is_start[..., None], 0, state)], -1))
            return y[..., -self.state_size :], y

        unrolled = nn.scan(step, variable_broadcast="params", split_rngs={"params": False})
        _, y = unrolled(self, hidden_state, x, episode_start)
        return y[..., : -self.state_size], y[..., -self.state_size :]


class Network(nn.Module):
    """Layers in sequence. Its hidden state is those of its recurrent layers, side by side."""

    layers: tuple[nn.Module, ...]

    @property
    def state_size(self) -> int:
        return sum(layer.state_size for layer in self.layers if isinstance(layer, Recurrent | Branch | Loop))

    def __call__(
        self,
        x: jax.Array,
        hidden_state: jax.Array | None = None,
        episode_start: jax.Array | None = None,
        action: jax.Array | None = None,
    ) -> tuple[jax.Array, jax.Array]:
        """Give the outputs, and the hidden state after each step.

        With recurrent layers, `x` is [time, ..., inputs]. `hidden_state` [..., size] precedes the first step, and
        `episode_start` [time, ...] clears it. Both are zero if they are left out. A Q-function's `action` joins the
        features after any convolutions, so that its gradient does not pass through them.
        """
        if hidden_state is None:
            hidden_state = jnp.zeros((*x.shape[1:-1], self.state_size))
        if episode_start is None:
            episode_start = jnp.zeros(x.shape[:-1], bool)
        hidden_states, offset = [jnp.zeros((*x.shape[:-1], 0))], 0
        for layer in self.layers:
            if action is not None and not isinstance(layer, Conv):
                x, action = jnp.concatenate([x, action], -1), None
            if isinstance(layer, Recurrent):
                states = layer(x, hidden_state[..., offset : offset + layer.state_size], episode_start)
                hidden_states.append(states)
                offset += layer.state_size
                x = states[..., : layer.width]
            elif isinstance(layer, Branch | Loop):
                x, states = layer(x, hidden_state[..., offset : offset + layer.state_size], episode_start)
                hidden_states.append(states)
                offset += layer.state_size
            else:
                x = _on_rows(layer, x)
        return x, jnp.concatenate(hidden_states, -1)


def _on_rows(layer: nn.Module, x: jax.Array) -> jax.Array:
    """Apply a layer to `x` [time, ..., env, inputs] as one matrix, whose gradient a CPU computes twice as fast."""
    if x.ndim < 3:
        return layer(x)
    x = x.swapaxes(0, -2)  # With the environments first, the rows stay split over the devices.
    y = layer(jax.lax.collapse(x, 0, -1))
    return y.reshape(*x.shape[:-1], y.shape[-1]).swapaxes(0, -2)
