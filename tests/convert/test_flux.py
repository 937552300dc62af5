"""BSON in the form that BSON.jl gives Flux's types, written here since Julia is not at hand."""

import struct

import numpy as np
import pytest

from longrein import InputError

rng = np.random.default_rng(0)
W1, B1, W2, B2 = (np.float32(rng.normal(size=shape)) for shape in ((8, 3), 8, (4, 8), 4))


def bson(value):
    """The type byte and the body."""
    if isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        body = b"".join(kind + f"{key}\0".encode() + data for key, part in items for kind, data in [bson(part)])
        return b"\x03" if isinstance(value, dict) else b"\x04", struct.pack("<i", len(body) + 5) + body + b"\0"
    if isinstance(value, str):
        return b"\x02", struct.pack("<i", len(value.encode()) + 1) + value.encode() + b"\0"
    if isinstance(value, bytes):
        return b"\x05", struct.pack("<ix", len(value)) + value
    return (b"\x08", bytes([value])) if isinstance(value, bool) else (b"\x12", struct.pack("<q", value))


def datatype(name):
    return {"tag": "datatype", "params": [], "name": name.split(".")}


def obj(name, *fields):
    return {"tag": "struct", "type": datatype(name), "data": list(fields)}


def array(values):
    return {"tag": "array", "type": datatype("Core.Float32"), "size": list(values.shape), "data": values.tobytes("F")}


def dense(weight, bias, function="Main.Base.#identity", wrap=array):
    return obj("Flux.Dense", wrap(weight), bias is not False and wrap(bias), obj(function))


def chain(*layers):
    return obj("Flux.Chain", {"tag": "tuple", "data": list(layers)})


def tracked(values):
    return obj("Tracker.TrackedArray", obj("Tracker.Tracked", array(0 * values)), array(values), array(0 * values))


HIDDEN = dense(W1, B1, "NNlib.#relu")
CLOSURE = {"tag": "struct", "type": {"tag": "jl_anonymous", "params": []}, "data": []}


def outputs(rows, bias=B2):
    return np.maximum(rows @ W1.T + B1, 0) @ W2.T + bias


@pytest.fixture
def save(tmp_path):
    def write(model, shared=()):
        (tmp_path / "model.bson").write_bytes(bson({"model": model, "_backrefs": list(shared)})[1])
        return tmp_path / "model.bson"

    return write


def test_an_old_chain_with_tracked_weights_and_softmax(save, load, observations, assert_plays):
    layers = dense(W1, B1, "NNlib.#relu", tracked), obj("Flux.Dropout"), dense(W2, B2, wrap=tracked)
    policy, told = load(save(chain(*layers, obj("NNlib.#softmax"))))
    assert_plays(policy, observations(3), outputs(observations(3)).argmax(-1))
    assert "at 1 in Julia" in told


def test_type_names_from_the_top_module_read_the_same(save, load, observations, assert_plays):
    def from_main(values):
        return array(values) | {"type": datatype("Main.Core.Float32")}

    layers = dense(W1, B1, "Main.NNlib.#relu", from_main), dense(W2, B2, wrap=from_main)
    model = obj("Main.Flux.Chain", {"tag": "tuple", "data": list(layers)})
    assert_plays(load(save(model), head="none")[0], observations(3), outputs(observations(3)))


def test_a_ppo_policy_gives_its_actor(save, load, observations, assert_plays):
    gaussian = obj("RLCore.GaussianNetwork", chain(HIDDEN), chain(dense(W2, False), obj("Base.#vec")), dense(W2, B2))
    model = obj("RLZoo.PPOPolicy", obj("RLCore.ActorCritic", gaussian, chain(HIDDEN, dense(W2[:1], B2[:1]))))
    policy, _ = load(save(model), action_bounds="-2,2")
    assert_plays(policy, observations(3), outputs(observations(3), 0).clip(-2, 2))


def test_several_chains_are_listed_and_a_shared_one_counts_once(save, load, observations, assert_plays):
    shared = {"tag": "backref", "ref": 1}
    file = save([chain(HIDDEN), shared, shared], [chain(HIDDEN, dense(W2, B2))])
    with pytest.raises(InputError, match=r"2 networks.*\n  0: model/0 \(3-8\)\n  1: model/1 \(3-8-4\)$"):
        load(file)
    assert_plays(load(file, network=1, head="none")[0], observations(3), outputs(observations(3)))


def test_a_final_closure_needs_a_head_and_tanh_is_applied_once(save, load, observations, assert_plays):
    file = save(chain(HIDDEN, dense(W2, B2, "Main.Base.#tanh"), CLOSURE))
    with pytest.raises(InputError, match="--head"):
        load(file)
    policy, _ = load(file, head="tanh", action_bounds="-2,2")
    assert_plays(policy, observations(3), 2 * np.tanh(outputs(observations(3))))


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (CLOSURE, "an anonymous function"),
        (obj("Flux.BatchNorm"), "BatchNorm"),
        (dense(W1, B1, "Main.#relu"), "relu, which Longrein cannot express"),  # The author's own function.
        (dense(W1, B1, wrap=lambda _: obj("CUDA.CuArray", 140_000)), r"cpu\(model\)"),
    ],
)
def test_what_cannot_be_expressed_is_refused(layer, message, save, load):
    with pytest.raises(InputError, match=message):
        load(save(chain(layer, HIDDEN, dense(W2, B2))), head="argmax")


def test_a_damaged_file_gives_a_policy_or_our_error(save, assert_survives_mutation):
    assert_survives_mutation(save(chain(HIDDEN, {"tag": "backref", "ref": 1}), [dense(W2, B2)]))
