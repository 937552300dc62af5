import socket
import subprocess
import sys

import pytest

import longrein as api
from commands import FIXTURES, longrein
from longrein_base.errors import InputError
from longrein_policy.file import to_bytes
from longrein_serving.access import check_exposure, reserved_port
from longrein_serving.spec import name_sources


@pytest.fixture
def folder(tmp_path, policies):
    (tmp_path / "p.safetensors").write_bytes(to_bytes(policies["plain"]))
    return tmp_path


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["absent.safetensors"], "absent.safetensors does not exist"),
        (["a=p.safetensors", "a=p.safetensors"], "Two policies would be called 'a'"),
        (["my arm=p.safetensors"], "'my arm' cannot name a policy"),
        (
            ["p.safetensors", "--host", "0.0.0.0"],
            "Set LONGREIN_TOKEN to a secret that callers must send, or pass --no-auth",
        ),
        (["p.safetensors", "--replicas", "0"], "--replicas"),
    ],
)
def test_a_mistake_is_refused_before_ray_starts(folder, words, cause):
    stderr = longrein("serve", "--port", 0, *words, code=2, cwd=folder).stderr
    assert cause in stderr
    assert "Starting" not in stderr


def test_a_port_in_use_is_refused_even_if_its_owner_would_share_it(folder):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as owner:
        port = owner.getsockname()[1]
        stderr = longrein("serve", "p.safetensors", "--port", port, code=2, cwd=folder).stderr
    assert stderr == f"Error: Port {port} on 127.0.0.1 is in use. Choose another with --port.\n"


def test_a_port_is_free_again_at_once_after_a_server_that_had_connections():
    with socket.create_server(("127.0.0.1", 0)) as earlier, socket.create_connection(earlier.getsockname()):
        port = earlier.getsockname()[1]
        earlier.accept()[0].close()
    with reserved_port("127.0.0.1", port) as held, socket.create_server(("127.0.0.1", port), reuse_port=True):
        assert held == port


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "0"])
def test_a_host_beyond_loopback_needs_a_token_or_the_flag(host, monkeypatch):
    for local in ("localhost", "127.0.0.2", "[::1]"):
        check_exposure(local, no_auth=False)
    monkeypatch.setenv("LONGREIN_TOKEN", " ")
    with pytest.raises(InputError, match="--no-auth"):
        check_exposure(host, no_auth=False)
    check_exposure(host, no_auth=True)
    monkeypatch.setenv("LONGREIN_TOKEN", "secret")
    check_exposure(host, no_auth=False)


def test_sources_are_named_by_the_user_or_after_their_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lr=0.1").mkdir()
    uri = "s3://bucket/hopper.safetensors?region=x"
    assert name_sources(["lr=0.1"]) == {"default": "lr=0.1"}
    assert name_sources(["arm=runs/lr=1", uri, "runs/ant/"]) == {"arm": "runs/lr=1", "hopper": uri, "ant": "runs/ant/"}


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ({}, "policies: Field required"),
        ({"policies": {}}, "at least 1"),
        ({"policies": "p", "replica": 2}, "Did you mean 'replicas'"),
        ({"policies": "p", "replicas": 0}, "replicas: Input should be greater"),
        ({"policies": "p"}, "Set LONGREIN_TOKEN"),
        ({"policies": {"a/b": "p"}, "no_auth": True}, "cannot name a policy"),
        ({"policies": "absent", "no_auth": "true"}, "absent does not exist"),
    ],
)
def test_the_application_builder_names_a_wrong_argument(args, cause):
    with pytest.raises(InputError, match=cause):
        api.serve_app(args)


def test_a_file_and_a_run_are_served_with_only_the_packages_of_the_serving_image(folder):
    absent = ["jax", "flax", "optax", "mujoco", "gymnasium", "torch", "tensorboard", "loky", "optuna", "matplotlib"]
    policies = {"file": str(folder / "p.safetensors"), "run": str(FIXTURES / "run-v1")}
    script = f"""
import sys
sys.modules.update(dict.fromkeys({absent!r}))
import longrein, longrein._cli.serve, longrein_serving.launch
print(type(longrein.serve_app({{"policies": {policies!r}, "no_auth": True}})).__name__)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout == "Application\n", result.stderr
