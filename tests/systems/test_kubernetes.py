"""infra/kuberay on a real API server, and its pods' commands in the images of infra/docker."""

import json
import sys
import time
from pathlib import Path
from urllib.error import HTTPError

import numpy as np
import pytest
import yaml

import longrein
from commands import FIXTURES, wait_for
from longrein_base.storage import Location
from longrein_experiments.runs.reading import open_run, read_trials
from systems.images import description
from systems.kuberay import RayCluster, request, submitter_script
from systems.kubernetes import CRDS, Kubernetes
from systems.namespaces import new_network, shield
from systems.needs import needs

machine = needs(
    apt={"ip": "iproute2", "openssl": "openssl"},
    conda={"kube-apiserver": "kubernetes-server", "kubectl": "kubernetes-client", "etcd": "etcd"},
    files=[CRDS, description("train"), description("serve")],
)
pytestmark = pytest.mark.timeout(1500)
KUBERAY = Path(__file__).parents[2] / "infra/kuberay"


@pytest.fixture
def network(tmp_path):
    with new_network(tmp_path) as network:
        yield network


@pytest.fixture
def kubernetes(network, tmp_path):
    return Kubernetes(network, tmp_path)


@pytest.fixture
def start_cluster(kubernetes, network, tmp_path, monkeypatch):
    """With the Secrets and the bucket that the manifests name."""
    store = network.add("store")
    store.start(sys.executable, "-m", "moto.server", "-H", store.address, "-p", 9000, log=tmp_path / "store.log")
    endpoint = f"http://{store.address}:9000"
    wait_for(lambda: "Running on" in (tmp_path / "store.log").read_text())
    request(f"{endpoint}/my-bucket", method="PUT")
    storage = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test", "AWS_REGION": "us-east-1"}
    storage |= {"AWS_ENDPOINT_URL": endpoint, "AWS_EC2_METADATA_DISABLED": "true"}
    for name, value in (storage | shield()).items():
        monkeypatch.setenv(name, value)
    for name, data in {"longrein-storage": storage, "longrein-token": {"LONGREIN_TOKEN": "s3cret"}}.items():
        kubernetes.apply({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": data})
    return lambda name, spec: RayCluster(kubernetes, network, tmp_path, name, spec)


def manifest(kind):
    return yaml.safe_load((KUBERAY / f"{kind}.yaml").read_text())


def leaves(tree, path=()):
    if not isinstance(tree, dict | list):
        return {(path, str(tree))}
    items = tree.items() if isinstance(tree, dict) else enumerate(tree)
    return {leaf for key, value in items for leaf in leaves(value, (*path, key))}


def scale_until_done(cluster, submitter):
    while submitter.poll() is None:
        cluster.add_wanted_workers()
        time.sleep(3)


def states(run):
    return [trial.state for trial in read_trials(open_run(Location.parse(run)))]


def test_the_api_server_keeps_every_field_of_the_manifests(kubernetes):
    for path in sorted(KUBERAY.glob("*.yaml")):
        sent = manifest(path.stem)
        assert leaves(sent) <= leaves(kubernetes.apply(sent))
        misspelt = path.read_text().replace("envFrom", "envForm")
        assert "unknown field" in kubernetes.kubectl("apply", "--filename=-", input=misspelt, check=False).stderr


def test_the_rayjob_brings_up_a_gpu_worker_and_finishes(kubernetes, start_cluster):
    spec = kubernetes.apply(manifest("rayjob"))["spec"]
    cluster = start_cluster("longrein-train", spec["rayClusterSpec"])
    entrypoint = spec["entrypoint"].replace("steps=1e7 seeds=0,1,2,3", "steps=8192 seeds=0,1")
    assert entrypoint != spec["entrypoint"]
    pod = cluster.client("submitter", cluster.auth)
    submitter = pod.start("submitter", submitter_script(cluster.dashboard(), entrypoint))
    scale_until_done(cluster, submitter)

    said = pod.log("submitter").read_text()
    assert "Job 'job' succeeded" in said, said
    assert list(cluster.workers) == ["longrein-train-gpu-0"]
    assert states("s3://my-bucket/runs/cheetah") == ["done", "done"]


def test_the_raycluster_takes_jobs_only_with_the_token_that_the_manual_shows(kubernetes, start_cluster):
    cluster = start_cluster("longrein", manifest("raycluster")["spec"])
    pod = cluster.client("laptop", {"RAY_API_SERVER_ADDRESS": cluster.dashboard()})
    submit = "ray job submit -- longrein train env=Pendulum-v1 steps=4096 resources.gpus=0 --out s3://my-bucket/run"
    refused = pod.run(submit, check=False)
    assert refused.returncode
    assert "auth" in refused.stderr.lower()

    encoded = kubernetes.kubectl("get", "secret", "longrein", "-o", "jsonpath={.data.auth_token}").stdout
    submitter = pod.start("submitter", f"export RAY_AUTH_TOKEN=$(echo {encoded} | base64 -d); {submit}")
    scale_until_done(cluster, submitter)
    assert submitter.returncode == 0, pod.log("submitter").read_text()
    assert list(cluster.workers) == ["longrein-cpu-0"]
    assert states("s3://my-bucket/run") == ["done"]


def test_the_rayservice_answers_with_its_runs_policy(kubernetes, start_cluster):
    spec = kubernetes.apply(manifest("rayservice"))["spec"]
    cluster = start_cluster("longrein-serve", spec["rayClusterConfig"])
    run = FIXTURES / "run-v1"
    for path in filter(Path.is_file, run.rglob("*")):
        Location.parse(f"s3://my-bucket/runs/cheetah/{path.relative_to(run)}").write_bytes(path.read_bytes())

    applications = f"{cluster.dashboard(cluster.head.address)}/api/serve/applications/"
    operator = {"x_ray_authorization": f"Bearer {cluster.auth['RAY_AUTH_TOKEN']}", "content_type": "application/json"}
    request(applications, yaml.safe_load(spec["serveConfigV2"]), "PUT", **operator)

    def is_running():
        time.sleep(2)
        application = json.loads(request(applications, **operator))["applications"]["longrein"]
        assert application["status"] != "DEPLOY_FAILED", application
        return application["status"] == "RUNNING"

    wait_for(is_running, timeout=400)
    serve = f"http://{cluster.head.address}:8000"
    assert request(f"{serve}/-/healthz") == "success"  # The operator sends traffic to a head only once this answers.
    act, observation = f"{serve}/v1/policies/cheetah/act", {"observation": [1, 0, 0]}
    answer = json.loads(request(act, observation, authorization="Bearer s3cret"))
    np.testing.assert_allclose(answer["action"], longrein.load_policy(run).act([1, 0, 0]), rtol=1e-5)
    for url, body in {act: observation, applications: None}.items():
        with pytest.raises(HTTPError, match="401"):
            request(url, body)
