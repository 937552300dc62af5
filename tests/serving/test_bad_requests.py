import http.client
import json
import tracemalloc
from contextlib import closing, suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from websockets.exceptions import InvalidStatus

from longrein_base.errors import InputError
from longrein_serving import acting, open_inference
from longrein_serving.access import token_digest
from longrein_serving.json_arrays import from_lists
from longrein_serving.wire import MAX_BATCH, MAX_BODY_BYTES, MAX_DEPTH, check_depth

ACT = "/v1/policies/plain/act"
ZEROS = [0] * 17


def starting_with(number):
    return f'{{"observation": [{number}{", 0" * 16}]}}'


@pytest.mark.parametrize(
    ("name", "body", "status", "cause"),
    [
        ("plain", {"observation": [0] * 16}, 400, "has shape (16,); expected (17,)"),
        ("plain", {"observation": [ZEROS]}, 400, "goes under 'observations'"),
        ("plain", {"observations": ZEROS}, 400, "Each row of input 'observation' has shape ()"),
        ("plain", {"observations": [ZEROS, [0]]}, 400, "rows of different shapes"),
        ("plain", {"observations": []}, 400, "empty"),
        ("plain", {"observations": 3}, 400, "must be a list"),
        ("choice", {"observations": [0] * (MAX_BATCH + 1)}, 413, "limit is 4,096"),
        ("plain", {"observation": ZEROS, "observations": [ZEROS]}, 400, "either"),
        ("plain", {}, 400, "'observation'"),
        ("plain", {"observaton": ZEROS}, 400, "Did you mean 'observation'?"),
        ("plain", {"observation": {"x": ZEROS}}, 400, "only numbers"),
        ("plain", {"observation": ZEROS, "state": [0]}, 400, "no hidden state"),
        ("plain", ZEROS, 400, "JSON object"),
        ("plain", starting_with("NaN"), 400, "NaN"),
        ("plain", starting_with("-Infinity"), 400, "infinity"),
        ("plain", starting_with("1e39"), 400, "too large for float32"),
        ("plain", starting_with("1e999"), 400, "too large for float32"),
        ("plain", starting_with("9" * 400), 400, "too large for float32"),
        ("plain", starting_with('"1"'), 400, 'only numbers, not "1"'),
        ("plain", starting_with("null"), 400, "only numbers, not null"),
        ("plain", starting_with("0")[:-5], 400, "not valid JSON"),
        ("plain", "", 400, "not valid JSON"),
        ("plain", b'{"\xff": 1}', 400, "not valid JSON"),
        ("plain", b"\xff\xfe{", 400, "not valid JSON"),
        ("plain", '{"observation": ' + "[" * 5000 + "]" * 5000 + "}", 400, "nested deeper"),
        ("memory", {"observation": ZEROS, "state": [0, 0]}, 400, "'state' has shape (2,)"),
        ("memory", {"observation": ZEROS, "state": [float("nan")] * 32}, 400, "'state' holds NaN"),
        ("memory", {"observation": ZEROS, "state": [[0] * 32]}, 400, "state has shape (1, 32)"),
        ("keyed", {"observation": [0] * 6}, 400, "a dict that holds 'z'"),
        ("keyed", {"observations": {"z": [[0] * 3], "a": [[0] * 3] * 2}}, 400, "different batch sizes"),
        ("choice", {"observation": 1.5}, 400, "whole numbers in 0..4"),
        ("plian", {"observation": ZEROS}, 404, "There is no policy 'plian'. Did you mean 'plain'?"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_gets_its_cause_and_no_action(server, name, body, status, cause):
    response = server.post(f"/v1/policies/{name}/act", data=body if isinstance(body, str | bytes) else json.dumps(body))
    assert response.status_code == status
    assert list(response.json()) == ["error"]
    assert cause in response.json()["error"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_a_body_saved_by_windows_tools_gets_the_same_answer(server, encoding):
    assert server.post(ACT, data=starting_with(0).encode(encoding)).json() == server.act("plain", observation=ZEROS)


def test_a_callers_text_comes_back_short_and_only_as_json(server):
    response = server.get("/<script>%0d%0aX-Injected:1" + "x" * 5000)
    assert (response.status_code, response.headers["content-type"]) == (404, "application/json")
    assert "X-Injected" not in response.headers
    assert len(response.content) < 200


@pytest.mark.parametrize(
    ("header", "piece", "count", "status"),
    [
        (("Content-Length", str(10**12)), b"", 0, 413),
        (("Transfer-Encoding", "chunked"), b" " * 2**16, MAX_BODY_BYTES // 2**16 + 1, 413),
        (("Transfer-Encoding", "chunked"), b"[" * 100, 1, 400),
    ],
    ids=["declared", "long", "deep"],
)
def test_a_body_past_a_limit_is_refused_before_it_ends(server, header, piece, count, status):
    with closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=20)) as connection:
        connection.putrequest("POST", ACT)
        connection.putheader(*header)
        connection.endheaders()
        for _ in range(count):
            connection.send(b"%x\r\n%s\r\n" % (len(piece), piece))
        response = connection.getresponse()
        assert response.status == status
        assert "limit" in json.load(response)["error"]


@pytest.mark.parametrize(
    "body",
    [lambda: (b" " * 2**16 for _ in range(1600)), lambda: json.dumps({"observation": ["x" * 10**4] + [0] * 10**4})],
    ids=["100 MB", "a long string among numbers"],
)
def test_a_refusal_takes_little_memory(server, body):
    tracemalloc.start()
    try:
        assert server.post(ACT, data=body()).status_code in (400, 413)
        assert tracemalloc.get_traced_memory()[1] < 5 * MAX_BODY_BYTES
    finally:
        tracemalloc.stop()


def test_with_a_token_only_the_health_routes_are_open(serve, caller, policies, monkeypatch):
    monkeypatch.setenv("LONGREIN_TOKEN", "secret\n")
    server = serve({"plain": policies["plain"]}, token_digest=token_digest())
    holder = caller(server.url, "secret")
    for stranger in (server, caller(server.url, "secre"), caller(server.url, "sécret")):
        for template in holder.get("/openapi.json").json()["paths"]:
            status = stranger.get(template.format(name="plain", version="1")).status_code
            assert status == (200 if template.startswith("/v2/health/") else 401), template
        assert "LONGREIN_TOKEN" in stranger.post(ACT, data=starting_with(0)).json()["error"]
        with pytest.raises(InvalidStatus, match="401"), stranger.stream("plain"):
            pass
    assert len(holder.act("plain", observation=ZEROS)["action"]) == 6
    with holder.stream("plain") as socket:
        socket.send(bytes(68))
        assert len(socket.recv()) == 24


WORDS = st.sampled_from(["observation", "observations", "state", "reset", "inputs", "outputs", "name", "z", "a", "arm"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 4) | st.floats() | WORDS | st.text('[]{}"\\', max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=10,
)
TENSORS = st.fixed_dictionaries(
    {
        "name": st.sampled_from(["observation", "z", "a", "policy_state"]),
        "shape": st.lists(st.integers(0, 3), max_size=2),
        "datatype": st.just("FP32"),
        "data": st.lists(VALUES, max_size=3),
    }
)
REQUESTS = (
    st.fixed_dictionaries({"observation": VALUES}, optional={"state": VALUES})
    | st.fixed_dictionaries({"observations": VALUES})
    | st.fixed_dictionaries({"inputs": st.lists(TENSORS, max_size=2)})
    | VALUES
)


@given(st.binary(max_size=20) | REQUESTS.map(lambda request: json.dumps(request).encode()))
def test_any_body_gets_a_finite_answer_or_an_input_error(server, body):
    for served in server.app.policies.values():
        for protocol in (acting.act, open_inference.infer, lambda s, b: acting.Episode(s).answer_json(b, s)):
            with suppress(InputError):
                assert served.version in json.dumps(protocol(served, body), allow_nan=False)


@given(arrays(np.float32, array_shapes(min_dims=0, max_side=3), elements=st.floats(width=32, allow_nan=False)))
def test_arrays_cross_json_unchanged(array):
    np.testing.assert_array_equal(from_lists(json.loads(json.dumps(array.tolist())), "x"), array, strict=True)


@given(st.text('[]{}"\\ ', max_size=60), st.integers(MAX_DEPTH - 1, MAX_DEPTH + 1))
def test_only_brackets_outside_strings_count_as_nesting(text, depth):
    value = text
    for _ in range(depth):
        value = [text, value]
    refused = False
    try:
        check_depth(json.dumps(value).encode())
    except InputError:
        refused = True
    assert refused == (depth > MAX_DEPTH)
