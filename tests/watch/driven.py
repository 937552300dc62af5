"""A Supervisor on a real run folder, with the test in the place of Tune and of the trials."""

import tempfile
from pathlib import Path

from commands import wait_for
from evaluation.kit import pendulum_policy
from longrein_base.storage import Location
from longrein_cluster.tuning.display import Display
from longrein_cluster.tuning.eval_pool import EvalPool
from longrein_cluster.tuning.messages import Report
from longrein_cluster.tuning.placement import Allocation
from longrein_cluster.tuning.search import missing_trials
from longrein_cluster.tuning.supervisor import Supervisor
from longrein_experiments.evaluation.periodic import evaluate_policy
from longrein_experiments.runs.lock import Hold
from longrein_experiments.runs.reading import read_trials
from longrein_experiments.runs.records import Run
from longrein_policy.file import to_bytes
from longrein_training.checkpoint import Snapshot
from longrein_training.configure.keys import dotted, flat_settings
from longrein_training.configure.resolve import resolve
from longrein_training.history import History

EVALUATE = {"every": 200, "episodes": 2, "videos": 0, "env_kwargs": {"max_episode_steps": 5}}


class LocalPool(EvalPool):
    """Plays in this process, and notes what."""

    def __init__(self):
        super().__init__(1)
        self.played = []

    def _evaluate(self, policy, settings):
        self.played.append(int(policy.name.partition(".")[0]))
        return evaluate_policy(policy.read_bytes(), settings)


def new_run(folder, **given):
    given = dotted({"env": "Pendulum-v1", "steps": 800, **given})
    run = Run(Location.parse(folder), given, flat_settings(resolve(given)))
    for trial in missing_trials(run, []):
        run.save_trial(trial)
    run.save()
    return run


def launch(run):
    """Its `pool.played` are the steps that it evaluated."""
    run.launches.append({"started": "unknown", "changes": {}, "versions": {}})
    run.save()
    trials, pool = read_trials(run), LocalPool()
    waiting = [trial for trial in trials if trial.state != "done"]
    supervisor = Supervisor(run, Hold(), trials, waiting, Display(None), Allocation(1, 0, 1, 1, []), Path("none"), pool)
    supervisor.pool = pool
    return supervisor


def policy_at(steps, **origin):
    """Its weights differ with the steps."""
    return pendulum_policy(seed=steps, origin={"steps": steps, "return_mean": steps / 100, **origin})


class Driven:
    """The supervisor's next trial. Its return is a hundredth of its steps."""

    def __init__(self, supervisor, key="a", *, edited=False):
        """If the task is `edited`, the trial starts a stage."""
        self.supervisor, self._key, self._history = supervisor, key, History()
        self.assignment = wait_for(lambda: supervisor.next_assignment(key), 10)
        supervisor.started(key)
        self._stages = []
        if self.assignment.checkpoint:
            (trial,) = (trial for trial in supervisor.trials if trial.name == self.assignment.name)
            checkpoint = supervisor.run.checkpoints(trial)[0]
            self._history.restore(checkpoint.arrays())
            self._stages = checkpoint.manifest["stages"] + [[checkpoint.steps, ["the model"]]] * edited
        self._sent = 0

    def reach(self, steps, columns=None, *, evaluate=False, save=False):
        """Gives whether the trial stops here."""
        row = {"steps": steps, "seconds": steps / 100, "return_mean": steps / 100, **(columns or {})}
        self._history.rows.append(row)
        if evaluate:
            self.assignment.evaluations.policy(steps).write_bytes(to_bytes(self._policy(steps)))
        done = steps >= self.assignment.settings.steps
        rows, self._sent = self._history.rows[self._sent :], len(self._history.rows)
        saved = self._save(steps) if save else None
        report = Report(steps, steps / 100, steps / 100, done, rows, [], saved, (steps,) * evaluate)
        if stops := self.supervisor.reported(self._key, report):
            self.supervisor.saved_last(self._key, self._save(steps))
        self.supervisor.recorder.background.wait()
        return stops

    def _policy(self, steps):
        return policy_at(steps, **({"stage_start": self._stages[-1][0]} if self._stages else {}))

    def _save(self, steps):
        folder, policy = (
            self.supervisor.run.checkpoints_folder / self.assignment.folder / f"checkpoint_{steps}",
            self._policy(steps),
        )
        with tempfile.TemporaryDirectory() as staging:
            Snapshot(self._history.save(), policy, {**policy.origin, "stages": self._stages}).write(Path(staging))
            for file in Path(staging).iterdir():
                (folder / file.name).write_bytes(file.read_bytes())
        return folder.name


def settle(supervisor):
    supervisor.finish_evaluations(lambda: False)
    supervisor.recorder.background.wait()
