"""The recipe for a new algorithm in docs/architecture.md, followed on a copy of the package."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import longrein_training

PAGE = Path(__file__).parents[2] / "docs/architecture.md"
SCRIPT = """
import longrein
settings = {"env": "toy_envs:Awkward", "algo": "reinforce", "reinforce.rollout": 8, "steps": 20_000, "ppo.clip": 1}
trainer = longrein.Trainer(settings)
while not trainer.done:
    row = trainer.step()
trainer.save("ckpt")
assert longrein.Trainer.load("ckpt", env="toy_envs:Awkward").step()["loss"] == trainer.step()["loss"]
low, high = longrein.load_policy("ckpt").act([[1800.1, 950], [1800.1, 1050]])[:, 0]
assert low < -0.05 and high > 0.05, (low, high)
try:
    longrein.Trainer({"env": "CartPole-v1", "algo": "reinforce"})
except longrein.InputError as error:
    print(error)
"""


@pytest.mark.slow
@pytest.mark.usefixtures("optimized")
def test_an_algorithm_is_one_folder_and_one_line(tmp_path):
    algorithms = shutil.copytree(Path(longrein_training.__file__).parent, tmp_path / "longrein_training") / "algorithms"
    (algorithms / "reinforce").mkdir()
    for name, text in re.findall(r"```\w+\n# algorithms/(\S+)\n(.*?)```", PAGE.read_text(), re.DOTALL):
        (algorithms / name).write_text(text)
    registry = algorithms / "__init__.py"
    registry.write_text(registry.read_text().replace("_FOLDERS = (", '_FOLDERS = ("reinforce", '))
    env = {**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), str(Path(__file__).parents[1])])}
    result = subprocess.run([sys.executable, "-c", SCRIPT], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "nothing reads 'ppo.clip', as 'algo' is reinforce" in result.stderr
    assert "REINFORCE needs continuous actions" in result.stdout
