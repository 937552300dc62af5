"""Which preset an environment gets."""

import sys
from functools import partial
from pathlib import Path

import gymnasium
import pytest
from gymnasium.envs.mujoco.ant_v5 import AntEnv

import longrein
from longrein.robots import Go1Walk
from longrein_base.storage import Location
from longrein_experiments.runs.records import Run
from longrein_training.configure.keys import flat_settings
from longrein_training.configure.resolve import resolve
from toy_envs import Toy


class Trot(Go1Walk):
    pass


class SlowTrot(Trot):
    pass


class MyAnt(AntEnv):
    pass


def preset(env, **given):
    return flat_settings(resolve({"env": env, **given})) | {"env": None}


@pytest.mark.parametrize("env", [f"{__name__}:Trot", f"{__name__}:SlowTrot", "longrein.robots.go1:Go1Walk"])
def test_a_subclass_gets_the_preset_of_its_base_below_the_users_settings(env):
    assert preset(env, lr=0.5, steps=100) == preset("longrein.robots:Go1Walk", lr=0.5, steps=100)
    assert (preset(env)["num_envs"], preset(env)["network.history"]) == (256, 3)
    assert preset(env, preset="none") == preset("toy_envs:Toy", preset="none")


def test_a_class_that_is_given_to_a_trainer_gets_the_preset_of_its_base():
    class Local(Go1Walk):
        pass

    with longrein.Trainer({"env": partial(Local), "num_envs": 2}) as trainer:
        assert trainer.policy().history == 3


def test_a_name_alone_brings_no_preset(monkeypatch):
    monkeypatch.setattr("toy_envs.Go1Walk", type("Go1Walk", (Toy,), {}), raising=False)
    assert preset("toy_envs:Go1Walk") == preset("toy_envs:Toy")


@pytest.mark.parametrize("algo", ["ppo", "sac"])
def test_a_subclass_of_gymnasiums_task_gets_its_preset_but_keeps_its_whole_observation(algo):
    assert preset(f"{__name__}:MyAnt", algo=algo) == preset("Ant-v5", algo=algo) | {"network.first_features": None}


def test_a_subclass_of_playgrounds_task_gets_its_preset():
    from mujoco_playground._src.locomotion.go1.joystick import Joystick

    settings = resolve({"env": "<callable>:Mine"}, maker=type("Mine", (Joystick,), {}))
    assert flat_settings(settings) | {"env": None} == preset("playground:Go1JoystickFlatTerrain")


def test_a_module_is_imported_for_its_preset_only_where_that_is_allowed(tmp_path, monkeypatch):
    (tmp_path / "my_gait.py").write_text("from longrein.robots import Go1Walk\nclass Pace(Go1Walk): pass")
    monkeypatch.syspath_prepend(tmp_path)
    resolve({"env": "my_gait:Pace"}, may_import=False)
    assert "my_gait" not in sys.modules
    assert resolve({"env": "my_gait.py:Pace"}).network.history == 3


POSITIONS = "env_kwargs.exclude_current_positions_from_observation"
HUMANOID_XML = str(Path(gymnasium.__file__).parent / "envs/mujoco/assets/humanoid.xml")


@pytest.mark.parametrize(
    ("given", "features"),
    [
        ({"env": "Ant-v5"}, 13 + 14),
        ({"env": "Ant-v5", POSITIONS: False}, 15 + 14),
        ({"env": "Ant-v5", "algo": "sac", "env_kwargs.xml_file": HUMANOID_XML}, 22 + 23),
        ({"env": "Ant-v5", "algo": "sac", "preset": "thrifty", POSITIONS: False}, 15 + 14),
        ({"env": "Ant-v5", POSITIONS: False, "network.first_features": 5}, 5),
        ({"env": "Humanoid-v5"}, 22 + 23),
        ({"env": "Humanoid-v5", POSITIONS: False, "env_kwargs.include_cinert_in_observation": False}, 24 + 23),
    ],
)
def test_a_preset_keeps_every_position_and_velocity_and_nothing_else(given, features):
    assert resolve(given).network.first_features == features


def test_each_trial_of_a_sweep_over_the_environments_arguments_keeps_its_own_state():
    given = {"env": "Ant-v5", f"sweep.params.{POSITIONS}": [True, False]}
    run = Run(Location("nowhere"), given, flat_settings(resolve(given)))
    assert [run.swept_settings({POSITIONS: hides}).network.first_features for hides in (True, False)] == [27, 29]


def test_a_policy_takes_the_whole_observation_and_heeds_the_last_joint_speed():
    with longrein.Trainer({"env": "Ant-v5", POSITIONS: False, "num_envs": 1}) as trainer:
        assert trainer.policy().layers[0].weight.any(1).tolist() == [True] * 29 + [False] * 78


@pytest.mark.parametrize("env", ["Pendulum-v1", "toy_envs:Toy"])
def test_the_state_of_another_kind_of_environment_is_refused(env):
    with pytest.raises(longrein.InputError, match="is for Gymnasium's MuJoCo tasks"):
        resolve({"env": env, "network.first_features": "state"})
