"""A trial's loop with a real training and run folder. The test takes the driver's place."""

import errno
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import pytest

from launches_without_ray import TINY, open_training
from longrein_base.errors import DivergedError, ProcessLostError
from longrein_experiments.launching.trial_loop import Host, TrialLoop
from longrein_experiments.launching.uploads import SaveError
from longrein_experiments.runs.reading import read_trials
from longrein_training.checkpoint import Checkpoint, Snapshot
from longrein_training.trainer import Training
from toy_envs import Toy
from trainers import assert_same_state
from watch.driven import HeldBack, launch, new_run

ASHA = {"sweep": {"params": {"gamma": [0.9]}, "early_stop": "asha"}}
EXAMINED = {"evaluate": {"every": "1h", "episodes": 1, "videos": 0}, "objective": "eval/return_mean"}


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Give a function that makes a run of 512 steps, in iterations of 32, and opens its trial's loop."""
    monkeypatch.setattr("longrein_experiments.launching.trial_loop.REPORT_SECONDS", 0)

    def start(name="run", checkpoint=None, **given):
        run = new_run(tmp_path / name, **{"env": "toy_envs:Counter", "steps": 512, **TINY, **given})
        assignment, executor = replace(launch(run).next_assignment("a"), checkpoint=checkpoint), HeldBack()
        loop = stack.enter_context(closing(TrialLoop(assignment, Host(open_training, executor, tmp_path))))
        loop.run, loop.executor = run, executor
        loop.saved = lambda reports: [Checkpoint.open(assignment.folder / n) for one in reports for n in one.saved]
        return loop

    with ExitStack() as stack:
        yield start


def until(loop, condition=lambda report: report.is_last):
    reports = [loop.step()]
    while not condition(reports[-1]):
        assert not reports[-1].is_last, reports[-1]
        reports.append(loop.step())
    return reports


def fail_at(monkeypatch, owner, method, error):
    def fail(*_):
        raise error

    monkeypatch.setattr(owner, method, fail)


def test_each_row_and_checkpoint_is_reported_once_and_an_interrupted_trial_goes_on_exactly(start):
    whole = start(**{"checkpoint.every": 192})
    reports = until(whole)
    assert [checkpoint.steps for checkpoint in whole.saved(reports)] == [192, 384, 512]
    assert [row["steps"] for report in reports for row in report.rows] == [256, 512]
    assert [report.ending for report in reports] == [None] * 15 + ["done"]

    first = start("interrupted")
    first.step()
    first.stop("interrupted")
    last = first.step()
    assert (last.ending, last.is_last, last.progress.steps) == ("interrupted", True, 32)
    second = start("resumed", first.saved([last])[0].location)
    assert_same_state(second.saved(until(second))[0], whole.saved(reports)[-1])


def test_training_goes_on_past_evaluations_and_the_last_report_waits_for_them(start, monkeypatch):
    closed, close = [], Training.close
    monkeypatch.setattr(Training, "close", lambda training: (closed.append(training.steps), close(training)))
    loop = start(evaluate={"every": 200, "episodes": 1, "videos": 0})
    ending = until(loop, lambda report: report.ending)[-1]
    assert (ending.notes, closed) == (["seed-0: training has ended. Waiting for 3 evaluations."], [512])
    assert loop.run.evaluations(read_trials(loop.run)[0]).policies() == [224, 416, 512]
    assert not (ending.is_last or loop.step().is_last)
    loop.executor.run()
    last = loop.step()
    assert (list(last.outcomes), last.is_last) == ([224, 416, 512], True)


def test_a_trial_waits_at_a_rung_for_its_evaluation_and_stays_stopped_when_its_record_is_lost(start):
    loop = start(**ASHA, **EXAMINED)
    reports = [loop.step() for _ in range(5)]
    assert [(report.progress.steps, report.rungs) for report in reports] == [(32, []), *[(64, [])] * 4]
    while not (report := loop.step()).rungs:
        loop.executor.run()
    assert (report.rungs, list(report.outcomes), report.progress.steps) == ([64], [64], 64)
    loop.stop("stopped")
    assert loop.step().ending == "stopped"

    (record,) = Path(loop.run.location.path).glob("trials/*/trial.json")
    record.unlink()
    assert [(trial.state, trial.steps) for trial in read_trials(loop.run)] == [("stopped", 64)]


def test_an_error_of_the_environment_ends_the_trial_after_saving_its_last_whole_iteration(start, monkeypatch):
    loop = start()
    loop.step()
    fail_at(monkeypatch, Toy, "reward", ValueError("The wheel came off."))
    report = loop.step()
    assert (report.ending, report.is_last, [one.steps for one in loop.saved([report])]) == ("failed", True, [32])
    assert "The wheel came off." in report.error


def test_weights_that_are_not_finite_fail_the_trial_and_are_not_tried_again(start, monkeypatch):
    fail_at(monkeypatch, Training, "snapshot", DivergedError("No space left on device."))  # Only the type counts.
    report = start(steps=32).step()
    assert (report.ending, report.saved, report.is_disk_full) == ("failed", [], False)
    assert "lower lr" in report.error


def test_a_lost_process_is_raised_so_that_the_trial_is_tried_again(start, monkeypatch):
    fail_at(monkeypatch, Training, "step", ProcessLostError("A subprocess died."))
    with pytest.raises(ProcessLostError):
        start().step()


def test_a_full_disk_interrupts_the_trial_and_leaves_no_staged_files(start, monkeypatch, tmp_path):
    fail_at(monkeypatch, Snapshot, "write", OSError(errno.ENOSPC, "in any language"))
    report = start(steps=32).step()
    assert (report.ending, report.is_disk_full, report.is_last) == ("interrupted", True, True)
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


@pytest.mark.parametrize("given", [{}, EXAMINED])
def test_a_run_that_was_moved_is_not_made_again(start, tmp_path, given):
    loop = start(steps=32, **given)
    (tmp_path / "run").rename(tmp_path / "moved")
    with pytest.raises(SaveError):
        loop.step()
    assert not (tmp_path / "run").exists()
