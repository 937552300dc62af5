"""The example controller, built as docs/on-a-robot.md says, with a trained Go1Walk policy."""

import re
import subprocess
from pathlib import Path

import mujoco
import numpy as np
import pytest

import longrein
from c_programs import compile_c

ROOT, MUJOCO = Path(__file__).parents[2], Path(mujoco.__path__[0])
SCENES = [ROOT / "longrein/robots/go1.xml", ROOT.parent / "shared/menagerie/unitree_go1/scene.xml"]


@pytest.fixture(scope="module")
def controller(tmp_path_factory):
    folder = tmp_path_factory.mktemp("controller")
    longrein.export(ROOT / "tests/fixtures/go1-walk.safetensors", folder / "policy.c")
    sources = ROOT / "examples/go1_controller.c", folder / "policy.c", next(MUJOCO.glob("libmujoco.*"))
    paths = "-I", folder, "-isystem", MUJOCO / "include", f"-Wl,-rpath,{MUJOCO}"
    compile_c("gcc", "-std=c11", *paths, *sources, "-lm", "-o", folder / "go1")
    return folder / "go1"


@pytest.mark.parametrize("scene", SCENES, ids=["ours", "menagerie"])
@pytest.mark.parametrize("command", [(0.8, 0, 0.5), (-0.5, 0.3, 0), (0, 0, 0)])
def test_the_go1_follows_a_command(controller, scene, command):
    if not scene.exists():
        pytest.skip("Menagerie's Go1 is not beside the repository.")
    said = subprocess.check_output([controller, scene, *map(str, command)], text=True)
    np.testing.assert_allclose(np.array(re.findall(r"-?\d\.\d\d", said), float), command, atol=0.15)
