"""Whole launches in the test's own process: the real driver and trials' loops, which take turns in place of Tune."""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import pytest

from longrein_experiments.launching.launch import Placement
from longrein_experiments.launching.trial_loop import Host, TrialLoop
from longrein_training.envs.interface import EnvRequest
from longrein_training.trainer import Training

TINY = {"num_envs": 2, "ppo": {"rollout": 16, "minibatch": 32, "epochs": 1}, "network.hidden": []}


def open_training(settings, sources, tell):
    return Training(EnvRequest(settings), sources, tell)


class OneProcess:
    """A cluster that runs one trial at a time."""

    is_this_machine = True

    def check_output(self, run):
        pass

    def will_have_gpu(self, settings, run):
        return False

    @contextmanager
    def place(self, plan, log):
        with ThreadPoolExecutor(1) as executor:
            self._host = Host(open_training, executor, log.parent)
            yield Placement(self._run_trials, {}, "")

    def _run_trials(self, supervisor):
        for key in map(str, count()):
            if supervisor.must_end or not (assignment := supervisor.next_assignment(key)):
                return
            loop = TrialLoop(assignment, self._host)
            supervisor.started(key)
            try:
                self._run(loop, supervisor, key)
            finally:
                loop.close()

    def _run(self, loop, supervisor, key):
        while not supervisor.must_end:
            try:
                report = loop.step()
            except Exception as error:
                return supervisor.lost(key, error.__str__)
            if why := supervisor.reported(key, report):
                loop.stop(why)
            if report.is_last:
                return None
        return None


@contextmanager
def working_in(folder):
    """Have `longrein.train` and `resume` run here without Ray, and import the folder's modules as a command would."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("longrein._train.RayCluster", lambda address: OneProcess())
        patch.setattr(sys, "dont_write_bytecode", True)
        patch.chdir(folder)
        patch.syspath_prepend(folder)
        before = set(sys.modules)
        try:
            yield
        finally:
            for name in {file.stem for file in Path(folder).glob("*.py")} - before:
                sys.modules.pop(name, None)
