"""A Supervisor on a real run folder, with the test in the place of the cluster and of the trials' loops."""

import tempfile
from concurrent.futures import Executor, Future
from pathlib import Path

from commands import wait_for
from evaluation.kit import pendulum_policy
from longrein_base.storage import Location
from longrein_experiments.launching.display import Display
from longrein_experiments.launching.evaluation_queue import EvaluationQueue
from longrein_experiments.launching.messages import Progress, Report
from longrein_experiments.launching.plan import Plan
from longrein_experiments.launching.search import missing_trials
from longrein_experiments.launching.supervisor import Supervisor
from longrein_experiments.launching.uploads import Uploader
from longrein_experiments.runs.lock import Lock
from longrein_experiments.runs.reading import read_trials
from longrein_experiments.runs.records import Run
from longrein_policy.file import from_bytes, to_bytes
from longrein_training.checkpoint import Checkpoint, Snapshot
from longrein_training.configure.keys import dotted, flat_settings
from longrein_training.configure.resolve import resolve
from longrein_training.history import History

EVALUATE = {"every": 200, "episodes": 2, "videos": 0, "env_kwargs": {"max_episode_steps": 5}}


class HeldBack(Executor):
    """Runs evaluations in this process, when the test says so. `steps` are those of the policies that it ran."""

    def __init__(self):
        self.steps, self._calls = [], []

    def submit(self, evaluate, policy, settings):
        self._calls.append((future := Future(), evaluate, policy, settings))
        return future

    def run(self):
        while self._calls:
            future, evaluate, policy, settings = self._calls.pop(0)
            self.steps.append(from_bytes(policy, "policy").origin["steps"])
            future.set_result(evaluate(policy, settings))


def new_run(folder, **given):
    given = dotted({"env": "Pendulum-v1", "steps": 800, **given})
    run = Run(Location.parse(folder), given, flat_settings(resolve(given)))
    for trial in missing_trials(run, []):
        run.save_trial(trial)
    run.save()
    return run


def launch(run):
    """Make a supervisor. Its `executor` runs the evaluations of its `driven` trials."""
    run.launches.append({"started": "unknown", "changes": {}, "versions": {}})
    run.save()
    trials = read_trials(run)
    plan = Plan(run, [], trials, [trial for trial in trials if trial.state != "done"], [])
    supervisor = Supervisor(plan, Lock(), Display(None), {}, "")
    supervisor.executor, supervisor.driven = HeldBack(), []
    return supervisor


def policy_at(steps, **origin):
    """Its weights differ with the steps."""
    return pendulum_policy(seed=steps, origin={"steps": steps, "return_mean": steps / 100, **origin})


class Driven:
    """The supervisor's next trial. Its return is a hundredth of its steps."""

    def __init__(self, supervisor, key=None, *, edited=False):
        """If the task is `edited`, the trial starts a stage."""
        self.supervisor, self._key, self._history = supervisor, key or str(len(supervisor.driven)), History()
        self.assignment = wait_for(lambda: supervisor.next_assignment(self._key), 10)
        supervisor.started(self._key)
        supervisor.driven.append(self)
        self._stages, self._sent, self._steps, self._has_ended = [], 0, 0, False
        if self.assignment.checkpoint:
            checkpoint = Checkpoint.open(self.assignment.checkpoint)
            self._history.restore(checkpoint.arrays())
            self._stages = checkpoint.manifest["stages"] + [[checkpoint.steps, ["the model"]]] * edited
            self._steps = checkpoint.steps
        self._uploader = Uploader(Path(tempfile.gettempdir()))
        self._evaluations = EvaluationQueue(self.assignment, supervisor.executor, self._uploader)

    def reach(self, steps, columns=None, *, evaluate=False, save=False):
        """Report a row, and tell whether the trial ends there."""
        row = {"steps": steps, "seconds": steps / 100, "return_mean": steps / 100, **(columns or {})}
        self._history.rows.append(row)
        if evaluate:
            self._evaluations.add(steps, to_bytes(self._policy(steps)))
            self._wait_for_uploads()
        rungs = [rung for rung in self.assignment.rungs if self._steps < rung <= steps] or self.assignment.undecided
        rows, self._sent, self._steps = self._history.rows[self._sent :], len(self._history.rows), steps
        progress, is_done = Progress(steps, steps / 100, steps / 100), steps >= self.assignment.settings.steps
        saved = [self._save(steps)] if save or is_done else []
        if why := self._send(Report(progress, rows, saved=saved, rungs=rungs, ending="done" if is_done else None)):
            self._send(Report(progress, saved=[self._save(steps)], ending=why))
        return self._has_ended

    def finish_evaluations(self):
        if self._evaluations:
            self._wait_for_uploads()
            self.supervisor.executor.run()
            self._evaluations.take_finished(report := Report())
            self._send(report)

    def _send(self, report):
        self._has_ended |= report.ending is not None
        report.is_last = self._has_ended and not self._evaluations
        answer = self.supervisor.reported(self._key, report)
        self.supervisor.recorder.background.wait()
        return answer

    def _wait_for_uploads(self):
        self._uploader.thread.submit(int).result()

    def _policy(self, steps):
        return policy_at(steps, **({"stage_start": self._stages[-1][0]} if self._stages else {}))

    def _save(self, steps):
        policy = self._policy(steps)
        snapshot = Snapshot(self._history.save(), policy, {**policy.origin, "stages": self._stages})
        return self._uploader.save(snapshot, self.assignment.folder).result()


def settle(supervisor):
    """Run the evaluations that are waiting, and report them."""
    for trial in supervisor.driven:
        trial.finish_evaluations()
