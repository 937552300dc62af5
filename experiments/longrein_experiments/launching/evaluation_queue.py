"""A trial's periodic evaluations. They run side by side on an executor, and their outcomes are taken in order."""

from collections import deque
from concurrent import futures
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from longrein_experiments.launching.messages import Assignment, Report
from longrein_experiments.launching.uploads import Uploader, write_patiently
from longrein_experiments.runs.evaluations import Result

if TYPE_CHECKING:
    from longrein_experiments.evaluation.periodic import Outcome


@dataclass(frozen=True)
class _Job:
    steps: int
    stored: "Future[Future[Outcome]]"  # Gives the evaluation, once the policy is in the run's folder.

    @property
    def current(self) -> Future[Any]:
        """Give the future that the job is waiting for, or that ended it."""
        is_stored = self.stored.done() and not self.stored.exception()
        return self.stored.result() if is_stored else self.stored


class EvaluationQueue:
    """Stores each policy before it is evaluated, so a resume finds what a kill has left without a result."""

    def __init__(self, assignment: Assignment, executor: Executor, uploader: Uploader) -> None:
        self._assignment, self._executor, self._uploader = assignment, executor, uploader
        self._jobs: deque[_Job] = deque()
        for steps in assignment.unevaluated:
            self.add(steps)

    def __len__(self) -> int:
        return len(self._jobs)

    def __contains__(self, steps: int) -> bool:
        return any(job.steps == steps for job in self._jobs)

    def add(self, steps: int, policy: bytes | None = None) -> None:
        """Store the policy of this step and evaluate it. Without `policy`, evaluate the one that is stored."""
        from longrein_experiments.evaluation.periodic import evaluate_policy  # It loads the renderers.

        file = self._assignment.evaluations.policy(steps)

        def store() -> "Future[Outcome]":
            if policy:
                write_patiently(file, lambda: policy)
            return self._executor.submit(evaluate_policy, policy or file.read_bytes(), self._assignment.settings)

        self._jobs.append(_Job(steps, self._uploader.thread.submit(store)))

    def wait(self, seconds: float) -> None:
        """Wait until the oldest evaluation has got further, or the time is up."""
        if self._jobs:
            futures.wait([self._jobs[0].current], seconds)

    def take_finished(self, report: Report) -> None:
        """Move the outcomes that are in to the report."""
        while self._jobs and self._jobs[0].stored.done() and self._jobs[0].current.done():
            job = self._jobs.popleft()
            if error := job.stored.exception():
                report.notes.append(f"Warning: the policy at step {job.steps:,} is not evaluated. {error}")
            else:
                report.outcomes[job.steps] = _outcome_of(job.current)

    def cancel(self) -> None:
        """Give up the evaluations that have not begun. A resume takes them up again."""
        while self._jobs:
            self._jobs.pop().current.cancel()


def _outcome_of(evaluation: "Future[Outcome]") -> "Outcome":
    from longrein_experiments.evaluation.periodic import Outcome

    if error := evaluation.exception():
        return Outcome(Result(error=str(error) or repr(error)))
    return evaluation.result()
