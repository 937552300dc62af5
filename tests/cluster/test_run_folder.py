"""The run folder's rules, without Ray."""

import errno
import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import longrein as api
from commands import FIXTURES, longrein
from longrein_base.errors import InputError, LongreinError
from longrein_base.storage import Location
from longrein_experiments.launching.preflight import checked_changes
from longrein_experiments.runs.lock import is_locked, locked
from longrein_experiments.runs.reading import open_run, read_trials
from longrein_experiments.runs.sources import load_source, source_stamp
from longrein_experiments.runs.store import CheckpointStore
from longrein_policy.file import read_policy
from longrein_training.checkpoint import Snapshot
from policies import random_policy


@pytest.fixture
def run(tmp_path):
    """A run as the first release stored it."""
    shutil.copytree(FIXTURES / "run-v1", tmp_path / "run")
    return open_run(Location.parse(tmp_path / "run"))


def files(run):
    return {
        path: path.read_bytes() for path in Path(run.location.path).rglob("*") if path.is_file() and path.stat().st_size
    }


@pytest.mark.slow
def test_a_released_run_opens_and_trains_on(run):
    statuses = api.status(run.location).trials
    assert [(trial.state, trial.steps) for trial in statuses] == [("done", 128), ("done", 128)]
    for trial in read_trials(run):  # One of PPO and one of SAC.
        with api.Trainer.load(run.folder(trial), {"steps": 160}) as running:
            expected = api.load_policy(run.folder(trial)).probes.actions
            assert running.policy().probes.actions == pytest.approx(expected, abs=1e-5)
            assert 128 < running.step()["steps"] <= 160


def test_every_kind_of_source_in_a_run_gives_its_policy_and_says_which(run, tmp_path):
    best = next(trial for trial in api.status(run.location).trials if trial.name == api.status(run.location).best)
    assert f"Using trial {best.name}, the best of 2 trials, at step 128." in load_source(run.location).notes
    for source in (run.location, run.location / "trials" / best.name, best.checkpoint, best.policy):
        assert load_source(source).from_run
        assert source_stamp(source) == source_stamp(best.policy)
    assert not load_source(shutil.copy(best.policy, tmp_path)).from_run


def test_other_settings_on_an_existing_run_are_refused_with_the_difference(run, capsys):
    before = files(run)
    with pytest.raises(InputError, match=re.escape("gamma: 0.95 in the run, 0.5 now")):
        api.train(run.given | {"gamma": 0.5}, run.location)
    assert api.train(run.given, run.location).trials[0].state == "done"
    assert "is finished. To extend it" in capsys.readouterr().err
    assert files(run) == before


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"network.hidden": [9, 9]}, "network.hidden: [4] in the run, [9, 9] now"),
        ({"env_kwargs.gravity": 1}, "gravity"),
        ({"steps": 64}, "already at step 128"),
        ({"seeds": [1]}, "not remove"),
        ({"algo": "ppo"}, "The sweep sets these"),
        ({"gama": 1}, "Did you mean 'gamma'"),
    ],
)
def test_a_change_that_cannot_be_applied_is_refused_and_touches_nothing(run, changes, message):
    before = files(run)
    with pytest.raises(InputError, match=re.escape(message)):
        api.resume(run.location, changes)
    assert files(run) == before


def test_a_change_that_can_be_applied_is_passed_on(run):
    assert checked_changes(run, {"lr": 0, "steps": 4096.0}, read_trials(run)) == {"lr": 0, "steps": 4096}


def test_a_folder_with_other_things_in_it_is_never_taken_over(tmp_path):
    (tmp_path / "thesis.tex").write_text("")
    with pytest.raises(InputError, match="is not a run"):
        api.train({"env": "Pendulum-v1"}, tmp_path)
    with pytest.raises(InputError, match="is not a Longrein run"):
        api.resume(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]


def test_a_mistake_ends_the_command_before_ray_and_leaves_no_folder(tmp_path):
    said = longrein("train", "env=Hoper-v5", "--out", tmp_path / "run", code=2).stderr
    assert said == "Error: Unknown environment 'Hoper-v5' in the setting 'env'. Did you mean 'Hopper-v5'?\n"
    assert not (tmp_path / "run").exists()


def test_networks_that_no_memory_holds_are_refused_before_ray(tmp_path):
    with pytest.raises(InputError, match="GB of memory"):
        api.train({"env": "Pendulum-v1", "network.critic_hidden": [65536] * 32}, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_status_tells_running_from_interrupted_and_loads_no_ray(run):
    run.save_trial(replace(read_trials(run)[0], state="running", steps=999))
    with locked(run.location):
        assert api.status(run.location).trials[0].steps == 999
        assert api.status(run.location).trials[0].state == "running"
    script = (
        "import longrein, sys; print(longrein.status(sys.argv[1]).trials[0].state, {'ray', 'jax'} & set(sys.modules))"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", script, run.location.path], text=True) == "interrupted set()\n"
    )


def test_a_second_driver_is_refused_on_a_file_system_without_locks(run, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.flock", no_locks)
    monkeypatch.setattr("longrein_experiments.runs.lock._RENEWAL_SECONDS", 0.2)
    with locked(run.location):
        assert is_locked(run.location)
        with pytest.raises(InputError, match="Another process is training"):
            api.resume(run.location)
    assert not is_locked(run.location)


def test_a_newer_record_is_named_and_not_taken_for_damaged(run):
    Path(run.location.path, "run.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(InputError, match="newer Longrein"):
        api.status(run.location)


def test_pruning_keeps_the_newest_good_checkpoints_and_the_best_policy_across_launches(run):
    trial, warnings = replace(read_trials(run)[0], name="new", saved_steps=0), []

    def launch():
        run.launches.append({})
        store = CheckpointStore(run, trial, run.attempts()[trial.name])
        return store, store.newest(warnings.append), Path(store.new_attempt().path)

    def save(steps, score):
        (folder := attempt / f"checkpoint_{steps:06d}").mkdir(parents=True)
        details = {"steps": steps, "return_mean": score}
        Snapshot({}, random_policy(hidden=(), origin=details), details).write(folder)
        trial.saved_steps = store.add(folder.name, keep=2).steps
        return folder

    store, _, attempt = launch()
    _, _, third, fourth = save(1, None), save(2, 9.0), save(3, 5.0), save(4, 6.0)
    assert sorted(attempt.iterdir()) == [third, fourth]

    (fourth / "policy.safetensors").write_bytes(b"")
    store, start, attempt = launch()
    assert (start.steps, len(warnings)) == (3, 1)
    fifth = save(5, 7.0)
    assert [checkpoint.steps for checkpoint in run.checkpoints(trial)] == [5, 3]
    assert not fourth.exists()
    assert read_policy(run.best_policy(trial)).origin["steps"] == 2

    (on_its_way := attempt / "checkpoint_000007").mkdir()
    store.add(fifth.name, keep=2)
    on_its_way.rmdir()  # It was left alone.

    shutil.rmtree(fifth)
    assert launch()[1].steps == 3
    assert "at step 5 is missing. Going on from the one before, at step 3" in warnings[1]
    shutil.rmtree(third)
    with pytest.raises(LongreinError, match="No good checkpoint is left"):
        launch()
    trial.saved_steps = 0  # As after a kill in the middle of the first save.
    third.mkdir()
    assert launch()[1] is None
    assert "Going on from step 0" in warnings[2]
