"""Real launches of a user's own environment, which a test can hold up, stop and kill."""

import os
import tempfile
import time
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import gymnasium
import psutil

from commands import start, wait_for
from longrein_base.errors import InputError
from longrein_base.storage import Location
from longrein_experiments.runs.reading import open_run, read_trials
from trainers import advance, assert_same_state, saved, trainer

# It reads an asset from the working folder, notes where it runs, and dawdles until the file `hurry` appears.
ROBOT = """
import collections, os, time
from pathlib import Path
import gymnasium

calls = collections.Counter()  # Of this process. In `self`, a resume would restore them.

class Paced(gymnasium.Wrapper):
    def step(self, action):
        calls[self] += 1
        if calls[self] == 45:  # The first check, which the command runs too, takes 40.
            where = f"{os.getenv('NODE')} {os.getenv('CUDA_VISIBLE_DEVICES')}"
            Path(self.notes, f"ran-{os.getpid()}").write_text(where)
        if calls[self] > 45 and not Path(self.notes, "hurry").exists():
            time.sleep(0.01)
            with Path(self.notes, "steps").open("a") as tally:
                tally.write(".")
        return self.env.step(action)

def make(notes, render_mode=None):
    env = Paced(gymnasium.make("Pendulum-v1", render_mode=render_mode, g=float(Path("gravity.txt").read_text())))
    env.notes = notes
    return env
"""
LEARNING = "num_envs=4 ppo.rollout=16 ppo.minibatch=64 ppo.epochs=1 network.hidden=8 lr_schedule=constant gamma=0.9"


class Paced(gymnasium.Wrapper):
    """As in the project, but it neither notes nor dawdles."""


def unpaced():
    return Paced(gymnasium.make("Pendulum-v1", g=5.0))


def project(folder):
    """Makes a user's working folder, and gives it with the settings that train its robot."""
    work = folder / "work"
    work.mkdir()
    (work / "paced_robot.py").write_text(ROBOT)
    (work / "gravity.txt").write_text("5")
    return work, ["env=paced_robot:make", f"env_kwargs.notes={folder}", *LEARNING.split()]


@contextmanager
def launched(*args, **options):
    """The command's process. Its `output()` waits for its end and gives its stderr."""
    with tempfile.TemporaryFile("w+") as said, start(*args, stdout=said, stderr=said, **options) as process:

        @cache
        def output():
            process.wait(120)
            said.seek(0)
            return said.read()

        process.output = output
        process.output_so_far = lambda: os.pread(said.fileno(), 2**20, 0).decode(errors="replace")
        try:
            yield process
        finally:
            process.kill()
            output()


def trials_when(run, condition, process=None):
    """The run's trial records, once they meet the condition."""

    def ready():
        assert not process or process.poll() is None, process.output()
        time.sleep(0.2)
        with suppress(InputError):
            trials = read_trials(open_run(Location.parse(run)))
            return trials if trials and condition(trials) else None

    return wait_for(ready)


def saves(run):
    """The steps of each trial's newest checkpoint, by its record."""
    return [trial.saved_steps for trial in read_trials(open_run(Location.parse(run)))]


def running_past(run, steps, process=None):
    """Wait until the run's one trial has stored a checkpoint beyond `steps`."""
    return trials_when(run, lambda trials: trials[0].state == "running" and trials[0].saved_steps > steps, process)[0]


def steps_taken(folder):
    """By the project's robot, while it dawdled."""
    return (folder / "steps").stat().st_size


def trial_processes(folder):
    """Those that have stepped the project's robot and are alive."""
    pids = [int(note.name.removeprefix("ran-")) for note in folder.glob("ran-*")]
    return [process for process in psutil.process_iter() if process.pid in pids and is_alive(process)]


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def assert_as_if_unbroken(run, scratch, steps, *, finished=True, more=""):
    """Each trial's last checkpoint has the bits of the same training done in one go, here, with a budget of `steps`."""
    folder = open_run(Location.parse(run))

    @cache
    def unbroken(seed, lr, until):
        text = f"env=launches:unpaced {LEARNING} steps={steps} seeds={seed} lr={lr} {more}"
        return saved(advance(trainer(text), until), Path(tempfile.mkdtemp(dir=scratch), "unbroken"))

    for trial in read_trials(folder):
        last = folder.checkpoints(trial)[0]
        assert_same_state(last, unbroken(trial.seed, trial.settings["lr"], steps if finished else last.steps))
