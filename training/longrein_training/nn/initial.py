"""The layers that a trial's networks start with. NumPy draws them, so they are the same on every device."""

from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise

import numpy as np

from longrein_base.arrays import Array
from longrein_policy.layers import GRU, LSTM, Activation, Dense, Layer, LayerNorm
from longrein_training.obs.encoders import convolutions
from longrein_training.obs.view import View
from longrein_training.settings.schema import NetworkSettings
from longrein_training.trial_spec import TrialSpec

Init = Callable[[np.random.Generator, int, int, float], Array]  # Draws a matrix, given its rows, columns and gain.


def orthogonal(rng: np.random.Generator, rows: int, columns: int, gain: float) -> Array:
    q, r = np.linalg.qr(rng.standard_normal((max(rows, columns), min(rows, columns))))
    q *= gain * np.sign(np.diag(r))
    return q if rows >= columns else q.T


def uniform(rng: np.random.Generator, rows: int, columns: int, gain: float) -> Array:
    return rng.uniform(-1, 1, (rows, columns)) / np.sqrt(rows)


def lecun_uniform(rng: np.random.Generator, rows: int, columns: int, gain: float) -> Array:
    return np.sqrt(3) * uniform(rng, rows, columns, gain)


def actor_layers(rng: np.random.Generator, trial: TrialSpec, init: Init) -> tuple[Layer, ...]:
    """Draw a new actor's layers, or take those of `init_from`."""
    if trial.init_policy:
        return trial.init_policy.layers
    network, (encoder, width) = trial.settings.network, _encoder(rng, trial, trial.obs.actor)
    widths = [width, *network.hidden]
    trunk = _trunk(rng, network, widths, init, layer_norm=False)
    return (*encoder, *trunk, _dense(rng, widths[-1], trial.head.width, 0.01, init))


def critic_layers(
    rng: np.random.Generator, trial: TrialSpec, init: Init, action_size: int = 0, outputs: int = 1
) -> tuple[Layer, ...]:
    """Draw a value function, or with `action_size` a Q-function, which takes the action after the observation."""
    network, (encoder, width) = trial.settings.network, _encoder(rng, trial, trial.obs.critic)
    widths = [width + action_size, *network.critic_widths]
    trunk = _trunk(rng, network, widths, init, network.layer_norm)
    gain = 0.01 if trial.init_policy else 1  # Random values would mislead an actor that is good already.
    return (*encoder, *trunk, _dense(rng, widths[-1], outputs, gain, init))


def _encoder(rng: np.random.Generator, trial: TrialSpec, view: View) -> tuple[list[Layer], int]:
    """Draw the convolutions of a view's images, and give the number of features after them."""
    layers: list[Layer] = []
    empty, width = convolutions(view, trial.settings)
    for layer in empty:
        outputs = len(layer.bias)
        weight = orthogonal(rng, layer.weight.size // outputs, outputs, np.sqrt(2))
        layers.append(replace(layer, weight=weight.reshape(layer.weight.shape)))
    return layers, width


def _trunk(
    rng: np.random.Generator, network: NetworkSettings, widths: list[int], init: Init, layer_norm: bool
) -> list[Layer]:
    layers: list[Layer] = []
    for index, (inputs, outputs) in enumerate(pairwise(widths)):
        layers.append(_dense(rng, inputs, outputs, np.sqrt(2), init))
        if layer_norm and index == 0:
            layers.append(LayerNorm(np.ones(outputs), np.zeros(outputs)))
        layers.append(Activation(network.activation))
    if network.memory != "none":
        layers.append(_recurrent(rng, network.memory, widths[-1], init))
    return layers


def _dense(rng: np.random.Generator, inputs: int, outputs: int, gain: float, init: Init) -> Dense:
    return Dense(init(rng, inputs, outputs, gain), np.zeros(outputs))


def _recurrent(rng: np.random.Generator, kind: str, width: int, init: Init) -> Layer:
    gates = {"gru": 3, "lstm": 4}[kind]
    input_weight = np.hstack([init(rng, width, width, 1) for _ in range(gates)])
    hidden_weight = np.hstack([init(rng, width, width, 1) for _ in range(gates)])
    bias = np.repeat(np.arange(gates) == 1, width)  # In both cells the second gate keeps the state; it starts open.
    if kind == "gru":
        return GRU(input_weight, hidden_weight, bias, np.zeros(gates * width))
    return LSTM(input_weight, hidden_weight, bias)
