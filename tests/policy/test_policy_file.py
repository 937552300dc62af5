import json
import shutil
import subprocess
import sys
from array import array
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

from longrein_base.errors import InputError
from longrein_policy import file
from longrein_policy.file import from_bytes, to_bytes, version_of
from longrein_policy.heads import BoxHead, ChoiceHead
from longrein_policy.history import stack_episode
from longrein_policy.inputs import Input, Normalizer
from longrein_policy.layers import Branch, Dense, Loop, Operation, Select
from longrein_policy.policy import Policy
from longrein_policy.probes import episode_actions
from policies import random_policy

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests/fixtures"
TINY = to_bytes(random_policy((Input((2,)),), (3,), memory="gru"))


def linear(weight, bias, head, normalizer=None):
    return Policy((Input((len(weight),)),), normalizer, (Dense(weight, bias),), head)


@pytest.mark.parametrize("squash", ["clip", "rescale"])
def test_a_saturated_action_is_exactly_the_bound(squash):
    assert linear([[0]], [5], BoxHead(squash, [-1], [1])).act([0]) == 1


def test_the_observation_clip_applies():
    policy = linear([[1]], [0], BoxHead("clip", [-np.inf], [np.inf]), Normalizer([3], [2], clip=10))
    assert policy.act([[203], [-197], [5]]).tolist() == [[10], [-10], [1]]


@pytest.mark.parametrize("squash", ["tanh", "rescale"])
def test_a_zero_output_is_the_middle_of_lopsided_bounds(squash):
    assert linear([[0, 0]], [0, 0], BoxHead(squash, [0, -3], [10, 1])).act([1]).tolist() == [5, -1]


def test_dict_keys_may_come_in_any_order_and_a_missing_one_is_named():
    policy = random_policy((Input((2,), ("z",)), Input((2,), ("a",))))
    action = policy.act({"z": [1, 2], "a": [3, 4]})
    assert (policy.act({"a": [3, 4], "extra": 0, "z": [1, 2]}) == action).all()
    assert (policy.act({"a": [1, 2], "z": [3, 4]}) != action).any()
    with pytest.raises(InputError, match="lacks the key 'z'"):
        policy.act({"a": [3, 4]})


def test_a_sole_key_may_be_left_out_whatever_holds_its_values():
    joints = random_policy((Input((2,), ("state",)),))
    for values in ([1, 2], (1, 2), array("f", [1, 2])):  # The last stands for an array of JAX or torch.
        assert (joints.act(values) == joints.act({"state": [1, 2]})).all()
    cell = random_policy((Input((), ("cell",), (3,)),))
    assert (cell.act(np.int64(2)) == cell.act({"cell": 2})).all()


@pytest.mark.parametrize(
    ("observation", "message"),
    [
        ([1, 2, 3], r"shape \(3,\); expected \(2,\)"),
        ([1, np.nan], "NaN"),
        ([1, 1e39], "too large for float32"),
        ([1, "2"], "array of numbers"),
        ([[1], [1, 2]], "equal length"),
        (None, "array of numbers"),
    ],
)
def test_a_bad_observation_never_gives_an_action(observation, message):
    with pytest.raises(InputError, match=message):
        random_policy((Input((2,)),)).act(observation)


def test_a_discrete_observation_outside_its_range_is_refused():
    policy = random_policy((Input((), categories=(3,), start=(5,)),))
    for value in (4, 8, 5.5):
        with pytest.raises(InputError, match=r"5\.\.7"):
            policy.act(value)


def test_predict_clears_the_memory_where_an_episode_starts():
    policy, observations = random_policy(memory="lstm"), np.ones((2, 17))
    first, state = policy.predict(observations, None)
    second, _ = policy.predict(observations, state, episode_start=np.array([True, False]), deterministic=True)
    assert (second[0] == first[0]).all()
    assert (second[1] != first[1]).any()
    assert (policy.predict(observations, state, episode_start=True)[0] == first).all()
    with pytest.raises(InputError, match="is recurrent"):
        policy.act(observations)


@pytest.mark.parametrize("kind", [{"history": 3}, {"memory": "gru"}, {"memory": "lstm"}])
@pytest.mark.parametrize("given", [{}, {"deterministic": True}, {"episode_start": [True, False]}])
def test_predict_never_starts_an_episode_unasked(kind, given):
    observations, stateless = np.ones((2, 17)), random_policy()
    with pytest.raises(InputError, match=r"action, state = policy.predict\(observation, state\)"):
        random_policy(**kind).predict(observations, **given)
    assert (stateless.predict(observations, **given)[0] == stateless.act(observations)).all()


def test_the_network_gets_the_last_frames_oldest_first_and_the_first_frame_fills_them():
    unbounded = BoxHead("clip", np.full(6, -np.inf), np.full(6, np.inf))
    policy = Policy((Input((2,)),), Normalizer(np.arange(6), np.ones(6)), (), unbounded, history=3)
    frames = np.array([[1, 2], [3, 4], [5, 6], [7, 8]])
    stacked = [[1, 2, 1, 2, 1, 2], [1, 2, 1, 2, 3, 4], [1, 2, 3, 4, 5, 6], [3, 4, 5, 6, 7, 8]]
    assert stack_episode(frames, 3).tolist() == stacked
    assert (episode_actions(policy, {"observation": frames}) + np.arange(6)).tolist() == stacked
    assert (policy.state_size, policy.is_recurrent) == (5, False)
    with pytest.raises(InputError, match="keeps a history"):
        policy.act(frames[0])


@pytest.mark.parametrize("memory", [None, "gru"])
def test_predict_clears_the_history_where_an_episode_starts(memory):
    policy = random_policy(memory=memory, history=3)
    _, state = policy.predict(np.zeros((2, 17)), state=None)
    second, _ = policy.predict(np.ones((2, 17)), state, episode_start=np.array([True, False]))
    fresh, _ = policy.predict(np.ones((2, 17)), episode_start=np.ones(2, bool))
    assert (second[0] == fresh[0]).all()
    assert (second[1] != fresh[1]).any()


@pytest.mark.parametrize("history", [0, 101, 2.0, True, "3"])
def test_a_history_past_the_limit_is_refused(history):
    with pytest.raises(InputError, match="history must be 1 to 100"):
        replace(random_policy(), history=history)


def test_a_stored_convolution_still_gives_the_actions_of_its_trainer():
    policy = from_bytes((FIXTURES / "policy-v2-images.safetensors").read_bytes(), "policy")  # It replays the probes.
    assert ([layer.kind for layer in policy.layers[:2]], policy.inputs[0].image) == (["conv", "conv"], "uint8")


@pytest.mark.parametrize("name", ["v1", "v1-robot", "v2", "v2-images", "v3"])
def test_a_released_file_is_written_again_byte_for_byte(name):
    data = (FIXTURES / f"policy-{name}.safetensors").read_bytes()
    assert to_bytes(from_bytes(data, "policy")) == data


def test_a_branch_gives_the_features_and_then_its_result_and_a_loop_keeps_its_last_outputs():
    product = Branch((Select([2, 0]), Operation("multiply")))
    running_sum = Loop((Select([3, 4]), Operation("add"), Select([0, 0])), 1)
    policy = Policy((Input((3,)),), None, (product, running_sum), BoxHead("clip", [-99], [99]))
    assert episode_actions(policy, {"observation": np.array([[2, 9, 3], [4, 9, -1]])}).tolist() == [[6], [2]]
    assert file.describe(policy)["format_version"] == 3


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([Select([17])], r"\(select\) takes 18 values, but it is given 17"),
        ([Operation("add")], "takes 18 values"),
        ([Branch(())] * 40, "not 1 to 67,108,864"),
        ([Loop((Select([0]),), 1)], "gives 0 values"),
    ],
)
def test_layers_that_do_not_fit_together_are_refused(layers, message):
    with pytest.raises(InputError, match=message):
        replace(random_policy(), layers=tuple(layers))


@given(
    st.lists(st.integers(1, 3), max_size=2),
    st.lists(st.integers(1, 5), max_size=2),
    st.sampled_from([None, "gru", "lstm"]),
    st.sampled_from(
        [BoxHead("tanh", [[0, -3]], [[10, 1]], "float64"), BoxHead("clip", 0, 9, "int8"), ChoiceHead((3,))]
    ),
    st.text(max_size=5),
    st.integers(1, 3),
)
def test_any_policy_round_trips(shape, hidden, memory, head, key, history):
    inputs = (Input(shape, (key, 0)), Input((2,), (key, 1), (2, 3), (-1, 4)))
    policy = random_policy(inputs, hidden, head, memory, env=key, env_kwargs={key: [1.5]}, history=history)
    data = to_bytes(policy)
    again = from_bytes(data, "policy")
    assert (to_bytes(again), version_of(again), again.inputs) == (data, version_of(policy), inputs)


@given(st.integers(0, len(TINY) - 1), st.integers(0, 255))
def test_a_changed_or_cut_file_is_refused_or_is_the_same_policy(position, mask):
    changed = TINY[:position] + (bytes([TINY[position] ^ mask]) + TINY[position + 1 :] if mask else b"")
    try:
        assert to_bytes(from_bytes(changed, "the file")) == TINY
    except InputError as error:
        assert str(error).startswith("the file ")


def test_foreign_newer_and_wrong_files_are_told_apart(monkeypatch):
    with pytest.raises(InputError, match="is not a policy file"):
        from_bytes(safetensors.numpy.save({"weight": np.zeros(2)}), "file")
    with pytest.raises(InputError, match="is damaged"):
        from_bytes(TINY[:100], "file")
    policy = random_policy()
    with pytest.raises(InputError, match="does not reproduce"):
        to_bytes(replace(policy, normalizer=None))
    with pytest.raises(InputError, match="NaN or infinite"):
        Dense([[np.nan]], [0])
    with monkeypatch.context() as patch:
        patch.setattr(file, "_oldest_format", lambda _: file.FORMAT_VERSION + 1)
        newer = to_bytes(random_policy(history=2))
    with pytest.raises(InputError, match="Upgrade Longrein"):
        from_bytes(newer, "file")


@pytest.mark.parametrize("hash_seed", ["1", "2"])
def test_a_released_file_gives_its_actions_with_only_numpy_and_safetensors(tmp_path, hash_seed):
    for package in (np, safetensors):
        for folder in Path(package.__file__).parents[1].glob(f"{package.__name__}*"):
            (tmp_path / folder.name).symlink_to(folder)
    shutil.copy(FIXTURES / "policy-v1.safetensors", tmp_path)
    expected = json.loads((FIXTURES / "policy-v1.json").read_text())
    script = (
        "import json, longrein; policy = longrein.load_policy('policy-v1.safetensors');"
        f"print(policy.step({expected['observation']})[0].tolist())"
    )
    path = ":".join(str(ROOT / folder) for folder in (".", "base", "cluster", "experiments", "policy", "training"))
    environment = {"PYTHONPATH": path, "PYTHONHASHSEED": hash_seed}
    output = subprocess.check_output([sys.executable, "-S", "-c", script], cwd=tmp_path, env=environment)
    np.testing.assert_allclose(json.loads(output), expected["action"], atol=1e-5)
