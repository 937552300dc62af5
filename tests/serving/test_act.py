import json

import numpy as np
import pytest
from jsonschema import Draft202012Validator
from openapi_spec_validator import validate
from prometheus_client.parser import text_string_to_metric_families

from longrein import Client
from longrein_policy.file import version_of
from longrein_policy.heads import BoxHead
from longrein_policy.inputs import Input
from longrein_policy.layers import Dense
from longrein_policy.policy import Policy
from longrein_policy.probes import with_own_probes

NESTED = {"state": [[1, 2], [3, 4]], "arm": [2, [0.1, 0.2, 0.3]]}


def test_http_agrees_with_the_file_also_after_1000_other_requests(server, policies, observations):
    expected = policies["plain"].act(observations)
    before = server.act("plain", observations=observations.tolist())
    with Client(server.url, "plain") as client:
        for other in np.random.default_rng(1).normal(50, 10, (1000, 17)):
            client.act(other)
    assert server.act("plain", observations=observations.tolist()) == before
    assert before.keys() == {"actions", "version"}
    np.testing.assert_allclose(before["actions"], expected, atol=1e-5)
    singles = [server.act("plain", observation=row.tolist())["action"] for row in observations]
    np.testing.assert_allclose(singles, expected, atol=1e-5)


def test_a_zero_output_is_the_middle_of_uneven_bounds(serve):
    head = BoxHead("tanh", np.array([0, -3]), np.array([10, 1]))
    policy = with_own_probes(Policy((Input((1,)),), None, (Dense(np.zeros((1, 2)), np.zeros(2)),), head))
    answer = serve({"default": policy}).act("default", observation=[7])
    assert answer == {"action": [5, -1], "state": None, "version": version_of(policy)}


def test_the_order_of_keys_does_not_matter_and_a_missing_one_is_named(server, policies):
    z, a = [1, 2, 3], [-1, 0, 0.5]
    expected = policies["keyed"].act({"z": z, "a": a}).tolist()
    assert server.act("keyed", observation={"z": z, "a": a})["action"] == expected
    assert server.act("keyed", observation={"a": a, "privileged": [0], "z": z})["action"] == expected
    assert server.act("keyed", observation={"z": a, "a": z})["action"] != expected
    refused = server.post("/v1/policies/keyed/act", json={"observation": {"a": a}})
    assert (refused.status_code, refused.json()) == (400, {"error": "The observation lacks the key 'z'."})


def test_a_batch_of_dicts_is_a_list_of_objects_or_an_object_of_lists(server, policies):
    z, a = np.random.default_rng(0).normal(size=(2, 4, 3)).tolist()
    expected = policies["keyed"].act({"z": z, "a": a}).tolist()
    assert server.act("keyed", observations={"z": z, "a": a})["actions"] == expected
    assert (
        server.act("keyed", observations=[{"z": i, "a": j} for i, j in zip(z, a, strict=True)])["actions"] == expected
    )


def test_a_policy_that_reads_one_key_also_takes_its_array_alone(server, policies):
    observation = np.linspace(-1, 1, 17).tolist()
    expected = policies["one-key"].act({"state": observation}).tolist()
    assert server.act("one-key", observation=observation)["action"] == expected
    assert server.act("one-key", observations=[observation])["actions"] == [pytest.approx(expected, abs=1e-6)]


def test_discrete_actions_are_whole_numbers(server, policies):
    expected = policies["choice"].act(np.arange(5)).tolist()
    actions = [server.act("choice", observation=n)["action"] for n in range(5)]
    assert actions == server.act("choice", observations=[0, 1, 2, 3, 4])["actions"] == expected
    assert {type(action) for action in actions} == {int}


def test_a_batch_carries_one_state_for_each_row(server, policies, observations):
    state = local = None
    for batch in observations.reshape(8, 4, 17):
        answer = server.act("memory", observations=batch.tolist(), state=state)
        actions, local = policies["memory"].step(batch, local)
        state = answer["state"]
        np.testing.assert_array_equal(answer["actions"], actions)


def test_the_listing_describes_each_policy(server, policies):
    listed = server.get("/v1/policies").json()["policies"]
    assert [entry["name"] for entry in listed] == list(policies)
    assert listed[0] == server.get("/v1/policies/plain").json()
    assert listed[0] == {
        "name": "plain",
        "version": version_of(policies["plain"]),
        "inputs": [{"name": "observation", "shape": [17], "path": [], "categories": [], "start": []}],
        "action": {"shape": [6], "dtype": "float32", "low": [-1] * 6, "high": [1] * 6},
        "history": 1,
        "robot": None,
        "state_size": 0,
        "control_period": 0.05,
        "env": "HalfCheetah-v5",
    }


def test_an_infinite_bound_is_null_because_json_has_no_infinity(server):
    action = json.loads(server.get("/v1/policies/nested").text, parse_constant=pytest.fail)["action"]
    assert (action["low"], action["high"]) == ([[None, 0]], [[None, 1]])


def test_the_openapi_document_is_valid_and_true(server, policies):
    document = server.get("/openapi.json").json()
    validate(document)

    def check(schema, value):
        Draft202012Validator({"$ref": f"#/components/schemas/{schema}", **document}).validate(value)

    for name in policies:
        check("Policy", server.get(f"/v1/policies/{name}").json())
    for name, request in [
        ("choice", {"observation": 1, "state": None}),
        ("nested", {"observation": NESTED}),
        ("nested", {"observations": [NESTED, NESTED]}),
    ]:
        check("ActRequest", request)
        check("ActAnswer", server.act(name, **request))
    for template, methods in document["paths"].items():
        status = server.get(template.format(name="plain", version=version_of(policies["plain"]))).status_code
        assert status == (405 if "post" in methods else 426 if template.endswith("stream") else 200), template


def test_metrics_count_answers_errors_and_latency_for_each_policy(serve, policies):
    server = serve({name: policies[name] for name in ("plain", "choice")})
    for _ in range(3):
        server.act("choice", observation=1)
    server.post("/v1/policies/choice/act", json={"observation": 9})
    server.post('/v1/policies/made"up/act', json={})
    with server.stream("plain") as socket:
        for frame in (bytes(68), bytes(3)):
            socket.send(frame)
            socket.recv()
        page = server.get("/metrics")
    assert page.headers["content-type"].startswith("text/plain")
    samples = {
        (sample.name.removeprefix("longrein_"), *(value for _, value in sorted(sample.labels.items()))): sample.value
        for family in text_string_to_metric_families(page.text)
        for sample in family.samples
    }
    expected = {
        ("requests_total", "choice"): 3,
        ("requests_total", "plain"): 1,
        ("errors_total", "choice", "400"): 1,
        ("errors_total", "plain", "400"): 1,
        ("errors_total", "", "404"): 1,
        ("latency_seconds_bucket", "+Inf", "choice"): 3,
        ("open_sockets", "plain"): 1,
        ("policy_info", "plain", version_of(policies["plain"])): 1,
    }
    assert {key: samples[key] for key in expected} == expected
    assert samples["latency_seconds_sum", "choice"] > 0
    assert "made" not in page.text
