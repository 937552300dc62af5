"""Small random policies."""

from dataclasses import replace
from itertools import pairwise

import numpy as np

from longrein_policy.heads import BoxHead
from longrein_policy.inputs import Input, Normalizer
from longrein_policy.layers import (
    ACTIVATIONS,
    GRU,
    LSTM,
    OPERATIONS,
    Activation,
    Affine,
    Branch,
    Clip,
    Dense,
    LayerNorm,
    Loop,
    Operation,
    Select,
)
from longrein_policy.policy import Policy
from longrein_policy.probes import with_own_probes
from longrein_policy.robot import Actuator, Part, Robot

NESTED = (Input((2, 3), ("state",)), Input((2,), ("goal", "cell"), (3, 4), (1, -2)))


def six_joints(stiffness=35.0):
    """A robot that fits `random_policy()`."""
    joints = [Actuator(f"joint {n}", "position", 1 / 3, n / 7, -2, None, stiffness, 0.5, 23.7) for n in range(6)]
    return Robot(joints, [Part("gyro", 0, 3, [0.25] * 3), Part("angles", 3, 14)])


def random_policy(inputs=None, hidden=(64, 64), head=None, memory=None, seed=0, **facts):
    """By default 17-64-64-6, which fits HalfCheetah."""
    rng = np.random.default_rng(seed)
    inputs = inputs or (Input((17,)),)
    head = head or BoxHead("rescale", -np.ones(6), np.ones(6))
    widths = [sum(spec.width for spec in inputs) * facts.get("history", 1), *hidden]

    def weights(*shape):
        return rng.normal(size=shape) / np.sqrt(shape[0])

    layers = []
    for takes, gives in pairwise(widths):
        layers += [Dense(weights(takes, gives), weights(gives)), Activation("tanh")]
    n = widths[-1]
    if memory == "gru":
        layers.append(GRU(weights(n, 3 * n), weights(n, 3 * n), weights(3 * n), weights(3 * n)))
    if memory == "lstm":
        layers.append(LSTM(weights(n, 4 * n), weights(n, 4 * n), weights(4 * n)))
    layers.append(Dense(weights(n, head.width), weights(head.width)))
    normalizer = Normalizer(rng.normal(size=widths[0]), rng.uniform(0.5, 2, widths[0]), 10)
    return with_own_probes(Policy(inputs, normalizer, tuple(layers), head, **facts))


def every_layer():
    rng = np.random.default_rng(0)
    base = random_policy(hidden=(8,), head=BoxHead("clip", np.full(6, -np.inf), np.full(6, np.inf)))
    layers = [base.layers[0]]
    for name in ACTIVATIONS:
        # Near the identity, so that a fault in an early layer still shows at the end.
        layers += [Activation(name), Dense(2 * np.eye(8) + rng.normal(size=(8, 8)) / 9, rng.normal(size=8) / 3)]
        layers += [LayerNorm(rng.uniform(1, 2, 8), rng.normal(size=8) / 3, 1e-3)]
    return with_own_probes(replace(base, layers=(*layers, base.layers[-1])))


def branched_layers(width):
    """Layers that keep the width: every operation in a branch, a branch with a memory, and a loop."""
    rng, ones = np.random.default_rng(0), np.ones(4)

    def dense(takes, gives):
        return Dense(rng.normal(size=(takes, gives)) / np.sqrt(takes), rng.normal(size=gives) / 3)

    positive = Affine(ones / 2, ones), Clip(ones / 4, 2 * ones)
    branches = [Branch((Select([3, 0, 0, 2]), *positive, Operation(name))) for name in OPERATIONS]
    wider = width + sum(4 // operands for operands in OPERATIONS.values())
    memory = Branch((dense(wider, 3), random_policy(hidden=(3,), memory="gru").layers[2]))
    last = dense(wider + 9, width + 2)
    last = Dense(last.weight + 2 * np.eye(*last.weight.shape), last.bias)  # So that the input still shows at the end.
    loop = Loop((Branch((dense(wider + 5, 4), Activation("tanh"))), last), 2)
    return (*branches, memory, loop)


def every_part():
    """Every layer, behind a discrete input, a history and both kinds of memory, with a robot."""
    gru, lstm = (random_policy(NESTED, (17,), memory=kind, history=3) for kind in ("gru", "lstm"))
    *plain, _ = every_layer().layers
    deep = Branch((*gru.layers[:-1], lstm.layers[-2], *plain))  # Beside the input, so that the actions still vary.
    width = len(gru.normalizer.mean) + 8
    last = Dense(np.random.default_rng(0).normal(size=(width, 6)) / width, np.zeros(6))
    layers = (deep, *branched_layers(width), last)
    return with_own_probes(replace(gru, layers=layers, robot=Robot(six_joints().actuators)))
