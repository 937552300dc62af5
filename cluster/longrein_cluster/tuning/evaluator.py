"""The driver's queue of periodic evaluations. They are played side by side, and end in order for each trial."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass

from longrein_cluster.tuning.eval_pool import EvalPool
from longrein_cluster.tuning.recorder import Attempt
from longrein_experiments.evaluation.periodic import Outcome
from longrein_experiments.runs.evaluations import Result
from longrein_experiments.runs.records import Run, Trial


@dataclass(frozen=True)
class _Job:
    attempt: Attempt
    steps: int
    future: Future[Outcome]


class Evaluator:
    def __init__(self, run: Run, pool: EvalPool) -> None:
        self._run, self._pool = run, pool
        self._jobs: defaultdict[str, deque[_Job]] = defaultdict(deque)  # By the trial's name.

    @property
    def left(self) -> int:
        return sum(map(len, self._jobs.values()))

    @property
    def trial_names(self) -> set[str]:
        """Of those that have evaluations to come."""
        return set(self._jobs)

    def add(self, attempt: Attempt, policies: Iterable[int]) -> None:
        """`policies` are the steps of those that are stored."""
        trial = attempt.trial
        for steps in policies:
            policy = self._run.evaluations(trial).policy(steps).absolute()
            future = self._pool.submit(policy, self._run.settings_of(trial))
            self._jobs[trial.name].append(_Job(attempt, steps, future))

    def forget(self, trial: Trial) -> None:
        """Its next start finds out from the folder what is left to play."""
        for job in self._jobs.pop(trial.name, ()):
            job.future.cancel()

    def finished(self) -> Iterator[tuple[Attempt, int, Outcome]]:
        self._pool.end_idle()
        for name, jobs in list(self._jobs.items()):
            while jobs and jobs[0].future.done():
                job = jobs.popleft()
                error = job.future.exception()
                yield job.attempt, job.steps, Outcome(Result(error=repr(error))) if error else job.future.result()
            if not jobs:
                del self._jobs[name]

    def close(self) -> None:
        self._pool.close()
