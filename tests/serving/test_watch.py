import asyncio
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from longrein_base.storage import StorageError
from longrein_experiments.runs.sources import load_source, source_stamp
from longrein_policy import file
from longrein_policy.file import to_bytes, version_of
from longrein_policy.heads import BoxHead
from longrein_policy.inputs import Input
from longrein_serving.coordinator import Coordinator
from longrein_serving.metrics import Counts
from longrein_serving.served import Served
from longrein_serving.watch import PolicySource, Watch
from policies import random_policy, six_joints

FIRST, SECOND, THIRD = (random_policy(seed=seed, control_period=0.05) for seed in range(3))


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "policy.safetensors"
    path.write_bytes(to_bytes(FIRST))
    return path


def source_of(path):
    return PolicySource(lambda: load_source(path).policy, partial(source_stamp, path))


def watch_of(source):
    watch = Watch(Served.load("arm", to_bytes(FIRST)), source)
    assert watch.poll() is None
    return watch


def with_wrong_probes():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(file, "verify", lambda policy: None)
        return to_bytes(replace(THIRD, probes=FIRST.probes))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lambda: to_bytes(THIRD)[:9000], "damaged"),
        (with_wrong_probes, "probe actions"),
        (lambda: to_bytes(random_policy((Input((11,)),))), "'inputs' would change"),
        (lambda: to_bytes(random_policy(head=BoxHead("rescale", -np.ones(6), np.full(6, 9)))), "'action' would change"),
        (lambda: to_bytes(random_policy(memory="gru")), "'state_size' would change from 0 to 64"),
        (lambda: to_bytes(random_policy(control_period=0.01)), "'control_period' would change from 0.05 to 0.01"),
        (None, "does not exist"),
    ],
)
def test_a_bad_version_is_logged_once_and_the_last_good_one_stays(path, content, cause):
    watch = watch_of(source_of(path))
    wider = random_policy(hidden=(8, 8, 8))
    path.write_bytes(to_bytes(wider))
    assert watch.poll() == f"arm: now serving version {version_of(wider)}."
    path.write_bytes(content()) if content else path.unlink()
    line = watch.poll()
    assert line.startswith(f"arm: keeping version {version_of(wider)}.")
    assert cause in line
    assert watch.poll() is None
    assert watch.newest == (version_of(wider), to_bytes(wider))
    path.write_bytes(to_bytes(SECOND))
    assert watch.poll() == f"arm: now serving version {version_of(SECOND)}."


def test_gains_that_a_later_version_brought_may_not_change_either():
    stiff, soft = (replace(SECOND, robot=six_joints(stiffness)) for stiffness in (35, 20))
    watch = watch_of(PolicySource(iter([FIRST, stiff, THIRD, soft]).__next__, iter("abcd").__next__))
    assert "now serving" in watch.poll()
    assert "now serving" in watch.poll()
    assert "gains" in watch.poll()
    assert watch.newest[0] == version_of(THIRD)


def test_a_failed_read_is_tried_again_and_an_unchanged_source_is_not_read():
    loads = iter([FIRST, StorageError("The storage timed out."), SECOND])

    def load():
        if isinstance(result := next(loads), Exception):
            raise result
        return result

    watch = watch_of(PolicySource(load, iter("aabbb").__next__))
    assert watch.poll() is None
    assert "timed out" in watch.poll()
    assert version_of(SECOND) in watch.poll()
    assert watch.poll() is None


def test_a_restarted_coordinator_with_a_broken_source_does_not_turn_replicas_back(path):
    path.write_bytes(b"broken")
    coordinator = Coordinator({"arm": to_bytes(FIRST)}, {"arm": source_of(path)})

    async def ask():
        assert await coordinator.changes({"arm": version_of(SECOND)}, wait=False) == {}
        path.write_bytes(to_bytes(THIRD))
        assert await coordinator.changes({"arm": version_of(SECOND)}, wait=True) == {"arm": to_bytes(THIRD)}

    asyncio.run(ask())


def test_the_coordinator_adds_up_each_replicas_latest_counts():
    coordinator, first, second = Coordinator({}, {}), Counts(), Counts()
    first.answered("arm", 0.5)
    second.answered("arm", 0.25)
    second.refused("arm", 400)
    for replica, counts in [("a", first), ("b", second), ("a", first)]:
        total = asyncio.run(coordinator.totals(replica, counts))
    assert (sum(total.buckets["arm"]), total.seconds["arm"], total.errors) == (2, 0.75, {("arm", 400): 1})


def test_the_stamp_of_another_tools_folder_follows_the_checkpoints_below_it(tmp_path):
    (tmp_path / "nn").mkdir()
    stamps = []
    for name, content in (("a.pth", "half"), ("a.pth", "the whole"), ("b.pth", "newer"), ("log.txt", "no checkpoint")):
        (tmp_path / "nn" / name).write_text(content)
        stamps.append(source_stamp(tmp_path))
    assert len(set(stamps[:3])) == 3
    assert stamps[3] == stamps[2]
