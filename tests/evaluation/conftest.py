import shutil
import sys
from pathlib import Path

import pytest

from evaluation.kit import evaluate_in_this_process
from longrein_training.rendering.backends import find_backend


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A user's working folder, with `own_envs.py` in it."""
    folder = tmp_path / "project"
    folder.mkdir()
    shutil.copy(Path(__file__).with_name("own_envs.py"), folder)
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield folder
    sys.modules.pop("own_envs", None)


@pytest.fixture
def here(project, monkeypatch):
    evaluate_in_this_process(monkeypatch)


@pytest.fixture(params=["opengl", "ray casting"])
def renderer(request, monkeypatch):
    if request.param == "ray casting":
        monkeypatch.setenv("MUJOCO_GL", "off")
        monkeypatch.setattr("longrein_training.rendering.renderer.find_backend", find_backend.__wrapped__)
        return request.param
    if not (backend := find_backend(False).backend):
        pytest.skip("no OpenGL backend works here")
    for name, value in backend.variables.items():  # So that they are taken back afterwards.
        monkeypatch.setenv(name, value)
    return backend.name
