"""No file runs code, and no file can crash, stall or exhaust the readers."""

import io
import os
import pickle
import zipfile

import numpy as np
import pytest
import safetensors.numpy
from flax import serialization, traverse_util
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from longrein import InputError
from longrein_base.storage import Location
from longrein_policy.importers.readers.files import read_file, read_settings
from longrein_policy.importers.readers.pickles import read_pickle

rng = np.random.default_rng(0)
PARAMS = {f"Dense_{n}": {"kernel": np.float32(rng.normal(size=(2, 2))), "bias": np.zeros(2, "f4")} for n in range(2)}

trees = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text()
    | st.binary()
    | arrays.arrays(
        arrays.floating_dtypes() | arrays.integer_dtypes(), arrays.array_shapes(min_dims=0, max_side=3)
    ).flatmap(lambda array: st.sampled_from([array, array.T, array.transpose(np.roll(np.arange(array.ndim), 1))])),
    lambda parts: st.lists(parts) | st.tuples(parts, parts) | st.dictionaries(st.text(), parts),
    max_leaves=8,
)


@settings(max_examples=60)
@given(trees, st.integers(2, 5))
def test_plain_data_reads_back_equal_in_every_protocol(tree, protocol):
    np.testing.assert_equal(read_pickle(pickle.dumps(tree, protocol)), tree)


@pytest.mark.parametrize("is_zip", [True, False])
def test_torch_views_and_number_types_read_back_equal(is_zip, tmp_path):
    torch = pytest.importorskip("torch")
    flat = torch.arange(24.0)
    tensors = [flat[4:].reshape(4, 5).T, flat[1::3], flat[7], flat.bfloat16(), flat.half(), flat.long(), flat > 3]
    torch.save([*tensors, torch.nn.Parameter(flat)], tmp_path / "f", _use_new_zipfile_serialization=is_zip)
    np.testing.assert_equal(read_file(Location(str(tmp_path / "f"))), [x.double().numpy() for x in (*tensors, flat)])


def test_code_in_a_checkpoint_or_its_side_files_never_runs(tmp_path, load):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "trap_env.py").write_text(f"import os; os.mkdir({str(tmp_path / 'ran')!r})")
    (tmp_path / "f").write_bytes(pickle.dumps({"params": PARAMS, "extra": Trap(), "env_name": "trap_env:Trap-v0"}))
    (tmp_path / "s.yaml").write_text(f"a: !!python/object/apply:os.mkdir [{tmp_path / 'ran'}]")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        assert load(tmp_path / "f", activation="relu")[0].env is None
    assert read_settings(Location(str(tmp_path / "s.yaml"))) == {"a": [str(tmp_path / "ran")]}
    assert not (tmp_path / "ran").exists()


def zipped(members):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return file.getvalue()


def doubled(times):
    tree = ()
    for _ in range(times):
        tree = (tree, tree)
    return pickle.dumps(tree, 2)


BAD_FILES = {
    "its format is unknown": lambda: b"\x89PNG\r\n\x1a\n" + bytes(100),
    "Git LFS pointer": lambda: b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n",
    "holds no network": lambda: pickle.dumps({"returns": np.ones(3)}),
    "another kind of zip": lambda: zipped({"notes.txt": "hello"}),
    "Stable Baselines 2, for": lambda: zipped({"data": "{}", "parameters": "", "parameter_list": "[]"}),
    "it is a model of Stable Baselines 2": lambda: pickle.dumps(({"policy": 0, "gamma": 1, "n_envs": 1}, [np.ones(2)])),
    "JLD2": lambda: b"HDF5-based Julia Data Format, version 0.1.1" + bytes(100),
    "f is cut short": lambda: pickle.dumps(PARAMS)[:200],
    "zip archive that is cut short": lambda: zipped({"a/data.pkl": pickle.dumps(PARAMS)})[:-40],
    "is cut short": lambda: b"\x80\x04\x8e" + (2**40).to_bytes(8, "little") + b"abc",
    "nested deeper": lambda: b"\x80\x02)" + b"\x85" * 10_000 + b".",
    "expands past": lambda: doubled(60),
    "no network with": lambda: b"\x80\x02}" + doubled(60)[2:-1] + b"Nsr\xff\xff\xff\x7f.",  # As a key; a far memo.
    "unpacks to more": lambda: zipped({"a/data.pkl": bytes(2**26 + 2**23)}),
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_file_is_refused_quickly_with_its_cause(message, tmp_path, assert_refused_cheaply):
    (tmp_path / "f").write_bytes(BAD_FILES[message]())
    assert_refused_cheaply(tmp_path / "f", message, most_bytes=2**25)


def test_a_huge_file_a_stretched_tensor_and_a_yaml_bomb_are_refused(tmp_path, load):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(2**31)
    with pytest.raises(InputError, match="larger than the limit"):
        load(tmp_path / "huge")
    lines = [f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]" for n in range(60)]
    (tmp_path / "s.yaml").write_text("\n".join(["a0: &a0 {x: 1}", *lines]))
    with pytest.raises(InputError, match="expands past"):
        read_settings(Location(str(tmp_path / "s.yaml")))
    torch = pytest.importorskip("torch")
    torch.save({"actor_mean.0.weight": torch.ones(1).expand(10**6, 10**6)}, tmp_path / "f")
    with pytest.raises(InputError, match="expands past"):
        load(tmp_path / "f")


def test_an_empty_file_and_a_folder_without_a_checkpoint_say_so(tmp_path, load):
    (tmp_path / "f").touch()
    with pytest.raises(InputError, match="it is empty"):
        load(tmp_path / "f")
    (tmp_path / "log.pkl").write_bytes(pickle.dumps([1, 2]))
    (tmp_path / "loop").symlink_to(tmp_path)
    with pytest.raises(InputError, match="no checkpoint"):
        load(tmp_path)


CONTAINERS = {
    "pickle 2": lambda: pickle.dumps(PARAMS, 2),
    "pickle 5": lambda: pickle.dumps(PARAMS, 5),
    "msgpack": lambda: serialization.to_bytes(PARAMS),
    "safetensors": lambda: safetensors.numpy.save(traverse_util.flatten_dict(PARAMS, sep=",")),
}


@pytest.mark.parametrize("container", [*CONTAINERS, "npz"])
def test_a_damaged_tree_gives_a_policy_or_our_error(container, tmp_path, assert_survives_mutation):
    if container == "npz":
        np.savez(tmp_path / "f.npz", **traverse_util.flatten_dict(PARAMS, sep="/"))
    else:
        (tmp_path / "f.npz").write_bytes(CONTAINERS[container]())
    assert_survives_mutation(tmp_path / "f.npz", activation="relu")


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_damaged_torch_file_gives_a_policy_or_our_error(is_zip, tmp_path, assert_survives_mutation):
    torch = pytest.importorskip("torch")
    state = torch.nn.ModuleDict({"network": torch.nn.Sequential(torch.nn.Linear(2, 2))}).state_dict()
    torch.save(state, tmp_path / "f", _use_new_zipfile_serialization=is_zip)
    assert_survives_mutation(tmp_path / "f")
