"""Saving into a folder that may hold something already, and being stopped while at it."""

import itertools
import shutil
import signal

import numpy as np
import pytest

import longrein
import stores
from longrein_base.errors import InputError
from longrein_base.storage import Location
from longrein_policy.file import read_policy
from longrein_training import checkpoint as checkpoints
from longrein_training.checkpoint import Checkpoint, Snapshot
from policies import random_policy
from toy_envs import Reporter


class Killed(BaseException):
    pass


def snapshot(steps, same_policy=False):
    """All its parts tell `steps`."""
    policy, teacher = random_policy(hidden=(1 if same_policy else steps,)), random_policy(hidden=(steps,))
    arrays = {name: np.full(4, steps) for name in "ab"}
    return Snapshot(arrays, policy, {"steps": steps}, {"distill.teacher": teacher})


def whole_steps(folder, same_policy=False):
    """Those of the folder's checkpoint, to which all its parts must belong."""
    checkpoint = Checkpoint.open(folder)
    checkpoint.check()
    assert [array[0] for array in checkpoint.arrays().values()] == [checkpoint.steps] * 2
    assert checkpoint.source("distill.teacher").layers[0].bias.size == checkpoint.steps
    for policy in (longrein.load_policy(str(folder)), read_policy(folder / "policy.safetensors")):
        assert policy.layers[0].bias.size == (1 if same_policy else checkpoint.steps)
    return checkpoint.steps


def is_killed(saved, folder, changes):
    """Save, but let only so many writes and removals happen."""
    left = itertools.count(changes, -1)

    def dying(change):
        def call(*arguments):
            if next(left) <= 0:
                raise Killed
            change(*arguments)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("write_bytes", "remove"):
            patch.setattr(Location, name, dying(getattr(Location, name)))
        try:
            saved.replace(folder)
        except Killed:
            return True
    return False


@pytest.fixture(autouse=True)
def a_file_for_each_array(monkeypatch):
    monkeypatch.setattr(checkpoints, "_FILE_BYTES", 1)


@pytest.mark.parametrize("same_policy", [False, True])
def test_two_saves_that_are_killed_anywhere_each_leave_the_old_checkpoint_or_the_new(
    tmp_path, same_policy, monkeypatch
):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    first, second, third = (snapshot(steps, same_policy) for steps in (1, 2, 3))
    seen = []
    for changes in range(11):
        once = Location.parse(tmp_path / str(changes))
        first.replace(once)
        assert is_killed(second, once, changes) == (changes < 10)
        seen.append(whole_steps(once, same_policy))
        for later_changes in itertools.count():
            twice = Location.parse(shutil.copytree(once.path, tmp_path / f"{changes}-{later_changes}"))
            if not is_killed(third, twice, later_changes):
                break
            assert whole_steps(twice, same_policy) in (seen[-1], 3)
        assert (whole_steps(twice, same_policy), len(twice.children())) == (3, 5)
    assert seen == sorted(seen)
    assert set(seen) == {1, 2}


@pytest.mark.parametrize("changes", range(7))
def test_a_first_save_that_was_killed_does_not_stand_in_the_way_of_the_next(tmp_path, changes):
    folder = Location.parse(tmp_path)
    assert is_killed(snapshot(1), folder, changes)
    (tmp_path / f".{'0' * 32}.partial").write_text("of the write that was killed")
    snapshot(2).replace(folder)
    assert (whole_steps(folder), len(folder.children())) == (2, 5)


@pytest.mark.slow
def test_a_save_to_object_storage_that_is_stopped_at_any_upload_leaves_a_whole_checkpoint():
    with stores.running("gs") as server:
        folder = server.new_bucket() / "ckpt"
        snapshot(1).replace(folder)
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A Tuner in an earlier test leaves its own.
        seen = [1]
        for uploads in range(6):
            left = itertools.count(uploads, -1)

            def press_ctrl_c(_, request, left=left):
                is_new_upload = request.startswith("POST /upload") and "upload_id" not in request
                if is_new_upload and next(left) == 0:
                    signal.raise_signal(signal.SIGINT)

            snapshot(1).replace(folder)
            server.link.watch = press_ctrl_c
            with pytest.raises(KeyboardInterrupt):
                snapshot(2).replace(folder)
            seen.append(whole_steps(folder))
        assert set(seen) == {1, 2}


USERS = ["teacher.safetensors", "init.safetensors", "state-100.safetensors", "state-002.safetensors"]


@pytest.mark.parametrize("name", [*USERS, "policy.safetensors", "checkpoint.json", "checkpoint.next.json"])
@pytest.mark.parametrize("after_a_killed_save", [False, True])
def test_a_folder_with_a_file_that_no_manifest_lists_is_refused_and_left_alone(tmp_path, name, after_a_killed_save):
    if after_a_killed_save:
        assert is_killed(snapshot(1), Location.parse(tmp_path), 1)
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match=f"It holds {name}"):
        snapshot(1).replace(Location.parse(tmp_path))
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


def test_the_users_files_beside_a_checkpoint_outlast_saves_over_it(tmp_path):
    folder = Location.parse(tmp_path)
    (tmp_path / ".DS_Store").write_text("mine")
    Snapshot({}, random_policy(), {"steps": 0}).replace(folder)
    for name in USERS:
        (tmp_path / name).write_text("mine")
    for steps in (1, 2, 3):
        snapshot(steps).replace(folder)
        assert whole_steps(folder) == steps
    assert [(tmp_path / name).read_text() for name in [*USERS, ".DS_Store"]] == ["mine"] * 5


def test_ctrl_c_waits_for_a_trainers_save(tmp_path, monkeypatch):
    def write(file, data, usual=Location.write_bytes):
        if file.name.startswith("state-"):
            signal.raise_signal(signal.SIGINT)
        usual(file, data)

    monkeypatch.undo()
    monkeypatch.setattr(Location, "write_bytes", write)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with longrein.Trainer({"env": Reporter, "num_envs": 1}) as trainer, pytest.raises(KeyboardInterrupt):
        trainer.save(tmp_path)
    Checkpoint.open(Location.parse(tmp_path)).check()
