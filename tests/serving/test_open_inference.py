import numpy as np
import pytest
import tritonclient.http as triton
import yaml
from jsonschema import Draft4Validator

from commands import SHARED
from longrein_policy.file import version_of
from longrein_policy.probes import episode_actions

SPEC = SHARED / "specs/open-inference-protocol/open_inference_rest.yaml"
INFER = "/v2/models/plain/infer"


def tensor(**changes):
    return {"name": "observation", "shape": [1, 17], "datatype": "FP32", "data": [0] * 17, **changes}


def triton_input(name, array, binary=False):
    given = triton.InferInput(name, list(array.shape), triton.np_to_triton_dtype(array.dtype))
    return given.set_data_from_numpy(array, binary_data=binary)


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as connected:
        yield connected


def test_tritonclient_reads_health_and_metadata(client, policies):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.is_model_ready("plain", version_of(policies["plain"]))
    assert not client.is_model_ready("plain", "1")
    assert not client.is_model_ready("absent")
    assert client.get_server_metadata()["name"] == "longrein"
    metadata = client.get_model_metadata("choice")
    assert metadata["inputs"] == [{"name": "observation", "datatype": "INT64", "shape": [-1]}]
    assert metadata["outputs"] == [{"name": "action", "datatype": "INT64", "shape": [-1]}]


def test_tritonclient_gets_the_files_actions(client, policies, observations):
    result = client.infer("plain", [triton_input("observation", observations)], request_id="r1")
    np.testing.assert_array_equal(result.as_numpy("action"), policies["plain"].act(observations), strict=True)
    assert result.get_response()["id"] == "r1"
    assert result.get_response()["model_version"] == version_of(policies["plain"])
    choices = client.infer("choice", [triton_input("observation", np.arange(5))]).as_numpy("action")
    np.testing.assert_array_equal(choices, policies["choice"].act(np.arange(5)), strict=True)


def test_tritonclient_carries_the_memory(client, policies, observations):
    memory = []
    for row, action in zip(
        observations, episode_actions(policies["memory"], {"observation": observations}), strict=True
    ):
        result = client.infer("memory", [triton_input("observation", row[None]), *memory])
        memory = [triton_input("policy_state", result.as_numpy("policy_state"))]
        np.testing.assert_allclose(result.as_numpy("action"), [action], atol=1e-5)


def test_only_the_outputs_asked_for_come_back(server):
    answer = server.post("/v2/models/memory/infer", json={"inputs": [tensor()], "outputs": [{"name": "action"}]})
    assert [output["name"] for output in answer.json()["outputs"]] == ["action"]


def test_binary_tensors_are_refused_with_the_fix(client, observations):
    with pytest.raises(triton.InferenceServerException, match="binary_data=False"):
        client.infer("plain", [triton_input("observation", observations, binary=True)])


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        ({}, "inputs: Field required"),
        ({"inputs": []}, "lacks the input 'observation'"),
        ({"inputs": [tensor(), tensor()]}, "given twice"),
        ({"inputs": [tensor(name="observations")]}, "Did you mean 'observation'?"),
        ({"inputs": [tensor(shape=[17, 1])]}, "has shape (17, 1)"),
        ({"inputs": [tensor(shape=[2, 17])]}, "declares shape (2, 17), but its data has shape (17,)"),
        ({"inputs": [tensor(shape=[-1, 17])]}, "inputs.0.shape.0"),
        ({"inputs": [tensor(datatype="BYTES")]}, "inputs.0.datatype"),
        ({"inputs": [tensor(data=[1e39] * 17)]}, "too large for float32"),
        ({"inputs": [tensor()], "outputs": [{"name": "value"}]}, "Unknown output 'value'"),
    ],
)
def test_a_bad_inference_request_gets_its_cause(server, request_, cause):
    response = server.post(INFER, json=request_)
    assert response.status_code == 400
    assert cause in response.json()["error"]


@pytest.mark.skipif(
    not SPEC.exists(), reason="The Open Inference Protocol's OpenAPI file is not beside the repository."
)
def test_answers_follow_the_protocols_own_schemas(server, policies):
    spec = yaml.safe_load(SPEC.read_bytes())
    for template, methods in spec["paths"].items():
        path = template.replace("$", "").format(MODEL_NAME="memory", MODEL_VERSION=version_of(policies["memory"]))
        if "post" in methods:
            requests = {200: {"id": "1", "inputs": [tensor(data=[[0] * 17])]}, 400: {"inputs": []}}
            responses = {status: server.post(path, json=request) for status, request in requests.items()}
        else:
            responses = {200: server.get(path)}
        for status, response in responses.items():
            assert response.status_code == status, template
            if content := (methods.get("post") or methods["get"])["responses"][str(status)].get("content"):
                schema = {**content["application/json"]["schema"], "components": spec["components"]}
                Draft4Validator(schema).validate(response.json())
