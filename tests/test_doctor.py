import os
import subprocess
import sys
from contextlib import ExitStack

import pytest

from commands import longrein
from longrein_base.storage import Location
from longrein_cluster import doctor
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


def test_a_failed_check_sets_the_exit_code_and_says_how_to_mend_it():
    lines = longrein("doctor", "--address", "http://127.0.0.1:8265", code=1).stdout.splitlines()
    assert lines[-2].split()[:2] == ["failed", "cluster"]
    assert "is not HOST:PORT" in lines[-2]
    assert "Fix: Check the address" in lines[-1]


@pytest.mark.ray
def test_a_clusters_nodes_are_asked_whether_they_share_the_storage(ray_address, tmp_path):
    """A file that is not there is what a worker sees of a disk that it does not mount."""
    code = "import sys; from longrein_cluster.doctor import *; print(check_cluster(sys.argv[1], Location(sys.argv[2])))"
    (tmp_path / "seen").touch()
    for name in ("seen", "unseen"):
        said = subprocess.check_output([sys.executable, "-c", code, ray_address, tmp_path / name], text=True)
        assert "Joined 1 node(s) with 4 CPUs" in said
        assert ("Workers cannot read what this machine wrote" in said) == (name == "unseen")
