"""Random policies of every kind of input, layer and head give the same actions through every exporter, and back."""

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import longrein
from c_programs import build, play_c
from longrein_policy.file import to_bytes
from longrein_policy.heads import BoxHead, ChoiceHead
from longrein_policy.inputs import Input, Normalizer
from longrein_policy.layers import (
    ACTIVATIONS,
    GRU,
    LAYER_KINDS,
    LSTM,
    OPERATIONS,
    Activation,
    Affine,
    Branch,
    Clip,
    Conv,
    Dense,
    LayerNorm,
    Loop,
    Operation,
    Select,
    output_width,
)
from longrein_policy.policy import Policy
from longrein_policy.probes import episode_actions, with_own_probes

STEPS = 6
HEADS = [
    BoxHead("clip", [-np.inf, -1, 0], [np.inf, 1, np.inf]),
    BoxHead("rescale", [[0, -3], [-0.1, 1]], [[10, 1], [0.1, 2]], "float64"),
    BoxHead("tanh", -2, 5),
    BoxHead("rescale", [-5, 0], [5, 9], "int32"),
    ChoiceHead((3,), start=(-1,)),
    ChoiceHead((2, 9), (2,)),
]


def random_layers(rng, width, kinds):
    """Each kind of layer is in half of the results."""
    layers = []
    for kind in rng.permutation([kind for kind in kinds if rng.integers(2)]):
        layers += random_layer(rng, kind, output_width(layers, width), kinds)
    return tuple(layers)


def random_layer(rng, kind, width, kinds):
    """The layer, with any that it needs before it."""
    n = int(rng.integers(2, 20))

    def weights(*shape):
        return rng.normal(size=shape) / np.sqrt(shape[0])

    if kind == "conv":
        return [random_conv(rng, width, weights)]
    if kind == "branch":
        return [Branch(random_layers(rng, width, [other for other in kinds if rng.integers(2)]))]
    if kind == "loop":
        inner = random_layers(rng, width + n, [other for other in kinds if other not in ("gru", "lstm", "loop")])
        return [Loop((*inner, Dense(weights(output_width(inner, width + n), n + 3), weights(n + 3))), n)]
    bounds = np.full(2 * n, 0.2), rng.uniform(1, 3, 2 * n)
    return {
        "dense": [Dense(weights(width, n), weights(n))],
        "activation": [Activation(rng.choice(list(ACTIVATIONS)).item(), rng.uniform(0.1, 2))],
        "layer_norm": [LayerNorm(rng.uniform(1, 2, width), weights(width), 0.01)],
        "gru": [GRU(weights(width, 3 * n), weights(n, 3 * n), weights(3 * n), weights(3 * n))],
        "lstm": [LSTM(weights(width, 4 * n), weights(n, 4 * n), weights(4 * n))],
        "select": [Select(rng.integers(width, size=n))],
        "affine": [Affine(rng.normal(size=width), weights(width))],
        "clip": [Clip(-rng.random(width), rng.random(width))],
        "operation": [
            Select(rng.integers(width, size=2 * n)),
            Clip(*bounds),
            Operation(rng.choice(list(OPERATIONS)).item()),
        ],
    }[kind]


def random_conv(rng, width, weights):
    """Of an image that lies anywhere among the features."""
    sizes = rng.integers(1, [7, 7, 4, 4])
    while sizes.prod() > width:
        sizes[rng.choice(np.flatnonzero(sizes > 1))] -= 1
    *shape, frames = sizes.tolist()
    starts = np.sort(rng.integers(width - sizes.prod() + 1, size=frames)) + np.prod(shape) * np.arange(frames)
    kernel, outputs = (*rng.integers(1, sizes[:2] + 1), frames * shape[2]), rng.integers(1, 11)
    weight = weights(np.prod(kernel), outputs).reshape(*kernel, outputs)
    function = rng.choice(["relu", "elu", "tanh"]).item()
    return Conv(weight, weights(outputs), rng.integers(1, 3), shape, starts, rng.integers(2), function)


def any_policy(rng):
    shape = rng.integers(1, 4, rng.integers(3)).tolist()
    nested = (Input(shape, ("arm", 0)), Input((2,), ("mode",), (2, 3), (-1, 4)))
    inputs = [nested, (Input(shape),), (Input((6, 5, 2), image="float32"),)][rng.integers(3)]
    history = int(rng.choice([1, 1, 2, 4]))
    width, head = history * sum(spec.width for spec in inputs), HEADS[rng.integers(len(HEADS))]
    normalizer = Normalizer(rng.normal(size=width), rng.uniform(0.5, 2, width), rng.choice([None, 2]))
    layers = list(random_layers(rng, width, list(LAYER_KINDS)))
    width = output_width(layers, width)
    layers.append(Dense(rng.normal(size=(width, head.width)) / np.sqrt(width), np.zeros(head.width)))
    return with_own_probes(
        Policy(inputs, normalizer if rng.integers(3) else None, tuple(layers), head, history=history)
    )


def play_graph(run, policy, episode):
    state, actions = [np.zeros((1, policy.state_size), np.float32)] * bool(policy.state_size), []
    for step in range(STEPS):
        action, *state = run([*(rows[step : step + 1] for rows in episode.values()), *state])
        actions.append(np.asarray(action[0]))
    return actions


def play_onnx(file, policy, episode):
    session = pytest.importorskip("onnxruntime").InferenceSession(file)
    names = [spec.name for spec in session.get_inputs()]
    return play_graph(lambda arrays: session.run(None, dict(zip(names, arrays, strict=True))), policy, episode)


def play_torch(file, policy, episode):
    torch = pytest.importorskip("torch")
    module = torch.export.load(file).module()

    def run(arrays):
        outputs = module(*map(torch.from_numpy, arrays))
        return [output.numpy() for output in (outputs if policy.state_size else [outputs])]

    return play_graph(run, policy, episode)


def play_compiled(file, policy, episode):
    results, actions = play_c(build(file), np.concatenate([rows.reshape(STEPS, -1) for rows in episode.values()], 1))
    assert not any(results)
    return actions.reshape(STEPS, *policy.head.shape)


def play_imported(file, policy, episode):
    return episode_actions(longrein.load_policy(file), episode)


@pytest.mark.parametrize(
    ("suffix", "players", "examples"),
    [
        (".safetensors", [play_imported], 40),
        (".onnx", [play_onnx, play_imported], 40),
        (".c", [play_compiled], 15),
        (".pt2", [play_torch], 2),
    ],
)
def test_any_policy_acts_the_same_through_an_exporter(suffix, players, examples, tmp_path):
    pytest.importorskip({".onnx": "onnxruntime", ".pt2": "torch"}.get(suffix, "safetensors"))

    @settings(max_examples=examples, phases=[Phase.generate])  # A smaller seed is no simpler a policy.
    @given(st.integers(0, 2**32))
    def check(seed):
        rng = np.random.default_rng(seed)
        policy = any_policy(rng)
        episode = {
            spec.name: rng.integers(spec.categories, size=(STEPS, 2)) + spec.start
            if spec.categories
            else 2 * rng.standard_normal((STEPS, *spec.shape), np.float32)
            for spec in policy.inputs
        }
        (tmp_path / "source").write_bytes(to_bytes(policy))
        longrein.export(tmp_path / "source", tmp_path / f"policy{suffix}")
        for player in players:
            actions = player(tmp_path / f"policy{suffix}", policy, episode)
            np.testing.assert_allclose(actions, episode_actions(policy, episode), rtol=1e-4, atol=1e-4)

    check()
