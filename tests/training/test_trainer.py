"""`longrein.Trainer`, as its users meet it."""

import os
import signal
import subprocess
import sys
import traceback
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import longrein
from longrein import InputError, Trainer
from longrein_base.storage import Location
from released_envs import Slider
from toy_envs import Faulty, Reporter, Slow, Toy
from trainers import assert_same_state, opened

TINY = {"num_envs": 4, "ppo": {"rollout": 8, "minibatch": 32, "epochs": 1}, "network.hidden": [4]}
SCRIPT = f"""
import sys, gymnasium, numpy as np, longrein

class Mine(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Box(-1, 1, (1,))
    calls = 0

    def reset(self, seed=None, options=None):
        return np.zeros(1, np.float32), {{}}

    def step(self, action):
        Mine.calls += 1
        if Mine.calls == 40:
            print("hello from", Mine.calls)
            breakpoint()
        return np.zeros(1, np.float32), 1.0, True, False, {{}}

with longrein.Trainer({{"env": Mine, "steps": 64, **{TINY}}}, seed=3) as trainer:
    trainer.step()
    trainer.save("ckpt")
trainer = longrein.Trainer.load("ckpt", env=Mine)
print(trainer.step()["steps"], trainer.done, "ray" in sys.modules)
"""


@pytest.mark.slow
def test_a_class_from_the_script_trains_with_prints_and_breakpoints_and_no_ray(tmp_path):
    options = {"cwd": tmp_path, "input": "p Mine.calls + 2\ncontinue\n", "capture_output": True, "text": True}
    result = subprocess.run([sys.executable, "-c", SCRIPT], **options)
    assert result.returncode == 0, result.stderr
    assert "hello from 40" in result.stdout
    assert "(Pdb) 42" in result.stdout
    assert result.stdout.endswith("64 True False\n")
    assert longrein.load_policy(tmp_path / "ckpt").origin["seed"] == 3
    with pytest.raises(InputError, match=r"trained on Mine\. Give that again with env="):
        Trainer.load(tmp_path / "ckpt")


@pytest.mark.slow
@pytest.mark.usefixtures("optimized")
def test_the_manuals_example_learns(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page, names = (Path(__file__).parents[2] / "docs/trainer.md").read_text(), {"__name__": "__main__"}
    exec(page.partition("```python")[2].partition("```")[0], names)
    assert names["row"]["env/error"] < 0.35
    np.testing.assert_allclose(names["policy"].act([[-0.5], [0.5]]), [[-0.5], [0.5]], atol=0.25)


@pytest.mark.parametrize("env", [Reporter, lambda length: Reporter(length), "toy_envs:Reporter"], ids=range(3))
def test_a_loaded_trainer_ends_with_the_bits_of_an_unbroken_one(env, tmp_path):
    with Trainer({"env": env, "env_kwargs": {"length": 5}, "steps": 96, **TINY}) as unbroken:
        assert unbroken.step()["steps"] == unbroken.steps == 32
        unbroken.save(tmp_path / "first")
        with Trainer.load(tmp_path / "first", env=None if env in (Reporter, "toy_envs:Reporter") else env) as loaded:
            for name, trainer in (("unbroken", unbroken), ("loaded", loaded)):
                while not trainer.done:
                    trainer.step()
                trainer.save(tmp_path / name)
    assert_same_state(opened(tmp_path / "loaded"), opened(tmp_path / "unbroken"))


def test_a_checkpoint_carries_the_policy_that_it_started_from(tmp_path):
    first = Trainer({"env": Slider, **TINY})
    first.save(tmp_path / "a")
    longrein.export(tmp_path / "a", tmp_path / "p.safetensors")
    Trainer({"env": Slider, "init_from": tmp_path / "p.safetensors", **TINY, "network.hidden": [9]}).save(
        tmp_path / "b"
    )
    (tmp_path / "p.safetensors").unlink()
    assert bytes(tmp_path) not in (tmp_path / "b/checkpoint.json").read_bytes()
    assert (Trainer.load(tmp_path / "b").policy().layers[0].weight == first.policy().layers[0].weight).all()


def test_an_experiment_file_gives_the_settings_and_unread_ones_are_named(tmp_path, capsys):
    (tmp_path / "a.yaml").write_text("env: Pendulum-v1\nseeds: 0-2\nsac.batch: 8\ncheckpoint: {every: 5m}")
    assert Trainer(tmp_path / "a.yaml", seed=7, overrides={"num_envs": 1}).policy().origin["seed"] == 7
    said = capsys.readouterr().err
    assert "nothing reads 'sac.batch'" in said
    assert "nothing reads 'checkpoint.every'" in said


def test_even_slow_environments_stay_in_this_process_unless_cores_are_asked_for(capsys, monkeypatch):
    monkeypatch.setattr("longrein_training.process.usable_cpus", lambda: 2)
    for settings, route in [
        ({}, "1 process"),
        ({"resources.cpus": 2}, "2 processes"),
        ({"resources.cpus": 2, "env": Slow}, "1 process"),
    ]:
        Trainer({"env": "toy_envs:Slow", **TINY, **settings}).close()
        assert f"in {route};" in capsys.readouterr().err


def test_an_environments_exception_ends_in_its_own_frame_and_a_save_holds_the_last_whole_iteration(tmp_path):
    trainer = Trainer({"env": Faulty, "env_kwargs": {"fault": "raises", "at": 30}, **TINY})
    with pytest.raises(longrein.LongreinError) as caught:
        while not trainer.done:
            trainer.step()
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    assert traceback.extract_tb(caught.value.__traceback__)[-1].name == "explode"
    trainer.save(tmp_path)
    with Trainer({"env": Faulty, "env_kwargs": {"fault": "raises", "at": 30}, **TINY}) as stopped_in_time:
        for _ in range(3):
            stopped_in_time.step()
        stopped_in_time.save(tmp_path / "whole")
    assert_same_state(opened(tmp_path), opened(tmp_path / "whole"))


def test_ctrl_c_waits_for_the_iterations_end_and_a_second_does_not(tmp_path):
    class Impatient(Reporter):
        presses = 0

        def step(self, action):
            while Impatient.presses:
                Impatient.presses -= 1
                signal.raise_signal(signal.SIGINT)
            return super().step(action)

    trainer = Trainer({"env": Impatient, **TINY})
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A Tuner in an earlier test leaves its own.
    for Impatient.presses in (1, 2):
        with pytest.raises(KeyboardInterrupt):
            trainer.step()
        trainer.save(tmp_path)
        assert opened(tmp_path).steps == 32
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_metric_that_was_reported_once_stays_a_key():
    class Once(Toy):
        def step(self, action):
            return *super().step(action)[:4], {"early": 1} if self.age == 3 else {}

    trainer = Trainer({"env": Once, "env_kwargs.length": 99, **TINY})
    np.testing.assert_equal([trainer.step()["env/early"] for _ in range(2)], [1, np.nan])


def test_another_environment_can_stand_in_for_a_built_in_one(tmp_path, capsys):
    def unpaid():
        return gymnasium.wrappers.TransformReward(
            gymnasium.make("InvertedPendulum-v5", max_episode_steps=2), lambda _: -1
        )

    Trainer({"env": "InvertedPendulum-v5", **TINY}).save(tmp_path)
    assert Trainer.load(tmp_path, env=unpaid).step()["return_mean"] == -2
    assert "4 of 4 environments could not be restored" in capsys.readouterr().err


@pytest.mark.slow
def test_the_rllib_engine_starts_no_ray():
    settings = {"env": "Pendulum-v1", "engine": "rllib", **TINY}
    script = f"import longrein, ray; print(longrein.Trainer({settings}).step()['steps'], ray.is_initialized())"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).endswith("32 False\n")


def test_a_finished_checkpoint_steps_on_unharmed_or_with_more_steps(tmp_path, capsys):
    trainer = Trainer({"env": Reporter, "env_kwargs": {"length": 5}, "steps": 32, "lr": 0.5, **TINY})
    trainer.step()
    trainer.save(tmp_path)
    assert [trainer.step()["lr"] for _ in range(2)] == [0, 0]
    assert capsys.readouterr().err.count("the learning rate has fallen to 0") == 1
    assert Trainer.load(tmp_path, {"steps": 128}).step()["lr"] == 0.375
    with pytest.raises(InputError, match="num_envs: 4 in the run, 8 now"):
        Trainer.load(tmp_path, {"num_envs": 8})


def test_a_save_that_is_cut_short_leaves_the_earlier_checkpoint_and_the_users_files(tmp_path, monkeypatch):
    trainer, write = Trainer({"env": Reporter, "env_kwargs": {"length": 5}, **TINY}), Location.write_bytes
    trainer.save(tmp_path)
    (tmp_path / "notes.txt").touch()
    trainer.step()
    for fatal in ("state-001.safetensors", "policy.safetensors", "checkpoint.json"):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(
                Location,
                "write_bytes",
                lambda file, data, fatal=fatal: interrupt() if file.name == fatal else write(file, data),
            )
            trainer.save(tmp_path)
        assert Trainer.load(tmp_path).steps == 0
    trainer.save(tmp_path)
    opened(tmp_path).check()
    assert Trainer.load(tmp_path).steps == 32
    assert len(list(tmp_path.iterdir())) == 4
    assert (tmp_path / "notes.txt").exists()


def interrupt():
    raise KeyboardInterrupt


def test_a_folder_that_is_no_checkpoint_is_never_written_to(tmp_path):
    (tmp_path / "policy.safetensors").write_text("mine")
    (tmp_path / "checkpoint.json").write_text("mine")
    trainer = Trainer({"env": Reporter, **TINY})
    for path in (tmp_path, tmp_path / "policy.safetensors"):
        with pytest.raises(InputError, match="is not a checkpoint"):
            trainer.save(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"] * 2


@pytest.mark.parametrize(
    "settings",
    [
        {"env": "planted:make"},
        {"env": "os:mkdir", "env_kwargs.path": "ran"},
        {"env": "playground:CartpoleBalance", "domain_randomization": "planted:vary"},
    ],
)
def test_a_checkpoint_from_elsewhere_does_not_choose_what_runs(settings, tmp_path, monkeypatch):
    snapshot = Trainer({"env": Reporter, **TINY})._trainer.snapshot()
    snapshot.details["settings"].update(settings)
    snapshot.write(tmp_path)
    (tmp_path / "planted.py").write_text("import os; os.mkdir('ran')")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="If you trust the module"):
        Trainer.load(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Trainer({"env": gymnasium.make("Pendulum-v1")}), "a class or function that makes environments"),
        (lambda shared=Reporter(): Trainer({"env": lambda: shared}), "the same object each time"),  # noqa: B008
        (lambda: Trainer({"env": dict}), "not a gymnasium.Env"),
        (lambda: Trainer({"env": Reporter, "env_kwargs": {"lenght": 1}}), "Did you mean 'env_kwargs.length'"),
        (lambda: Trainer({"steps": 5}), "'env' is needed"),
        (lambda: Trainer({"env": Reporter, "seeds": [0, 1]}), "Choose one with seed="),
        (lambda: Trainer({"env": Reporter}, seed=-1), "'seeds' cannot be"),
        (lambda: Trainer({"env": Reporter, "sweep.params.lr": [1, 2]}), "takes no 'sweep'"),
        (lambda: Trainer.load("nowhere"), "nowhere does not exist"),
        (lambda: Trainer.load(__file__), "use the setting init_from"),
    ],
)
def test_a_mistake_is_named(make, message):
    with pytest.raises(InputError, match=message):
        make()


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="Only Linux has such quotas.")
@pytest.mark.parametrize(("quota", "threads"), [("50000 100000", 1), ("250000 100000", 3), ("max 100000", 8)])
def test_a_containers_quota_limits_the_simulators_threads(quota, threads, tmp_path, monkeypatch, capfd):
    (tmp_path / "cpu.max").write_text(quota)
    monkeypatch.setattr("longrein_training.process._CPU_QUOTA", tmp_path / "cpu.max")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8))
    longrein.Trainer({"env": "Hopper-v5"}).close()
    assert f"on {threads} thread" in capfd.readouterr().err
