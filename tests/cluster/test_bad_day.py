"""Hangs, crashes and closed terminals, with real Ray."""

import os
import pty
import signal
import subprocess
from contextlib import suppress

import pytest

from commands import LONGREIN, longrein, wait_for
from launches import LEARNING, assert_as_if_unbroken, launched, project, running_past, saves
from longrein_cluster.private import crash_traceback
from longrein_experiments.runs.status import status

pytestmark = pytest.mark.ray
# Pendulum, with a trouble at an environment's 200th step. It happens once, unless it is "always".
TROUBLED = """
import collections, ctypes, os, sys, time
from pathlib import Path
import gymnasium

calls = collections.Counter()  # In `self`, they would be part of a checkpoint.

class Troubled(gymnasium.Wrapper):
    def step(self, action):
        calls[self] += 1
        in_subprocess = "longrein_training" in sys.argv[0]
        time.sleep(0.0006)  # Slow enough to get a subprocess.
        note = Path(self.notes, self.trouble)
        if calls[self] == 200 and in_subprocess == self.trouble.endswith("subprocess") and not note.exists():
            if self.trouble != "always":
                note.touch()
            if self.trouble.startswith("hang"):
                time.sleep(1000)
            elif self.trouble == "leak":
                self.leaked = b"x" * int(os.environ["LEAK_BYTES"])
                time.sleep(1000)
            elif self.trouble == "raise":
                raise ValueError("The wheel came off.")
            elif self.trouble != "none":
                ctypes.string_at(0)
        return self.env.step(action)

def make(notes, trouble):
    env = Troubled(gymnasium.make("Pendulum-v1", g=5.0))
    env.notes, env.trouble = notes, trouble
    return env
"""


def troubled(folder, troubles):
    (folder / "troubled.py").write_text(TROUBLED)
    settings = f"env=troubled:make env_kwargs.notes={folder} steps=1024 checkpoint.every=512"
    return ["train", *settings.split(), *LEARNING.split(), f"sweep.params.env_kwargs.trouble=[{troubles}]"]


def test_hangs_and_crashes_in_any_process_are_tried_again_and_an_exception_keeps_its_last_iteration(
    tmp_path, ray_address
):
    command = troubled(tmp_path, "hang, crash in a subprocess, raise")
    more = ["resources.cpus=2", "health.hang_timeout=8s", "--out", "run", "--address", ray_address]
    said = longrein(*command, *more, cwd=tmp_path, code=1).stderr
    assert said.count("Trying again (1 of 5)") == 2
    assert "health.skip_errors" in said
    assert [(trial.state, trial.steps) for trial in status(tmp_path / "run").trials] == [
        ("done", 1024),
        ("done", 1024),
        ("failed", 768),
    ]
    log = tmp_path / "run/logs/launch-1.log"
    assert 'troubled.py", line 18 in step' in crash_traceback(log, "000_trouble-hang_seed-0")
    crash = crash_traceback(log, "001_trouble-crash-in-a-subprocess_seed-0")
    assert "Segmentation fault" in crash
    assert 'troubled.py", line 25 in step' in crash
    assert_as_if_unbroken(tmp_path / "run", tmp_path, 1024, finished=False)


def test_a_closed_terminal_saves_and_a_moved_run_stops_without_a_trace(tmp_path, ray_address):
    work, settings = project(tmp_path)
    run, moved = tmp_path / "run", tmp_path / "moved"
    ours, theirs = pty.openpty()
    command = [LONGREIN, "train", *settings, "checkpoint.every=256", "--out", run, "--address", ray_address]
    with subprocess.Popen(command, cwd=work, stdin=theirs, stdout=theirs, stderr=theirs) as driver:
        os.close(theirs)
        os.set_blocking(ours, False)
        wait_for(lambda: drain(ours) or (run / "trials/seed-0/best.safetensors").exists())
        before = running_past(run, 0).saved_steps
        os.close(ours)
        driver.send_signal(signal.SIGHUP)
        assert driver.wait(60) == 128 + signal.SIGHUP
    assert status(run).trials[0].state == "interrupted"
    assert saves(run)[0] > before

    with launched("resume", run, "--address", ray_address, cwd=work) as driver:
        running_past(run, saves(run)[0], driver)
        run.rename(moved)
        assert driver.output().endswith("was moved or deleted during training. Resume it where it is now.\n")
    assert (driver.returncode, run.exists(), bool(status(moved).trials[0].checkpoint)) == (1, False, True)


def drain(terminal):
    with suppress(BlockingIOError):
        os.read(terminal, 2**16)
