"""`longrein.Simulations`, the type of `sim`, as an editor and a type checker see it."""

import ast
import inspect
import re
import subprocess
import sys
from pathlib import Path

from mujoco.batch import DATA_FIELDS, Batch

import longrein
from longrein_training.envs.mujoco.runner import TaskRunner
from longrein_training.envs.mujoco.simulations import NOT_COMPUTED
from troubled_envs import Servo

STUB = Path(inspect.getfile(longrein.Simulations)).with_suffix(".pyi")
TASK = """
import longrein

class Mine(longrein.MujocoTask):
    def after_step(self, sim: longrein.Simulations) -> None:
        sim.ctrl[:] = sim.qpos + sim.qvel + sim.xpos + sim.sensordata + sim.memory["a"] + sim.persistent["b"]
        sim.expand("body_mass")[0] = sim.rng.random() + sim.ray([0, 0, 1], [0, 0, -1])[0] + sim.steps * sim.training
        sim.qpoz
        sim.expand(1)

def hooks_are_typed(task: Mine) -> None:
    task.control("no simulations", task.action_space.sample())
"""


def test_the_type_declares_mujocos_fields_and_methods_and_nothing_that_sim_lacks():
    (declared,) = [node for node in ast.parse(STUB.read_text()).body if isinstance(node, ast.ClassDef)]
    fields = {node.target.id for node in declared.body if isinstance(node, ast.AnnAssign)}
    methods = {node.name: node for node in declared.body if isinstance(node, ast.FunctionDef)}
    sim = TaskRunner(Servo(), 1, 1).sim
    mujocos = {name for name in dir(Batch(sim.model, 1, 1)) if not name.startswith("_")} | DATA_FIELDS - NOT_COMPUTED
    assert fields | methods.keys() == mujocos | {"__init__", "memory", "rng", "steps", "training"}
    assert all(hasattr(sim, name) for name in fields - {"cfrc_ext"})
    for name in methods.keys() - {"rng"}:
        assert [one.arg for one in methods[name].args.args] == list(inspect.signature(getattr(Batch, name)).parameters)
    assert isinstance(sim, longrein.Simulations) and isinstance(sim, Batch)


def test_a_type_checker_knows_the_fields_and_finds_a_misspelt_one(tmp_path):
    """mypy is given only the files that define the type, since reading NumPy and the rest would take a minute."""
    (tmp_path / "mine.py").write_text(TASK)
    options = ["--follow-imports=skip", "--no-site-packages", "--ignore-missing-imports", "--cache-dir=/dev/null"]
    files = ["mine.py", longrein.__file__, STUB, inspect.getfile(longrein.MujocoTask)]
    command = [sys.executable, "-m", "mypy", "--config-file=", *options, *files]
    said = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    errors = re.findall(r"^mine.py:(\d+): error: .*\[(.*)\]$", said, re.M)
    assert errors == [("8", "attr-defined"), ("9", "arg-type"), ("12", "arg-type")], said
    assert '"Simulations" has no attribute "qpoz"' in said
