import json
import os
from contextlib import ExitStack

import pytest

from commands import longrein
from longrein_cluster import doctor
from longrein_policy.storage import Location
from longrein_training.rendering.backends import find_backend


def test_a_gpu_that_jax_cannot_use_names_the_install(tmp_path, monkeypatch):
    program = tmp_path / "nvidia-smi"
    program.write_text("#!/bin/sh\necho '550.54.15, NVIDIA L4'\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "99")  # No such device, so a real GPU stays out of this test.
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    finding = doctor.check_devices()
    assert finding.state == "failed"
    assert "NVIDIA L4" in finding.detail
    assert 'pip install "jax[cuda12]==' in finding.mend


@pytest.mark.parametrize(("value", "state"), [("off", "warning"), ("eggl", "failed")])
def test_a_setting_that_spoils_rendering_is_named(monkeypatch, value, state):
    monkeypatch.setenv("MUJOCO_GL", value)
    monkeypatch.setattr(doctor, "find_backend", find_backend.__wrapped__)
    finding = doctor.check_rendering()
    assert (finding.state, finding.mend) == (state, "Unset MUJOCO_GL.")


def test_the_storage_check_leaves_nothing_behind(tmp_path):
    (tmp_path / "file").write_text("mine")
    with ExitStack() as stack:
        good, bad = (doctor.check_storage(Location.parse(tmp_path / name), stack)[0] for name in ("a/b", "file/b"))
    assert (good.state, bad.state) == ("ok", "failed")
    assert "not a directory" in bad.detail
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_an_address_that_is_not_a_clusters_is_explained():
    (finding,) = doctor.check_cluster("http://127.0.0.1:8265", None)
    assert finding.state == "failed"
    assert "is not HOST:PORT" in finding.detail


@pytest.mark.ray
def test_the_command_checks_a_clusters_nodes_and_fails_on_any_fault(ray_address, tmp_path):
    (tmp_path / "file").touch()
    answer = longrein("doctor", "--address", ray_address, "--storage", tmp_path / "file/runs", "--json", code=1)
    checks = json.loads(answer.stdout)["checks"]
    assert [check["check"] for check in checks][:4] == ["devices", "rendering", "storage", "cluster"]
    assert [check["check"] for check in checks[1:] if check["state"] == "failed"] == ["storage"]
    assert "1 node(s) with 4 CPUs" in checks[3]["detail"]
