import json
from contextlib import ExitStack

import numpy as np
import pytest
from websockets.exceptions import InvalidStatus

from commands import wait_for
from longrein_policy.file import to_bytes, version_of
from longrein_policy.probes import episode_actions
from longrein_serving.app import MAX_SOCKETS
from longrein_serving.served import Served
from longrein_serving.wire import MAX_BODY_BYTES
from policies import random_policy


def ask(socket, frame):
    """Arrays travel as binary frames, and dicts as text."""
    if isinstance(frame, np.ndarray):
        frame = frame.astype("<f4").tobytes()
    socket.send(json.dumps(frame) if isinstance(frame, dict) else frame)
    answer = socket.recv(30)
    return json.loads(answer) if isinstance(answer, str) else np.frombuffer(answer, "<f4")


def test_binary_and_text_frames_share_one_memory_until_a_reset(server, policies, observations):
    expected = episode_actions(policies["memory"], {"observation": observations})
    version = version_of(policies["memory"])
    with server.stream("memory") as socket:
        assert socket.response.headers["Longrein-Version"] == version
        for step, (observation, action) in enumerate(zip(observations, expected, strict=True)):
            if step % 2:
                assert ask(socket, {"observation": observation.tolist()}) == {
                    "action": list(action),
                    "version": version,
                }
            else:
                np.testing.assert_array_equal(ask(socket, observation), action)
        assert ask(socket, {"reset": True}) == {"version": version}
        np.testing.assert_array_equal(ask(socket, observations[0]), expected[0])
        assert ask(socket, {"reset": True, "observation": observations[0].tolist()})["action"] == list(expected[0])


def test_a_binary_frame_holds_the_inputs_in_the_listed_order(server, policies):
    assert [spec["name"] for spec in server.get("/v1/policies/nested").json()["inputs"]] == ["state", "arm.0", "arm.1"]
    expected, _ = policies["nested"].step({"state": [[1, 2], [3, 4]], "arm": (2, [5, 6, 7])})
    with server.stream("nested") as socket:
        np.testing.assert_allclose(ask(socket, np.array([1, 2, 3, 4, 2, 5, 6, 7])), expected.ravel(), atol=1e-6)
    with server.stream("choice") as socket:
        assert list(ask(socket, np.array([3]))) == [policies["choice"].act(3)]


@pytest.mark.parametrize(
    ("frame", "cause"),
    [
        (bytes(64), "has 64 bytes; expected 68"),
        (b"", "has 0 bytes"),
        (np.full(17, np.nan), "NaN"),
        ("{", "not valid JSON"),
        (" " * (MAX_BODY_BYTES + 1), "larger than the limit"),
        ({}, "needs"),
        ({"reset": "yes"}, "needs"),
        ({"reset": True, "observation": [0]}, "has shape (1,)"),
        ({"observation": [0] * 17, "state": None}, "Unknown key 'state'"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_a_bad_frame_gets_its_cause_and_leaves_the_episode_as_it_was(server, policies, observations, frame, cause):
    expected = episode_actions(policies["memory"], {"observation": observations[:2]})
    with server.stream("memory") as socket:
        ask(socket, observations[0])
        answer = ask(socket, frame)
        assert list(answer) == ["error"]
        assert cause in answer["error"]
        np.testing.assert_array_equal(ask(socket, observations[1]), expected[1])


def test_an_unknown_policy_is_named_in_the_handshake(server):
    with pytest.raises(InvalidStatus, match="404") as refusal, server.stream("plian"):
        pass
    assert "Did you mean 'plain'?" in json.loads(refusal.value.response.body)["error"]


def test_an_episode_keeps_its_version_and_the_next_takes_the_newest(serve, observations):
    old, new = (random_policy(memory="gru", seed=seed) for seed in (1, 2))
    server = serve({"default": old})
    with server.stream("default") as socket:
        ask(socket, observations[0])
        server.app.policies["default"] = Served.load("default", to_bytes(new))
        assert server.act("default", observation=[0] * 17)["version"] == version_of(new)
        np.testing.assert_array_equal(
            ask(socket, observations[1]), episode_actions(old, {"observation": observations[:2]})[1]
        )
        assert ask(socket, {"reset": True}) == {"version": version_of(new)}
        np.testing.assert_array_equal(ask(socket, observations[0]), new.step(observations[0])[0])


def test_sockets_past_the_limit_are_refused_until_one_closes(serve, policies):
    server = serve({"plain": policies["plain"]})
    with ExitStack() as stack:
        idle = [stack.enter_context(server.stream("plain")) for _ in range(MAX_SOCKETS)]
        with pytest.raises(InvalidStatus, match="429"), server.stream("plain"):
            pass
        idle[0].close()
        wait_for(lambda: server.metric('longrein_open_sockets{policy="plain"}') == MAX_SOCKETS - 1, 30)
        with server.stream("plain") as socket:
            assert ask(socket, np.zeros(17)).shape == (6,)
