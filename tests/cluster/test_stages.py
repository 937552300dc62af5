"""What a run keeps when its task changes, and which policy it then stands for."""

import json
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import longrein as api
from commands import FIXTURES, longrein
from launches_without_ray import TINY, working_in
from longrein._cli.status import status as status_command
from longrein_base.errors import InputError
from longrein_base.storage import Location
from longrein_experiments.runs.reading import open_run, read_trials
from longrein_experiments.runs.store import CheckpointStore
from longrein_policy.file import read_policy
from longrein_training.checkpoint import Checkpoint, Snapshot
from watch.driven import EVALUATE, Driven, launch, new_run, policy_at, settle

ERROR = "env/error"


def steps_of(source):
    return source and api.load_policy(source).origin["steps"]


def kept(run):
    """Each finished stage's last checkpoint and best policy, and then the best policy now, by their steps."""
    stages = api.status(run.location).trials[0].stages
    best = steps_of(run.best_policy(read_trials(run)[0]))
    return [*((steps_of(stage.checkpoint), steps_of(stage.best_policy)) for stage in stages), best]


def train(run, errors, *, edited=False):
    trial = Driven(launch(open_run(run.location)), edited=edited)
    for steps, error in errors.items():
        trial.reach(steps, {ERROR: error}, save=True)


def first_stage(folder, keep=1):
    run = new_run(folder, objective=f"-{ERROR}", steps=9000, checkpoint={"keep": keep})
    train(run, {100: 3, 200: 1, 300: 2})
    return run


def test_each_stage_keeps_its_last_checkpoint_and_best_policy_for_good(root):
    run = first_stage(root)
    train(run, {400: 8, 500: 9}, edited=True)
    train(run, {600: 20}, edited=True)
    train(run, {700: 10, 800: 30})
    assert kept(run) == [(300, 200), (500, 400), 700]
    assert [checkpoint.steps for checkpoint in run.checkpoints(read_trials(run)[0])] == [800, 500, 300]


def test_stages_are_listed_and_outlast_the_records_and_a_change_of_objective(tmp_path):
    run = first_stage(tmp_path)
    train(run, {400: 8, 500: 9, 9000: 10}, edited=True)
    said = CliRunner().invoke(status_command, [str(tmp_path)]).output
    assert "stage 1, steps 0 to 300, until a change to the model" in said
    assert f"Best policy: {api.status(tmp_path).trials[0].stages[0].best_policy}" in said
    api.resume(tmp_path, {"objective": ERROR})
    assert kept(run) == [(300, 200), 9000]
    api.resume(tmp_path, {"objective": f"-{ERROR}"})
    assert kept(run) == [(300, 200), 400]
    for record in ("run.json", "trials/seed-0/trial.json"):
        (tmp_path / record).write_text("")
    assert kept(run) == [(300, 200), 400]


class Killed(BaseException):
    pass


@pytest.mark.parametrize("writes", range(3))
def test_a_kill_at_any_write_of_a_stages_first_checkpoint_loses_nothing(tmp_path, monkeypatch, writes):
    run = first_stage(tmp_path)
    trial, left, write = Driven(launch(open_run(run.location)), edited=True), [None] * writes, Location.write_bytes

    def write_or_die(file, data):
        if file.name.startswith("best") or file.name == "metrics.parquet":
            if not left:
                raise Killed
            left.pop()
        write(file, data)

    with monkeypatch.context() as patch, suppress(Killed):
        patch.setattr(Location, "write_bytes", write_or_die)
        trial.reach(400, {ERROR: 8}, save=True)
        pytest.fail("It was not killed.")
    assert kept(run)[0] == (300, 200)
    train(run, {500: 9})
    assert kept(run) == [(300, 200), 400]


def test_a_stage_that_loses_its_checkpoints_gives_way_to_the_one_before(tmp_path):
    run = first_stage(tmp_path)
    train(run, {400: 8}, edited=True)
    run.checkpoints(read_trials(run)[0])[0].policy.write_bytes(b"torn")
    train(run, {500: 5})
    assert kept(run) == [200]


def test_an_evaluation_counts_only_in_its_own_stage_and_only_once_that_has_a_checkpoint(tmp_path):
    run = new_run(tmp_path, evaluate=EVALUATE, objective="eval/length_mean")  # Of equals, the latest is the best.
    Driven(first := launch(run)).reach(200, evaluate=True, save=True)
    settle(first)
    Driven(killed := launch(run), edited=True).reach(300, evaluate=True)
    settle(killed)
    assert (kept(run), steps_of(tmp_path)) == ([200], 200)

    Driven(stopped := launch(run)).reach(400, evaluate=True, save=True)  # The edit was reverted.
    stopped.close()
    trial = Driven(last := launch(run), edited=True)
    trial.reach(500, save=True)  # Before the result of step 400 is in.
    assert kept(run) == [(400, 200), 500]
    trial.reach(600, evaluate=True)
    trial.reach(700, save=True)
    settle(last)
    assert (kept(run), steps_of(tmp_path)) == ([(400, 400), 600], 600)


def test_a_released_runs_change_of_arguments_is_a_stage(tmp_path):
    run = first_stage(tmp_path)
    run = open_run(run.location).with_changes({"env_kwargs.g": 20})
    run.launches.append({"changes": run.changes, "changed_at": {"seed-0": 300}})
    run.save()
    train(run, {400: 8, 500: 9})
    assert kept(run) == [(300, 200), 400]


def test_repeating_train_on_a_finished_run_mentions_an_edit_and_changes_nothing(tmp_path, monkeypatch, capsys):
    folder = shutil.copytree(FIXTURES / "runs-v2/sac-camera", tmp_path / "run")
    given, record = open_run(Location.parse(folder)).given, (folder / "run.json").read_bytes()
    api.train(given, folder)
    assert "has changed" not in capsys.readouterr().err
    (edited := tmp_path / "edited.py").write_text((FIXTURES.parent / "released_envs.py").read_text() + "WIND = 1")
    monkeypatch.setattr("released_envs.__file__", str(edited))
    api.train(given, folder)
    assert "has changed since the run ended (the code of released_envs)" in capsys.readouterr().err
    assert (folder / "run.json").read_bytes() == record


def test_scores_on_an_earlier_task_neither_stop_nor_outrank_a_trial(tmp_path, monkeypatch):
    def stop(*_):
        raise Killed

    run = new_run(tmp_path, objective=f"-{ERROR}", sweep={"params": {"lr": [1, 2]}, "early_stop": "asha"})
    first = launch(run)
    Driven(first).reach(800, {ERROR: 1})
    Driven(first, "b").reach(50, {ERROR: 1}, save=True)
    monkeypatch.setattr("longrein_experiments.launching.experiment.launch", stop)
    with pytest.raises(Killed):
        api.resume(tmp_path, {"env_kwargs.g": 20})
    trial = Driven(launch(open_run(run.location)), edited=True)
    assert [trial.reach(steps, {ERROR: 50}) for steps in (100, 800)] == [False, True]
    assert api.status(tmp_path).best == "001_lr-2_seed-0"


@pytest.mark.parametrize("harmed", [100, 200])
def test_nothing_is_pruned_on_the_word_of_a_checkpoint_with_one_wrong_byte(tmp_path, harmed):
    run = new_run(tmp_path)
    (trial,) = read_trials(run)
    store = CheckpointStore(run, trial, [])
    attempt = Path(store.new_attempt().path)
    for steps in (50, 60, 100, 200):
        (folder := attempt / f"checkpoint_{steps}").mkdir(parents=True)
        Snapshot({"buffer": np.zeros(2**20)}, policy_at(steps), policy_at(steps).origin).write(folder)
    with (attempt / f"checkpoint_{harmed}/state-000.safetensors").open("r+b") as file:
        file.seek(2**22)
        file.write(b"!")
    with suppress(InputError):
        store.add("checkpoint_200", keep=2)
    Checkpoint.open(Location.parse(attempt / "checkpoint_60")).check()


@pytest.mark.parametrize("litter", [".DS_Store", "._run", "Thumbs.db", "desktop.ini", "lost+found/file"])
def test_a_folder_that_holds_only_litter_counts_as_empty(tmp_path, monkeypatch, litter):
    def stop(*_):
        raise Killed

    (tmp_path / litter).parent.mkdir(exist_ok=True)
    (tmp_path / litter).touch()
    monkeypatch.setattr("longrein_experiments.launching.experiment.launch", stop)
    with pytest.raises(Killed):
        api.train({"env": "Pendulum-v1"}, tmp_path)
    for folder in ("trials", "checkpoints"):
        (tmp_path / folder / litter).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / folder / litter).touch()
    assert [trial.state for trial in api.status(tmp_path).trials] == ["pending"]
    assert (tmp_path / litter).exists()


PAID = """
import wage
from toy_envs import Toy

class Paid(Toy):
    def reward(self, action):
        return wage.PAY
"""


def test_an_edited_run_starts_a_stage_and_a_moved_one_does_not(tmp_path, capsys):
    (work := tmp_path / "work").mkdir()
    (work / "paid.py").write_text(PAID)
    (work / "wage.py").write_text("PAY = 5")
    given, run = {"env": "paid:Paid", "steps": 64, "checkpoint": {"keep": 1, "every": 64}, **TINY}, tmp_path / "run"
    with working_in(work):
        api.train(given, run)
    (work / "wage.py").write_text("PAY = -12")
    with working_in(work):
        api.train(given, run)
        assert "has changed since the run ended (the code of wage)" in capsys.readouterr().err
        api.resume(run, {"steps": 192})
        assert "a new stage starts" in capsys.readouterr().err

    (work / "wage.py").write_text("PAY = -12  # Each step.")
    with working_in(shutil.move(work, tmp_path / "elsewhere")):
        api.resume(run, {"steps": 256})
    (trial,) = json.loads(longrein("status", tmp_path / "run", "--json").stdout)["trials"]
    (stage,) = trial["stages"]
    best = [Location.parse(file) for file in (stage["best_policy"], tmp_path / "run/trials/seed-0/best.safetensors")]
    assert [read_policy(file).origin["return_mean"] for file in best] == [5, -12]
    assert (steps_of(stage["checkpoint"]), trial["steps"]) == (64, 256)
