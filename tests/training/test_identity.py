"""Which edits make another task, and what a trainer does about one."""

import importlib
import json
import os
import shutil
import subprocess
import sys
import time
from functools import partial

import mujoco
import numpy as np
import pytest

import longrein
from longrein_training.configure.resolve import validate
from longrein_training.envs.interface import EnvRequest
from longrein_training.identity import changes_between, identify_anew, identify_arguments, prepare_task
from longrein_training.identity.model import model_values
from trainers import opened, restored, saved, settings, trainer

TASK = '''
"""A cart."""
import os
import importlib
from pathlib import Path
import mujoco
import longrein
from shop import prices
from .parts import *

class Cart(longrein.MujocoTask):
    def __init__(self, weights=None, shaping=None):
        self.model = mujoco.MjModel.from_xml_path(str(Path(__file__).parent / "cart.xml"))
    def reset(self, sim, ids, rng):
        import library
    def observe(self, sim):
        return sim.qpos * importlib.import_module("by_name").SCALE
    def reward(self, sim, action):
        import lazy
        return sim.qpos[:, 0] * lazy.SCALE

if __name__ == "__main__":
    import plots
    print(1)
'''
FILES = {
    "shop/__init__.py": "SCALE = 1",
    "shop/cart.py": TASK,
    "shop/prices.py": "from . import deeper",
    "shop/cart.xml": """<mujoco><option timestep="0.01"/><asset><mesh name="m" file="m.obj"/></asset><worldbody><body>
        <joint name="x" type="slide"/><geom type="mesh" mesh="m" euler="0 0 10"/></body></worldbody>
        <include file="motor.xml"/></mujoco>""",
    "shop/motor.xml": '<mujoco><actuator><motor joint="x" gear="1"/></actuator></mujoco>',
    "shop/m.obj": "v 0 0 0\nv 1 0 0\nv 0 2 0\nv 0 0 3\nf 1 3 2\nf 1 2 4\nf 1 4 3\nf 2 3 4\n",
    **dict.fromkeys(("shop/parts.py", "shop/deeper.py", "lazy.py", "by_name.py", "shaped.py"), "SCALE = 1"),
    **dict.fromkeys(("plots.py", "unused.py", "site-packages/library.py"), "SCALE = 1"),
}
CART = "env=shop.cart:Cart env_kwargs.shaping=shaped:f"
MODULES = ("shop", "target", "match", "reader", "terms", "lazy", "by_name", "library")


def forget(*modules):
    for name in [name for name in sys.modules if name.partition(".")[0] in modules]:
        del sys.modules[name]
    importlib.invalidate_caches()


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for name, text in FILES.items():
        (file := tmp_path / "one" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    monkeypatch.syspath_prepend(tmp_path / "one")
    monkeypatch.syspath_prepend(tmp_path / "one/site-packages")
    yield tmp_path / "one"
    forget(*MODULES)


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))
    forget(*MODULES)


def task_of(text):
    return prepare_task(EnvRequest(settings(text))).spec.task


def changes_since(before, text=CART):
    return changes_between(before, task_of(text), partial(identify_anew, settings(text)))


@pytest.mark.parametrize(
    ("file", "old", "new", "change"),
    [
        ("shop/cart.py", "[:, 0] *", "[:, 0] +", "the code of shop.cart"),
        ("shop/cart.py", "from shop import prices", "import unused as prices", "the code of shop.cart"),
        ("shop/__init__.py", "1", "2", "the code of shop"),
        *((f"{name.replace('.', '/')}.py", "1", "2", f"the code of {name}") for name in ("shop.parts", "shop.deeper")),
        *((f"{name}.py", "1", "2", f"the code of {name}") for name in ("lazy", "by_name", "shaped")),
        ("shop/cart.xml", "0.01", "0.02", "the model"),
        ("shop/cart.xml", "0 0 10", "0 0 11", "the model"),
        ("shop/motor.xml", '"1"', '"1.0001"', "the model"),
        ("shop/m.obj", "v 0 0 3", "v 0 0 3.001", "the model"),
    ],
)
def test_an_edit_to_the_code_or_the_model_is_named(project, file, old, new, change):
    before = task_of(CART)
    edit(project / file, old, new)
    assert changes_since(before) == [change]


def test_a_task_is_the_same_at_another_path_and_after_edits_that_change_nothing(project, tmp_path, monkeypatch):
    before = identify_anew(settings(f"{CART} env_kwargs.weights.a=1 env_kwargs.weights.b=2"))
    moved = shutil.move(project, tmp_path / "two")
    monkeypatch.syspath_prepend(moved)
    monkeypatch.syspath_prepend(moved / "site-packages")
    for file, old, new in [
        ("shop/cart.py", '"""A cart."""', "# Not a docstring."),
        ("shop/cart.py", "import os\nimport importlib", "import importlib, os"),
        ("shop/cart.py", "        import lazy", '        """Pay."""\n\n        import lazy  # Late.'),
        ("shop/cart.py", '"cart.xml"', "(\n'cart.xml'\n)"),
        ("shop/cart.py", "print(1)", "print(2)"),
        ("shop/motor.xml", "<actuator>", "<!-- One motor. -->\n<actuator>"),
        *((name, "1", "2") for name in ("plots.py", "unused.py", "site-packages/library.py")),
    ]:
        edit(moved / file, old, new)
    assert identify_anew(settings(f"{CART} env_kwargs.weights.b=2.0 env_kwargs.weights.a=1")) == before


@pytest.mark.parametrize("draws", ["np.arange(99.0)", "[2, 1, 1, 1, 2] * 9"], ids=["any", "two variants"])
def test_a_model_that_is_drawn_as_it_is_made_is_no_change_and_hides_no_other(project, draws):
    edit(project / "shop/cart.py", "    def reset", "        self.model.dof_damping = DRAW()\n    def reset")
    edit(project / "shop/parts.py", "SCALE = 1", f"import numpy as np\nDRAW = iter({draws}).__next__")
    before = identify_anew(settings(CART), instances=1)
    assert changes_since(before) == []
    edit(project / "shop/motor.xml", '"1"', '"2"')
    assert changes_since(before) == ["the model"]


@pytest.mark.parametrize(("shape", "changes"), [((3,), []), ((16, 16), ["the model"])], ids=["vector", "image"])
@pytest.mark.parametrize("new", ['<geom rgba="1 0 0 1"', "<light/><geom", '<camera name="side"/><geom'])
def test_the_looks_of_a_model_count_only_for_a_task_with_images(project, new, shape, changes):
    image = f"np.zeros((sim.nsim, *{shape}), np.uint8)"
    edit(project / "shop/cart.py", 'sim.qpos * importlib.import_module("by_name").SCALE', image)
    edit(project / "shop/parts.py", "SCALE = 1", "import numpy as np")
    before = task_of(CART)
    edit(project / "shop/cart.xml", "<geom", new)
    assert changes_since(before) == changes


READER = """
import importlib, json, os
from pathlib import Path
import numpy as np, yaml
from toy_envs import Toy

WEIGHTS = json.loads(Path("weights.json").read_text())

class Reader(Toy):
    def __init__(self, term="near", gains=(1, 2)):
        super().__init__()
        self.term, self.config = term, yaml.safe_load(Path("config.yaml").read_text())
        self.starts = Path("starts.txt").read_text()
        Path("starts.txt").write_text(self.starts + "1")

    def reward(self, action):
        return importlib.import_module(f"terms.{self.term}").SCALE * np.loadtxt("clips/walk.csv")
"""


@pytest.fixture
def reader(project, monkeypatch):
    monkeypatch.chdir(project)
    files = {"reader.py": READER, "weights.json": '{"speed": 1}', "config.yaml": "gain: 1\napi_key: old-key"}
    files |= {"starts.txt": "", "clips/walk.csv": "1", "terms/near.py": "SCALE = 1", "terms/far.py": "SCALE = 1"}
    for name, text in files.items():
        (project / name).parent.mkdir(exist_ok=True)
        (project / name).write_text(text)
    forget()
    return "env=reader:Reader"


@pytest.mark.parametrize(
    ("file", "old", "new", "changes"),
    [
        *((name, "1", "2", [f"the file {name}"]) for name in ("weights.json", "config.yaml", "clips/walk.csv")),
        ("terms/near.py", "1", "2", ["the code of terms.near"]),
        ("terms/far.py", "1", "2", []),
        ("weights.json", " ", "\n", []),
        ("config.yaml", "old-key", "new-key  # Rotated.", []),
    ],
)
def test_what_a_task_loads_is_a_part_of_it_unless_it_writes_that_itself(project, reader, file, old, new, changes):
    before = task_of(reader)
    edit(project / file, old, new)
    assert changes_since(before, reader) == changes


def test_an_edit_to_a_loaded_module_is_noticed_after_a_resume_that_did_not_load_it_again(project, reader, tmp_path):
    text = f"{reader} num_envs=1 ppo.rollout=8 network.hidden=4"
    resumed = restored(trainer(text), saved(trainer(text), tmp_path / "first"))
    edit(project / "terms/near.py", "1", "2")
    assert changes_since(resumed.snapshot().details["task"], reader) == ["the code of terms.near"]


def test_a_file_that_is_first_read_in_training_starts_a_stage_once_it_is_edited(project, reader, tmp_path):
    edit(project / "reader.py", 'np.loadtxt("clips/walk.csv")', '(np.loadtxt("clips/walk.csv") if self.is_late else 1)')
    edit(
        project / "reader.py",
        "        return import",
        "        self.is_late = next(self.calls) == 30\n        return import",
    )
    edit(
        project / "reader.py", "        self.starts = ", "        self.calls = iter(range(999))\n        self.starts = "
    )
    text = f"{reader} num_envs=1 ppo.rollout=32 network.hidden=4"
    first = trainer(text)
    assert "the file clips/walk.csv" not in first.snapshot().details["task"]
    first.step()
    again = restored(trainer(text), saved(first, tmp_path / "first")).snapshot().details["task"]
    assert changes_since(again, reader) == []
    edit(project / "clips/walk.csv", "1", "2")
    assert changes_since(again, reader) == ["the file clips/walk.csv"]
    os.utime(project / "clips/walk.csv", (0, time.time() + 1))  # As if another program kept writing it.
    assert "the file clips/walk.csv" not in first.snapshot().details["task"]


@pytest.mark.parametrize(
    ("env", "at_default", "other"),
    [
        ("reader:Reader", "gains=[1.0,2]", "gains=[1,3]"),
        ("Pendulum-v1", "g=10", "g=9"),
        ("FrozenLake8x8-v1", "map_name=8x8", "map_name=4x4"),  # The registration replaces the signature's default.
    ],
)
def test_an_argument_at_its_default_is_the_same_as_none(reader, env, at_default, other):
    none, default, changed = (
        task_of(f"env={env} {text}") for text in ("", f"env_kwargs.{at_default}", f"env_kwargs.{other}")
    )
    assert changes_between(none, default, dict) == changes_between(default, none, dict) == []
    assert changes_between(none, changed, dict) == changes_between(changed, none, dict) == ["env_kwargs"]
    assert changes_between(identify_arguments({}), default, dict) == []  # As a checkpoint of format 2 knows it.


@pytest.mark.parametrize(
    ("env", "at_default", "other"),
    [
        ("toy_tasks:Merging", {"reward_weights": {"effort": -1}}, {"reward_weights": {"effort": -2}}),
        ("toy_tasks:Merging", {"reward_weights": {}}, {"labels": {"a": 1}}),
        ("toy_mjx:Counter", {"episode_length": 1000}, {"episode_length": 999}),
    ],
)
def test_an_entry_that_the_task_merges_with_its_own_defaults_is_no_change_at_its_default(env, at_default, other):
    none, default, changed = (
        identify_anew(validate({"env": env, "env_kwargs": given}), instances=1) for given in ({}, at_default, other)
    )
    assert changes_between(none, default, dict) == changes_between(default, none, dict) == []
    assert changes_between(none, changed, dict) == changes_between(changed, default, dict) == ["env_kwargs"]


def test_a_model_is_the_same_whichever_principal_axes_rounding_chose():
    class Holder:
        cube = " ".join(f"{x} {y} {z}" for x in (-1, 1) for y in (-1, 1) for z in (-1, 1))
        model = mujoco.MjModel.from_xml_string(
            f'<mujoco><asset><mesh name="m" vertex="{cube}"/></asset>'
            '<worldbody><body><freejoint/><geom type="mesh" mesh="m"/></body></worldbody></mujoco>'
        )

    model, before = Holder.model, model_values(Holder())
    turn, matrix = np.array([0.5, 0.1, -0.7, 0.5]), np.zeros(9)
    mujoco.mju_quat2Mat(matrix, turn)
    for quaternion in (model.mesh_quat[0], model.geom_quat[0], model.body_iquat[1]):
        mujoco.mju_mulQuat(quaternion, quaternion.copy(), turn)
    model.mesh_vert[:] = model.mesh_vert @ matrix.reshape(3, 3)
    model.body_mass[1] = np.nextafter(model.body_mass[1], 0)
    assert model_values(Holder()) == before


SCRIPT = """
import json
from longrein_training.identity import identify_anew
from toy_envs import Toy
from trainers import settings

TARGET, STEPS = 0.5, 100
CALLS = STEPS
def distance(action):
    return abs(action - TARGET)
class Match(Toy):
    calls = STEPS
    def reward(self, action):
        global CALLS
        Match.calls = CALLS = CALLS + 1
        return -distance(action)
print(json.dumps(identify_anew(settings(f"env=X steps={STEPS}"), Match)))
"""


@pytest.mark.slow
def test_of_a_script_only_what_its_environment_uses_counts(tmp_path):
    edits = [("", ""), ("100", "200"), ("0.5", "-0.5"), ("abs(", "float("), ("-distance", "distance")]
    for index, (old, new) in enumerate(edits):
        (tmp_path / f"{index}.py").write_text(SCRIPT.replace(old, new))
    program = f"import runpy, sys; sys.path[:] = {sys.path}\n"
    program += f"for index in range({len(edits)}): runpy.run_path(f'{{index}}.py', run_name='__main__')"
    lines = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True).splitlines()
    first, *others = map(json.loads, lines)
    named = [[], ["the code of distance"], ["the code of distance"], ["the code of Match.reward"]]
    assert [changes_between(first, other, dict) for other in others] == named


def task_of_script(tmp_path, source, **variables):
    """Identify the ENV of a script that runs in this process."""
    file = tmp_path / f"script{len(list(tmp_path.iterdir()))}.py"
    file.write_text(f"import argparse, dataclasses, functools, numpy as np\nfrom toy_envs import Toy\n{source}")
    names = {"__name__": "__main__", **variables}
    exec(compile(file.read_text(), str(file), "exec"), names)
    return identify_anew(settings("env=X"), names["ENV"], 1)


READS = "\nclass ENV(Toy):\n    def reward(self, action):\n        "
TAKES = "class Goal(Toy):\n    def __init__(self, goal):\n        super().__init__()\n"
OPTIONS = """import time
class Config:
    def __init__(self, goal, level=0):
        self.goal = np.array(goal)
        self.started = time.perf_counter()
        self.level = level
    def promote(self):
        self.level = self.level + 1
"""


@pytest.mark.parametrize(
    "source",
    [
        f"GOAL = np.array([0.5]){READS}return GOAL[0]",
        f"{READS}return self.goal[0]\n    goal = [0.5]",
        f"WEIGHTS = dict(goal=0.5){READS}terms = dict()\n        terms[0] = WEIGHTS['goal']",
        f"GOAL = 0.5{READS}pass\n    def paid(self, goal=GOAL): return goal",
        f"CONFIG = dataclasses.make_dataclass('Config', ['goal'])(0.5){READS}return CONFIG.goal",
        f"@dataclasses.dataclass\nclass Config:\n    goal: float\nCONFIG = Config(0.5){READS}return CONFIG.goal",
        f"TERMS = dict(goal=lambda action: action - 0.5){READS}return TERMS",
        f"def goal(action): return action - 0.5\nTERMS = [goal]{READS}return TERMS",
        f"{TAKES}args = argparse.Namespace(goal=0.5)\nENV = lambda: Goal(args.goal)",
        f"{TAKES}ENV = lambda: Goal('0.5')",
        f"{TAKES}ENV = functools.partial(Goal, goal=np.array([0.5]))",
        "args = argparse.Namespace(goal=0.5)\n@dataclasses.dataclass(init=False)\nclass ENV(Toy):\n"
        "    def __init__(self):\n        super().__init__()\n        self.paid = args.goal",
        f"{OPTIONS}CONFIG = Config(0.5){READS}return CONFIG.goal",
        f"{OPTIONS}CONFIG = Config(0.5){READS}self.goal = CONFIG.goal",
        f"args = argparse.Namespace(goal=0.5){READS}self.goal = args.goal",
        f"class Config:\n    goal = 0.5{READS}self.goal = Config.goal",
    ],
    ids=range(16),
)
def test_a_script_changes_its_task_through_any_data_that_the_environment_reads(tmp_path, source):
    first, same, other = (task_of_script(tmp_path, text) for text in (source, source, source.replace("0.5", "0.7")))
    assert same == first
    assert changes_between(first, other, dict)


@pytest.mark.parametrize(
    "source",
    [
        f"{TAKES}args = argparse.Namespace(goal=1, steps=0.5)\nENV = lambda: Goal(args.goal)",
        f"SEEN = [0.5]{READS}SEEN.append(action)",
        f"COUNTS = np.array([0.5]){READS}COUNTS[0] += 1",
        f"{READS}self.best['reward'] = action\n    best = dict(reward=0.5)",
        f"LAST = dict(reward=0.5){READS}LAST.update(reward=action)",
        f"API_KEY = 'key-0.5'{READS}return len(API_KEY)",
        f"{OPTIONS}CONFIG = Config(1){READS}return CONFIG.started",
        f"{OPTIONS}CONFIG = Config(1, 0.5){READS}return CONFIG.level",
        f"{OPTIONS}CONFIG = Config(0.5){READS}CONFIG.goal = CONFIG.goal + action",
    ],
    ids=range(9),
)
def test_a_scripts_other_options_state_and_secrets_are_no_part_of_its_task(tmp_path, source):
    assert task_of_script(tmp_path, source) == task_of_script(tmp_path, source.replace("0.5", "0.7"))


def test_a_log_that_the_environment_is_handed_is_no_part_of_its_task(tmp_path):
    source, log = f"{TAKES}ENV = lambda: Goal(LOG)", []
    before = task_of_script(tmp_path, source, LOG=log)
    log.append(1)
    assert task_of_script(tmp_path, source, LOG=log) == before


def test_a_rotated_key_is_no_change_to_the_task():
    old = identify_arguments({"api_key": "old-key", "goal": 1})
    assert identify_arguments({"api_key": "new-key", "goal": 1}) == old
    assert identify_arguments({"api_key": "old-key", "goal": 2}) != old


MATCH = """
import target
from toy_envs import Toy

class Match(Toy):
    def __init__(self, shift=0):
        super().__init__()
        self.shift = shift

    def reward(self, action):
        return -abs(float(action[0]) - target.AT - self.shift)
"""
SAC = {"env": "match:Match", "algo": "sac", "preset": "none", "num_envs": 8, "network.hidden": [16], "lr": 0.01}
SAC |= {"sac": {"warmup": 64, "batch": 64}, "steps": 10_000, "lr_schedule": "constant"}


@pytest.mark.slow
@pytest.mark.usefixtures("optimized")
def test_sac_learns_a_moved_target_and_keeps_its_buffer_through_edits_that_train_nothing_new(project, tmp_path):
    def trained(source, steps, folder, changes=None):
        running = longrein.Trainer.load(source, changes, env="match:Match") if source else longrein.Trainer(SAC)
        with running:
            while running.steps < steps:
                running.step()
            running.save(tmp_path / folder)
            return running.policy().predict(np.zeros(1, np.float32))[0][0]

    def stored_rewards(folder):
        return {name: array for name, array in opened(tmp_path / folder).arrays().items() if "replay/" in name}

    (project / "match.py").write_text(MATCH)
    (project / "target.py").write_text("AT = 0.5")
    forget()
    assert trained(None, 1600, "first") == pytest.approx(0.5, abs=0.15)
    trained(tmp_path / "first", 1608, "unbroken")

    edit(project / "target.py", "0.5", "-0.5")
    trained(tmp_path / "first", 0, "untrained")
    assert trained(tmp_path / "untrained", 2800, "moved") == pytest.approx(-0.5, abs=0.15)
    assert opened(tmp_path / "moved").manifest["stages"] == [[1600, ["the code of target"]]]

    edit(project / "target.py", "-0.5", "0.5  # As it was.")
    trained(tmp_path / "untrained", 1608, "reverted")
    np.testing.assert_equal(stored_rewards("reverted"), stored_rewards("unbroken"))

    (project / "target.py").write_text("AT = 9")  # This process still runs the module as it imported it.
    trained(tmp_path / "reverted", 1616, "stale")
    trained(tmp_path / "reverted", 1616, "shifted", {"env_kwargs.shift": -1})
    stages = [opened(tmp_path / folder).manifest["stages"] for folder in ("stale", "shifted")]
    assert stages == [[], [[1608, ["env_kwargs"]]]]
