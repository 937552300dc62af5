import json
import subprocess
import sys
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import longrein
from commands import FIXTURES
from commands import longrein as command
from longrein_base.storage import Location
from longrein_policy.exporters import exporter_for
from longrein_policy.exporters.signature import example
from longrein_policy.file import save_policy, version_of
from longrein_policy.heads import BoxHead, ChoiceHead
from longrein_policy.inputs import Input
from longrein_policy.policy import Probes
from longrein_policy.probes import with_own_probes
from policies import NESTED, every_layer, random_policy


def two_memories():
    gru, lstm = (random_policy(NESTED, (8,), ChoiceHead((3, 5), (2,), (0, -2)), kind) for kind in ("gru", "lstm"))
    return with_own_probes(replace(gru, layers=(*gru.layers[:-1], *lstm.layers[-2:])))


POLICIES = {
    "every layer": every_layer,
    "two memories": two_memories,
    "history": lambda: random_policy(NESTED, (8,), memory="gru", history=3),
    "float64 bounds": lambda: random_policy(head=BoxHead("tanh", [[0, -3], [-0.1, 1]], [[10, 1], [0.1, 2]], "float64")),
    "rescaled integers": lambda: random_policy(head=BoxHead("rescale", [-5, 0], [5, 9], "int32")),
}
GUARDED_ONLY = {
    "tanh": lambda: random_policy(hidden=(4,), head=BoxHead("tanh", [-1], [1])),
    "image": lambda: random_policy((Input((4, 4), image="float32"),), (4,), ChoiceHead((3,), dtype="uint8")),
    "whole bytes": lambda: random_policy(hidden=(4,), head=BoxHead("rescale", [0], [255], "uint8")),
}


def runner(path):
    """The file's metadata, and a function from input arrays to output arrays, with only its own runtime."""
    if path.suffix == ".onnx":
        onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
        onnx.checker.check_model(path, full_check=True)
        session = onnxruntime.InferenceSession(path)
        names = [spec.name for spec in session.get_inputs()]
        about = session.get_modelmeta().custom_metadata_map["longrein"]
        return names, json.loads(about), lambda *arrays: session.run(None, dict(zip(names, arrays, strict=True)))
    torch, extra = pytest.importorskip("torch"), {"longrein.json": ""}
    program = torch.export.load(path, extra_files=extra)
    module = program.module()

    def run(*arrays):
        outputs = module(*map(torch.from_numpy, arrays))
        return [output.numpy() for output in (outputs if isinstance(outputs, tuple) else [outputs])]

    return list(program.graph_signature.user_inputs), json.loads(extra["longrein.json"]), run


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """`exported(name, suffix)` gives a policy, its exported file and that file's `runner`. Each is exported once."""

    @cache
    def export(name, suffix):
        pytest.importorskip("onnxruntime" if suffix == ".onnx" else "torch")
        policy, folder = (POLICIES | GUARDED_ONLY)[name](), tmp_path_factory.mktemp("export")
        save_policy(policy, Location(str(folder / "policy.safetensors")))
        longrein.export(folder / "policy.safetensors", folder / f"out{suffix}")
        return policy, folder / f"out{suffix}", runner(folder / f"out{suffix}")

    return export


@pytest.fixture
def saved(tmp_path):
    save_policy(random_policy(env="HalfCheetah-v5", env_kwargs={"frame_skip": 5}), Location(str(tmp_path / "policy")))
    return tmp_path / "policy"


@pytest.mark.parametrize("suffix", [".onnx", ".pt2"])
@pytest.mark.parametrize("name", POLICIES)
def test_an_export_acts_as_the_policy_does(name, suffix, exported, observations):
    policy, file, (names, about, run) = exported(name, suffix)
    rng = np.random.default_rng(0)
    assert about["version"] == version_of(policy)
    separator = "." if suffix == ".onnx" else "_"
    assert names == (["state", f"goal{separator}cell", "state_"] if policy.state_size else ["observation"])
    assert b"longrein_policy/exporters" not in file.read_bytes()

    state, memory = None, [np.zeros((12, policy.state_size), np.float32)] * bool(policy.state_size)
    for _ in range(3):
        batch = {
            spec.name: rng.integers(spec.categories, size=(12, 2)) + spec.start
            if spec.categories
            else rng.permutation(observations(*spec.shape))
            for spec in policy.inputs
        }
        expected, state = policy.step(batch, state)
        action, *memory = run(*batch.values(), *memory)
        assert action.dtype == expected.dtype
        assert np.ptp(expected, axis=0).max() > 0.1
        np.testing.assert_allclose(action, expected, atol=1e-3 if name == "every layer" else 1e-5)
        if isinstance(policy.head, BoxHead):
            assert ((policy.head.low <= action) & (action <= policy.head.high)).all()
    if state is not None:
        np.testing.assert_allclose(memory[0], state, atol=1e-5)


INVALID_ACTIONS = {"tanh": np.nan, "two memories": -(2**63), "history": np.nan, "image": 255, "whole bytes": -(2**63)}


@pytest.mark.parametrize("suffix", [".onnx", ".pt2"])
@pytest.mark.parametrize("name", INVALID_ACTIONS)
def test_an_unusable_observation_gives_no_valid_action_and_spares_the_state_and_other_rows(name, suffix, exported):
    policy, _, (_, _, run) = exported(name, suffix)
    good = example(policy, 4, row=2)
    good[len(policy.inputs) :] = run(*good)[1:]
    expected = run(*good)
    for index, array in enumerate(good):  # Each input in turn, and the state.
        given = [part.copy() for part in good]
        given[index].reshape(4, -1)[1:, -1] = [np.nan, np.inf, -np.inf] if array.dtype.kind == "f" else [2, -3, 99]
        action, *state = run(*given)
        np.testing.assert_array_equal(action[1:], INVALID_ACTIONS[name])
        np.testing.assert_array_equal(action[0], expected[0][0])
        if state:
            np.testing.assert_array_equal(state[0], [expected[1][0], *given[-1][1:]])


def test_a_released_onnx_export_still_opens():
    pytest.importorskip("onnx")
    expected = json.loads((FIXTURES / "policy-v1.json").read_text())
    action, _ = longrein.load_policy(FIXTURES / "policy-v1.onnx").step(expected["observation"])
    np.testing.assert_allclose(action, expected["action"], atol=1e-5)


@pytest.mark.parametrize("suffix", [".safetensors", ".onnx", ".pt2", ".c"])
def test_an_export_that_misses_the_probes_is_refused(suffix):
    pytest.importorskip({".onnx": "onnxruntime", ".pt2": "torch"}.get(suffix, "safetensors"))
    policy = random_policy(hidden=(4,))
    wrong = replace(policy, probes=Probes(policy.probes.observations, policy.probes.actions + 0.05))
    with pytest.raises(longrein.LongreinError, match="does not reproduce"):
        exporter_for(Location(f"out{suffix}"))(wrong)


def test_a_failed_export_leaves_the_old_file_and_nothing_else(saved, tmp_path):
    (tmp_path / "out.safetensors").write_bytes(b"old")
    saved.write_bytes(saved.read_bytes()[:-9])
    assert "is damaged" in command("export", saved, "-o", tmp_path / "out.safetensors", code=2).stderr
    assert (tmp_path / "out.safetensors").read_bytes() == b"old"
    assert len(list(tmp_path.iterdir())) == 2


def test_an_unknown_extension_and_the_source_itself_are_refused(saved, tmp_path):
    with pytest.raises(longrein.InputError, match=r"\.safetensors, \.onnx, \.pt2"):
        longrein.export(saved, tmp_path / "out.zip")
    source = saved.rename(tmp_path / "a.safetensors")
    with pytest.raises(longrein.InputError, match="is the source itself"):
        longrein.export(source, tmp_path / "." / "a.safetensors")


def test_inspect_describes_the_policy_in_text_and_in_strict_json(tmp_path):
    head = BoxHead("clip", [-np.inf, 0], [2, np.inf])
    policy = random_policy(hidden=(8,), head=head, memory="gru", origin={"assumptions": ["It is \x1b[2J tanh."]})
    save_policy(policy, Location(str(tmp_path / "p")))
    text = command("inspect", tmp_path / "p").stdout
    assert "dense 8, tanh, gru 8, dense 2" in text
    assert "It is \\x1b[2J tanh." in text
    about = json.loads(command("inspect", tmp_path / "p", "--json").stdout, parse_constant=pytest.fail)
    assert (about["head"]["low"], about["head"]["high"], about["state_size"]) == ([None, 0], [2, None], 8)


def test_options_for_a_policy_file_are_applied_or_refused(saved, load):
    assert load(saved, env="HalfCheetah-v5")[0].env_kwargs == {"frame_skip": 5}
    policy, told = load(saved, env="Walker2d-v5")
    assert (policy.env, policy.env_kwargs, policy.control_period) == ("Walker2d-v5", {}, pytest.approx(0.008))
    assert "frame_skip" in told
    with pytest.raises(longrein.InputError, match="does not fit Pendulum-v1"):
        load(saved, env="Pendulum-v1")
    with pytest.raises(longrein.InputError, match="Leave out --activation"):
        load(saved, activation="relu")
    with pytest.raises(longrein.InputError, match="Did you mean 'activation'"):
        load(saved, activaton="relu")


def test_a_policy_file_needs_only_numpy_and_safetensors_and_a_missing_extra_is_named(saved):
    script = """
import sys
sys.modules.update(dict.fromkeys(["onnx", "torch"]))
before = set(sys.modules)
import longrein
longrein.load_policy(sys.argv[1]).act([0] * 17)
added = {name.partition(".")[0] for name in set(sys.modules) - before if "longrein" not in name}
print(sorted(added - sys.stdlib_module_names))
for suffix in ("onnx", "pt2"):
    try:
        longrein.export(sys.argv[1], f"{sys.argv[1]}.{suffix}")
    except longrein.InputError as error:
        print(error)
"""
    lines = subprocess.run([sys.executable, "-c", script, saved], capture_output=True, text=True).stdout.splitlines()
    assert lines[0] == "['numpy', 'safetensors']"
    assert "pip install '.[onnx]'" in lines[1]
    assert "pip install '.[torch]'" in lines[2]
