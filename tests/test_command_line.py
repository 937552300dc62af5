import subprocess
import sys

import longrein as api
from commands import longrein


def test_help_lists_every_command_and_loads_nothing_heavy():
    script = "import sys; from longrein._cli import cli; cli(['--help'], standalone_mode=False); print(*sys.modules)"
    *page, modules = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    listed = [line.split()[0] for line in page[page.index("Commands:") + 1 :]]
    assert " ".join(listed) == "train resume status report export inspect evaluate serve doctor demo"
    assert not {"numpy", "ray", "jax", "pydantic", "rich"} & set(modules.split())


def test_a_mistyped_command_gets_the_nearest_one():
    assert "Did you mean 'resume'?" in longrein("resme", code=2).stderr


def test_every_public_name_loads():
    assert all(callable(getattr(api, name)) for name in api.__all__)
