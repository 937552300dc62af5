"""The Supervisor's decisions, on a real run folder. The test makes the calls that a cluster would."""

import tempfile
import time
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from commands import wait_for
from longrein_base.storage import Location
from longrein_experiments.launching.display import Display
from longrein_experiments.launching.messages import Progress, Report
from longrein_experiments.launching.plan import Plan
from longrein_experiments.launching.search import missing_trials
from longrein_experiments.launching.supervisor import Supervisor
from longrein_experiments.runs.lock import Lock
from longrein_experiments.runs.reading import read_trials
from longrein_experiments.runs.records import Run
from longrein_policy.file import read_policy
from longrein_training.checkpoint import Snapshot
from longrein_training.configure.keys import dotted, flat_settings
from longrein_training.configure.resolve import resolve
from policies import random_policy


def supervising(folder, **given):
    given = dotted({"env": "Pendulum-v1", "steps": 800, **given})
    run = Run(Location.parse(folder), given, flat_settings(resolve(given)), launches=[{}])
    trials = list(missing_trials(run, []))
    return Supervisor(Plan(run, [], trials, trials, []), Lock(), Display(None), {"resources.cpus": 3}, "No room.")


def begin(supervisor, key="a"):
    assignment = wait_for(lambda: supervisor.next_assignment(key), 10)
    supervisor.started(key)
    return assignment


def report(supervisor, steps, score=1.0, key="a", notes=(), saved=None, ending=None):
    """Send a row, and give the answer. As in a trial's loop, a rung is reported at the first row beyond it."""
    rows = [] if ending else [{"steps": steps, "seconds": steps / 100, "return_mean": score}]
    progress, rungs = Progress(steps, steps / 100, score), [100] * (100 <= steps < 200 and not ending)
    message = Report(progress, rows, list(notes), [saved] * bool(saved), {}, rungs, ending, is_last=bool(ending))
    return supervisor.reported(key, message)


def lose(supervisor, key="a", reason="No reason."):
    supervisor.lost(key, lambda: reason)


def stored(assignment, steps, score=1.0):
    folder = assignment.folder / f"checkpoint_{steps:06}"
    details = {"steps": steps, "return_mean": score}
    with tempfile.TemporaryDirectory() as staging:
        Snapshot({}, random_policy(hidden=(), origin=details), details).write(Path(staging))
        for file in Path(staging).iterdir():
            (folder / file.name).write_bytes(file.read_bytes())
    return folder.name


def end(supervisor, assignment, steps, ending, key="a"):
    report(supervisor, steps, key=key, saved=stored(assignment, steps), ending=ending)


def recorded(supervisor):
    supervisor.recorder.background.wait()
    return [(trial.state, trial.saved_steps) for trial in read_trials(supervisor.run)]


def test_a_trial_is_done_only_once_its_last_checkpoint_is_stored(tmp_path, capsys):
    supervisor = supervising(tmp_path, seeds=[5])
    assignment = begin(supervisor)
    assert (assignment.settings.seeds, assignment.settings.resources.cpus, assignment.checkpoint) == ([5], 3, None)
    assert [report(supervisor, steps, notes=["a note"]) for steps in (400, 800)] == [None, None]
    assert recorded(supervisor) == [("running", 0)]
    end(supervisor, assignment, 800, "done")
    assert (recorded(supervisor), supervisor.is_finished, supervisor.next_assignment("b")) == (
        [("done", 800)],
        True,
        None,
    )
    (trial,) = read_trials(supervisor.run)
    assert trial.steps_per_second == 100
    assert pq.read_table(supervisor.run.metrics(trial).path)["steps"].to_pylist() == [400, 800]
    assert capsys.readouterr().err.count("a note") == 1


def test_a_stop_waits_for_a_checkpoint_and_starts_nothing_new(tmp_path):
    supervisor = supervising(tmp_path, seeds=[0, 1])
    assignment = begin(supervisor)
    supervisor.stop()
    assert report(supervisor, 100) == "interrupted"
    assert (supervisor.must_end, supervisor.next_assignment("b")) == (False, None)
    end(supervisor, assignment, 100, "interrupted")
    assert (recorded(supervisor), supervisor.must_end) == ([("interrupted", 100)], True)


def test_a_lost_trial_goes_on_first_from_its_checkpoint_and_fails_only_after_five_tries_without_one(tmp_path):
    supervisor = supervising(tmp_path, seeds=[0, 1])
    for _ in range(5):
        begin(supervisor)
        lose(supervisor)
    report(supervisor, 300, saved=stored(begin(supervisor), 200))
    folders = set()
    for _ in range(5):
        lose(supervisor)
        assignment = begin(supervisor)
        assert (assignment.name, assignment.checkpoint.name) == ("seed-0", "checkpoint_000200")
        folders.add(assignment.folder)
    assert len(folders) == 5
    lose(supervisor, reason="The node died.")
    assert begin(supervisor).name == "seed-1"
    assert recorded(supervisor)[0] == ("failed", 200)
    first = read_trials(supervisor.run)[0]
    assert first.resumed_at == [200]
    assert first.error == "Its process was lost 6 times in a row. The node died."


def test_a_trials_own_error_is_not_retried_and_spares_the_others(tmp_path):
    supervisor = supervising(tmp_path, seeds=[0, 1])
    begin(supervisor)
    supervisor.reported("a", Report(ending="failed", error="The wheel came off.", is_last=True))
    assert begin(supervisor, "b").name == "seed-1"
    assert recorded(supervisor) == [("failed", 0), ("running", 0)]
    assert read_trials(supervisor.run)[0].error == "The wheel came off."


def test_a_driver_that_has_lost_its_lease_writes_and_prunes_nothing(tmp_path):
    supervisor = supervising(tmp_path, checkpoint={"keep": 1})
    assignment = begin(supervisor)
    report(supervisor, 100, saved=stored(assignment, 100))
    before, name = recorded(supervisor), stored(assignment, 200)
    supervisor._lock.is_lost = True
    report(supervisor, 200, saved=name)
    assert supervisor.must_end
    supervisor.close()
    assert recorded(supervisor) == before == [("running", 100)]
    assert len(list(tmp_path.glob("checkpoints/*/*"))) == 2


@pytest.mark.slow
def test_no_trial_waits_for_the_storage(bucket, server, monkeypatch):
    """A call that waited for the store would not return before the link is up again."""
    monkeypatch.setattr("longrein_experiments.launching.recorder._RECORD_SECONDS", 0)
    supervisor = supervising(bucket, seeds=[0, 1])
    name = stored(begin(supervisor), 200)
    recorded(supervisor)
    with server.link.cut():
        for steps in range(100, 500, 100):
            report(supervisor, steps, saved=name if steps == 300 else None)
        lose(supervisor)
    supervisor.close()
    assert [(t.state, t.steps, t.saved_steps) for t in read_trials(supervisor.run)] == [("interrupted", 400, 200)]


@pytest.mark.slow
@pytest.mark.parametrize("server", ["s3"], indirect=True)
def test_an_ending_and_a_start_wait_out_an_outage_that_a_read_does_not(bucket, server, monkeypatch, capsys):
    monkeypatch.setattr("longrein_base.buckets._OUTAGE_SECONDS", 0)
    monkeypatch.setattr("longrein_experiments.launching.recorder._RETRY_SECONDS", 0.1)
    supervisor = supervising(bucket, seeds=[0, 1])
    name, _ = stored(begin(supervisor), 800), stored(begin(supervisor, "b"), 100)
    report(supervisor, 800)
    recorded(supervisor)
    with server.link.cut():
        report(supervisor, 800, saved=name, ending="done")
        wait_for(lambda: "Trying again." in capsys.readouterr().err, 20)
        lose(supervisor, "b")
    assert begin(supervisor, "b").checkpoint.name == "checkpoint_000100"
    assert recorded(supervisor)[0] == ("done", 800)


def test_a_checkpoint_that_was_never_reported_still_counts_as_progress_and_as_the_best(tmp_path):
    supervisor = supervising(tmp_path)
    for steps in range(10, 90, 10):
        stored(begin(supervisor), steps)
        lose(supervisor)
    assignment = begin(supervisor)
    stored(assignment, 700, score=5.0)
    report(supervisor, 800)
    end(supervisor, assignment, 800, "done")
    assert recorded(supervisor) == [("done", 800)]
    assert read_policy(supervisor.run.best_policy(read_trials(supervisor.run)[0])).origin["steps"] == 700


def test_a_trial_that_goes_quiet_is_named_once_and_shows_no_rate(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("longrein_experiments.launching.recorder._RECORD_SECONDS", 0)
    supervisor = supervising(tmp_path)
    begin(supervisor)
    for steps in (100, 200):
        report(supervisor, steps)
        recorded(supervisor)
    supervisor.watch()
    assert read_trials(supervisor.run)[0].steps_per_second == 100
    later = time.monotonic() + 31
    with monkeypatch.context() as patch:
        patch.setattr(time, "monotonic", lambda: later)
        supervisor.watch()
        supervisor.watch()
    recorded(supervisor)
    assert read_trials(supervisor.run)[0].steps_per_second is None
    assert capsys.readouterr().err.count("no iteration has ended for 31 s") == 1


def test_a_full_disk_ends_the_launch(tmp_path):
    supervisor = supervising(tmp_path, seeds=[0, 1])
    begin(supervisor)
    supervisor.reported("a", Report(ending="interrupted", is_disk_full=True, is_last=True))
    assert "disk is full" in str(supervisor.recorder.fatal)
    assert (recorded(supervisor), supervisor.next_assignment("b")) == ([("interrupted", 0)], None)


def test_a_trial_that_is_behind_at_a_rung_stops_after_a_checkpoint(tmp_path):
    supervisor = supervising(tmp_path, sweep={"params": {"lr": [1, 2]}, "early_stop": "asha"})
    assert begin(supervisor).rungs == [100, 200, 400]
    assignment = begin(supervisor, "b")
    assert not report(supervisor, 100, 9.0)
    assert [report(supervisor, steps, 1.0, "b") for steps in (50, 120)] == [None, "stopped"]
    end(supervisor, assignment, 120, "stopped", "b")
    assert recorded(supervisor) == [("running", 0), ("stopped", 120)]
