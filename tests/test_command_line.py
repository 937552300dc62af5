import os
import subprocess
import sys

import pytest

import longrein as api
from commands import longrein


def test_help_lists_every_command_and_loads_nothing_heavy():
    script = (
        "import sys; from longrein._cli.group import cli; cli(['--help'], standalone_mode=False); print(*sys.modules)"
    )
    *page, modules = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    listed = [line.split()[0] for line in page[page.index("Commands:") + 1 :]]
    assert " ".join(listed) == "check train resume status report export inspect evaluate view serve doctor demo"
    assert not {"numpy", "ray", "jax", "pydantic", "rich"} & set(modules.split())


def test_a_mistyped_command_gets_the_nearest_one():
    assert "Did you mean 'resume'?" in longrein("resme", code=2).stderr


def test_every_public_name_loads():
    assert all(callable(getattr(api, name)) for name in api.__all__)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["status", "~runs/a"], "~runs/a does not exist."),
        (["status", "loop"], "loop does not exist."),
        (["train", "env=Pendulum-v1", "--out", "loop/run"], "too many levels of symbolic links."),
    ],
)
def test_a_strange_path_gives_one_line(words, message, tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    (line,) = longrein(*words, cwd=tmp_path, code=2).stderr.splitlines()
    assert line.endswith(message)


def test_ctrl_c_while_the_commands_load_gives_no_traceback(tmp_path):
    (tmp_path / "click.py").write_text("raise KeyboardInterrupt")  # A suite run in the background ignores SIGINT.
    assert longrein("--help", env={"PYTHONPATH": f"{tmp_path}:{os.getenv('PYTHONPATH', '')}"}, code=130).stderr == ""


def test_the_command_keeps_its_own_jax_on_the_cpu_and_leaves_the_gpus_to_its_ray(tmp_path):
    """The environment is made in the command's process, for the first check. Ray's head gets the second value."""
    (tmp_path / "tells.py").write_text(
        "import jax\nfrom longrein_training.process import environment_with_gpus\n"
        "def make():\n"
        "    raise ValueError(f\"{jax.config.jax_platforms} but {environment_with_gpus()['JAX_PLATFORMS']}\")\n"
    )
    said = longrein("train", "env=tells:make", "--out", "run", cwd=tmp_path, env={"JAX_PLATFORMS": "cuda,cpu"}, code=2)
    assert "cpu but cuda,cpu" in said.stderr
