"""Records that are empty, torn or missing come back from the checkpoints and settings.yaml."""

import shutil
from dataclasses import replace
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import longrein as api
from commands import FIXTURES
from longrein_base.storage import Location
from longrein_experiments.launching.preflight import checked_changes
from longrein_experiments.report import write_report
from longrein_experiments.runs.reading import open_run, read_trials
from watch.driven import new_run

HARMS = {"empty": lambda file: file.write_text(""), "missing": Path.unlink}


def picture(folder):
    """All that a resume or a user needs of the run. The rate and the order of launches are not in a checkpoint."""
    run = open_run(Location.parse(folder))
    status = [replace(trial, steps_per_second=None) for trial in api.status(folder).trials]
    return run.settings, status, [run.settings_of(trial) for trial in read_trials(run)], len(run.launches)


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("records", ["run.json", "trials/*/trial.json", "**/[rt]*.json"])
@pytest.mark.parametrize("fixture", ["run-v1", "runs-v2/ppo-task"])
def test_a_run_is_the_same_after_its_records_are_rebuilt(fixture, records, harm, tmp_path, capsys):
    folder = shutil.copytree(FIXTURES / fixture, tmp_path / "run")
    before, given = picture(folder), open_run(Location.parse(folder)).given
    harmed = list(folder.glob(records))
    for file in harmed:
        HARMS[harm](file)
    assert picture(folder) == before
    said = capsys.readouterr().err
    assert all(f"{file} is damaged or missing" in said for file in harmed)
    assert api.load_policy(folder).origin["steps"] == before[1][0].steps

    api.train(given, folder)  # The first command, repeated.
    assert all(file.stat().st_size for file in harmed)
    assert picture(folder) == before


def test_a_change_that_a_resume_made_outlives_the_loss_of_run_json(tmp_path):
    folder = shutil.copytree(FIXTURES / "runs-v2/ppo-task", tmp_path / "run")
    api.resume(folder, {"lr": 0.125})
    (folder / "run.json").unlink()
    assert [settings.lr for settings in picture(folder)[2]] == [0.125]


def test_torn_metrics_are_reported_from_the_checkpoint_and_mended_by_a_resume(tmp_path, capsys):
    folder = shutil.copytree(FIXTURES / "runs-v1/ppo-gru", tmp_path / "run")
    file = next(folder.glob("trials/*/metrics.parquet"))
    whole, page = pq.read_table(file), write_report(folder).read_bytes()
    for torn in folder.glob("trials/*/metrics.parquet"):
        torn.write_bytes(torn.read_bytes()[:100])
    assert write_report(folder).read_bytes() == page
    assert "metrics.parquet is damaged" in capsys.readouterr().err
    api.resume(folder)
    assert pq.read_table(file).equals(whole)


def test_without_settings_either_the_error_says_what_is_left(tmp_path):
    folder = shutil.copytree(FIXTURES / "run-v1", tmp_path / "run")
    for name in ("run.json", "settings.yaml"):
        (folder / name).write_text("")
    with pytest.raises(api.InputError, match="checkpoints can still be exported"):
        api.status(folder)


def test_a_swept_entry_of_a_nested_argument_outlasts_a_change_to_another_and_the_loss_of_its_record(tmp_path):
    run = new_run(tmp_path, env="toy_tasks:Cart", steps=8, sweep={"params": {"env_kwargs.weights.effort": [-1, -2]}})
    run = run.with_changes(checked_changes(run, {"env_kwargs.weights.goal": 3}, []))
    run.save()
    expected = [{"weights": {"goal": 3, "effort": effort}} for effort in (-1, -2)]
    assert [run.settings_of(trial).env_kwargs for trial in read_trials(run)] == expected

    last = read_trials(run)[-1]
    with api.Trainer({"env": "toy_tasks:Cart", "env_kwargs": expected[-1]}) as trainer:
        trainer.save(tmp_path / f"checkpoints/{last.name}.1.1/checkpoint_000000")
    (folder := tmp_path / "trials" / last.name).joinpath("trial.json").unlink()
    assert read_trials(run)[-1].params == {"env_kwargs.weights.effort": -2}
    assert api.load_policy(folder).env_kwargs == expected[-1]


def test_an_entry_of_an_argument_that_is_swept_whole_cannot_be_changed(tmp_path):
    run = new_run(tmp_path, sweep={"params": {"env_kwargs.weights": [{"a": 1}, {"a": 2}]}})
    with pytest.raises(api.InputError, match="The sweep sets these"):
        checked_changes(run, {"env_kwargs.weights.b": 3}, [])
