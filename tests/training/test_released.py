"""What earlier versions stored. Each run in fixtures/ has a checkpoint in mid-episode at step 64, and one at 128."""

import json
import re
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest

import commands
import longrein
import released_depth  # noqa: F401
import released_envs  # noqa: F401  (A checkpoint may name only a module that is imported already.)
from commands import FIXTURES
from longrein_base.storage import Location
from longrein_experiments.launching.experiment import _default_folder
from longrein_experiments.launching.search import missing_trials
from longrein_experiments.runs.reading import open_run, read_trials
from longrein_experiments.runs.stored_settings import settings_for
from longrein_policy.file import read_policy
from longrein_training import migrations
from longrein_training.algorithms import ALGORITHMS
from longrein_training.configure.resolve import resolve
from longrein_training.migrations import Migration, upgrade_arrays
from longrein_training.rollout.collector import Collector
from longrein_training.streams import Stream
from trainers import advance, opened, restored, trainer

# Arrays that earlier versions lack.
ADDED_SINCE = r"blow_ups/|learner/carry/advantage_|envs/(default/|own|\d+/(start|own|earlier_))"
SLOW = ("ppo-mjx", "rllib-ppo", "rllib-sac", "ppo-lstm", "ppo-builtin", "sac-init-from")


def cases(*patterns):
    folders = sorted(folder for pattern in patterns for folder in FIXTURES.glob(f"runs-v*/{pattern}"))
    return [
        pytest.param(folder, id=f"{folder.parent.name}/{folder.name}", marks=[pytest.mark.slow] * (folder.name in SLOW))
        for folder in folders
    ]


def parts_of(folder):
    """The run, its trial, and its first and last checkpoint."""
    run = open_run(Location.parse(folder))
    (trial,) = read_trials(run)
    last, half = run.checkpoints(trial)
    return run, trial, half, last


def assert_pinned(arrays, checkpoint, but=()):
    """The tolerance is for other kinds of CPU. An update moves a weight a hundred times as far."""
    pinned = checkpoint.arrays()
    names = [name for name in arrays if name.startswith(("learner/", "episodes/", "recent/", "steps"))]
    names = [name for name in names if not (name.startswith(but) or re.match(ADDED_SINCE, name))]
    assert "learner/carry/actor/params/layers_0/kernel" in names
    for name in names:
        np.testing.assert_allclose(arrays[name], pinned[name], rtol=1e-4, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("folder", cases("ppo*", "sac*"))
def test_training_gives_the_pinned_weights_from_the_start_and_from_mid_episode(folder, monkeypatch):
    # The pinned run of an MJX task drew its noise, its minibatches and its resets' keys on the host.
    monkeypatch.setattr(Collector, "generator", lambda _, rng: rng)
    if folder.name == "ppo-mjx":
        keys = "longrein_training.envs.mjx.vector.MjxEnvs._reset_keys"
        monkeypatch.setattr(keys, lambda envs, *counters: envs._keys(Stream.RESETS, *counters))
    run, trial, half, last = parts_of(folder)
    init_policy = read_policy(run.source_copies["init_from"]) if run.settings.init_from else None
    running = trainer(run.settings_of(trial), init_policy=init_policy)
    # Beside an inherited scale, the statistics follow the observations. The policy's normaliser is compared instead.
    but = ("learner/obs_rms/",) if init_policy else ()
    assert_pinned(advance(running).snapshot().arrays, last, but)
    assert half.arrays()["episodes/lengths"].any()
    assert_pinned(advance(restored(running, half)).snapshot().arrays, last, but)
    policy = read_policy(last.policy)
    if init_policy:
        np.testing.assert_allclose(running.policy().normalizer.std, policy.normalizer.std, rtol=1e-4)
    assert running.policy().inputs == policy.inputs


@pytest.mark.parametrize("folder", cases("rllib*", "sac-init-from", "sac-camera", "ppo-task", "distill", "soap"))
def test_a_trainer_loads_a_checkpoint_whole_and_goes_on_without_starting_ray(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("ray.init", lambda *_, **__: pytest.fail("Ray was started"))
    half = parts_of(folder)[2]
    with longrein.Trainer.load(half.location) as running:
        running.save(tmp_path)
        assert running.step()["steps"] > 64
    for name, array in opened(tmp_path).arrays().items():
        if not re.match(ADDED_SINCE, name):
            np.testing.assert_array_equal(array, half.arrays()[name], err_msg=name)
    with longrein.Trainer.load(tmp_path) as again:
        assert again.policy().inputs == read_policy(half.policy).inputs


def test_a_first_version_checkpoint_outside_its_run_needs_its_settings(tmp_path):
    run, _, half, _ = parts_of(FIXTURES / "runs-v1/ppo-task")
    lone = shutil.copytree(half.location.path, tmp_path / "lone")
    with pytest.raises(longrein.InputError, match="holds no settings"):
        longrein.Trainer.load(lone)
    with longrein.Trainer.load(lone, run.given) as running:
        assert (running.steps, len(running.policy().inputs)) == (64, 2)


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    """A released sweep over the algorithm, opened by a version whose preset has changed."""
    monkeypatch.setitem(
        ALGORITHMS["ppo"].presets["jax"]["auto"], "Pendulum-v1", {"gamma": 0.5, "network.activation": "elu"}
    )
    return open_run(Location.parse(shutil.copytree(FIXTURES / "run-v1", tmp_path / "run")))


@pytest.mark.parametrize("respelt", [{}, {"steps": "0.128k", "seeds": [0]}])
def test_the_released_command_finds_its_run_after_a_preset_has_changed(sweep, respelt):
    assert [trial.state for trial in longrein.train(sweep.given | respelt, sweep.location).trials] == ["done", "done"]


def test_further_seeds_and_samples_of_a_released_run_keep_its_rules(sweep):
    more, trials = sweep.with_changes({"seeds": [0, 1]}), read_trials(sweep)
    assert [trial.settings for trial in missing_trials(more, trials)] == [trial.settings for trial in trials]
    added = [more.settings_of(trial) for trial in missing_trials(more, [])]
    assert [(settings.legacy, settings.network.conv) for settings in added] == [(sweep.settings.legacy, [])] * 4
    assert sweep.settings.legacy.actor_sees_privileged


def test_the_default_folder_of_a_released_command_is_the_same():
    assert _default_folder({"env": "Pendulum-v1", "sweep.params.gamma": [0.9]}) == "runs/Pendulum-v1-ppo-6b785e"


def as_resumed_in_format_2(run, physics):
    """Rewrite a run's records as format 2 did, which gave a run of format 1 five flags."""
    flags = "actor_sees_privileged stores_unread_obs auto_physics_is_jax flattens_images inherited_normalizer_adapts"
    added = {f"legacy.{flag}": True for flag in flags.split()} | {"network.conv": None, "physics": physics}
    for file in (run / "run.json", *run.glob("trials/*/trial.json")):
        record = json.loads(file.read_text())
        record |= {"format_version": 2, "settings": record["settings"] | added}
        if "changes" in record:
            record["changes"]["physics"] = physics
        file.write_text(json.dumps(record))


@pytest.mark.parametrize(("resumed_with", "physics"), [(None, "jax"), ("auto", "jax"), ("native", "native")])
def test_a_run_of_the_first_format_keeps_its_physics_and_flat_images(tmp_path, resumed_with, physics):
    folder = shutil.copytree(FIXTURES / "runs-v1/ppo-mjx", tmp_path / "run")
    if resumed_with:
        as_resumed_in_format_2(folder, resumed_with)
    run, trial, _, _ = parts_of(folder)
    for settings in (run.settings, run.settings_of(trial)):
        assert (settings.physics, settings.network.conv) == (physics, [])


def test_rebuilt_records_and_tune_configs_get_the_rules_of_a_first_format_checkpoint(tmp_path):
    folder = shutil.copytree(FIXTURES / "runs-v1/ppo-task", tmp_path / "run")
    run, trial, half, _ = parts_of(folder)
    expected = run.settings_of(trial)
    with longrein.Trainer.load(half.location) as running:
        running.save(tmp_path / "saved-now")
    for checkpoint in (half, opened(tmp_path / "saved-now")):
        fitting = settings_for(checkpoint, resolve(run.given))
        assert (fitting.physics, fitting.network.conv, fitting.legacy) == ("jax", [], expected.legacy)
    for record in (folder / "run.json", *folder.glob("trials/*/trial.json")):
        record.unlink()
    rebuilt, trial, _, _ = parts_of(folder)
    assert rebuilt.settings_of(trial) == expected


def test_migrations_of_arrays_follow_one_another(monkeypatch):
    first = Migration(renamed_arrays={"^a$": "b"}, added_arrays=lambda old: {"twice": 2 * old["a"]})
    monkeypatch.setattr(migrations, "MIGRATIONS", [first, Migration(renamed_arrays={"^(b|twice)$": r"new/\1"})])
    assert dict(upgrade_arrays({"a": 1}, 1)) == {"new/b": 1, "new/twice": 2}
    assert dict(upgrade_arrays({"a": 1, "b": 3}, 2)) == {"a": 1, "new/b": 3}


def test_the_current_version_has_a_fixture():
    records = FIXTURES.glob(f"runs-v{migrations.FORMAT_VERSION}/*/run.json")
    assert {json.loads(record.read_text())["format_version"] for record in records} == {migrations.FORMAT_VERSION}


@pytest.mark.ray
def test_the_released_command_resumes_its_run_on_ray(tmp_path, ray_address):
    folder = shutil.copytree(FIXTURES / "runs-v1/ppo-task", tmp_path / "run")
    run, trial, _, last = parts_of(FIXTURES / "runs-v1/ppo-task")
    shutil.rmtree(parts_of(folder)[3].location.path)
    (work := tmp_path / "work").mkdir()
    shutil.copy(FIXTURES.parent / "released_envs.py", work)
    words = [f"{key}={value}" for key, value in run.given.items()]
    said = commands.longrein("train", *words, "--out", folder, "--address", ray_address, cwd=work).stderr
    assert "resuming at step 64" in said
    (status,) = longrein.status(folder).trials
    assert_pinned(opened(status.checkpoint).arrays(), last)
    assert pq.read_table(status.metrics)["steps"].to_pylist() == [128]
    upgraded = open_run(Location.parse(folder))
    assert upgraded.settings_of(read_trials(upgraded)[0]) == run.settings_of(trial)
