"""Images travel as bytes."""

import base64
import json

import numpy as np
import pytest

import longrein
from longrein_policy.inputs import Input
from longrein_policy.probes import episode_actions
from policies import random_policy

RNG = np.random.default_rng(0)
EPISODE = {
    "eye": RNG.integers(4, size=(3, 5, 3), dtype=np.uint8),
    "arm": RNG.random((3, 2), np.float32),
    "depth": RNG.random((3, 2, 2), np.float32),
}
STEPS = [{name: rows[step] for name, rows in EPISODE.items()} for step in range(3)]


def as_json(step):
    images = {name: base64.b64encode(step[name].tobytes()).decode() for name in ("eye", "depth")}
    return images | {"arm": step["arm"].tolist()}


def test_over_http_they_are_base64_and_so_is_the_state(server, policies):
    state = None
    for step, expected in zip(STEPS, episode_actions(policies["camera"], EPISODE), strict=True):
        answer = server.act("camera", observation=as_json(step), state=state)
        assert answer["action"] == list(expected)
        state = answer["state"]
        assert len(base64.b64decode(state)) == 4 * policies["camera"].state_size


def test_a_sole_image_needs_no_key(serve):
    policy = random_policy((Input((5, 3), ("eye",), image="uint8"),))
    server, images = serve({"eye": policy}), [as_json(step)["eye"] for step in STEPS]
    assert server.act("eye", observation=images[0])["action"] == policy.act(STEPS[0]).tolist()
    assert server.act("eye", observations=images)["actions"] == policy.act(EPISODE).tolist()


def test_in_a_binary_frame_a_uint8_pixel_is_one_byte(server, policies):
    inputs = server.get("/v1/policies/camera").json()["inputs"]
    assert [spec.get("image") for spec in inputs] == ["uint8", None, "float32"]
    with server.stream("camera") as socket:
        for step, expected in zip(STEPS, episode_actions(policies["camera"], EPISODE), strict=True):
            socket.send(b"".join(array.tobytes() for array in step.values()))
            np.testing.assert_array_equal(np.frombuffer(socket.recv(30), "<f4"), expected)
        socket.send(bytes(4 * 21))
        assert "expected 39: 15 uint8, then 2 little-endian float32" in json.loads(socket.recv(30))["error"]


@pytest.mark.parametrize("observation", [STEPS[0], EPISODE, STEPS[0] | {"eye": STEPS[0]["eye"] + 0.5}])
def test_the_client_acts_as_the_policy_does(observation, server, policies):
    theirs = ours = None
    with longrein.Client(server.url, "camera") as client:
        for _ in range(2):
            action, theirs = client.step(observation, theirs)
            expected, ours = policies["camera"].step(observation, ours)
            np.testing.assert_allclose(action, expected, atol=1e-6)
            np.testing.assert_array_equal(theirs, ours, strict=True)


@pytest.mark.parametrize(
    ("change", "state", "cause"),
    [
        ({"eye": "AAAA"}, None, "'eye' has 3 bytes; expected 15"),
        ({"eye": "an image é"}, None, "or be base64"),
        ({"arm": "AAAAAAAAAAA="}, None, "must hold only numbers"),
        ({"depth": base64.b64encode(bytes([255] * 16)).decode()}, None, "NaN"),
        ({}, "AAAA", "'state' has 3 bytes"),
    ],
)
def test_bad_bytes_are_refused_by_name(change, state, cause, server):
    response = server.post("/v1/policies/camera/act", json={"observation": as_json(STEPS[0]) | change, "state": state})
    assert response.status_code == 400
    assert cause in response.json()["error"]
