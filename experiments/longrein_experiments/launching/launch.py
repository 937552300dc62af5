"""Runs a run's trials on a cluster, until they end or a signal comes."""

import shlex
import tempfile
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from longrein_base.errors import InputError, Interrupted, LongreinError
from longrein_base.storage import Location, StorageError, is_disk_full
from longrein_experiments.console import chatter_to, say
from longrein_experiments.launching.display import displaying
from longrein_experiments.launching.plan import Plan
from longrein_experiments.launching.stopping import graceful_stop
from longrein_experiments.launching.supervisor import Supervisor
from longrein_experiments.runs.lock import Lock
from longrein_training.migrations import Flat
from longrein_training.settings.schema import Settings


@dataclass(frozen=True)
class Placement:
    """The room that a cluster has found for a launch's trials."""

    run_trials: Callable[[Supervisor], None]  # Runs a TrialLoop for each of the supervisor's assignments.
    settings: Flat  # What a trial must know of its room.
    waiting_advice: str  # For the user, if no trial can start.


class Cluster(Protocol):
    """Supplies the processes in which trials run."""

    @property
    def is_this_machine(self) -> bool: ...

    def check_output(self, run: Location) -> None:
        """Refuse a run folder that would not outlast the command."""

    def will_have_gpu(self, settings: Settings, run: Location) -> bool:
        """Tell whether the trials of a new run will get a GPU."""

    def place(self, plan: Plan, log: Path) -> AbstractContextManager[Placement]:
        """Find room for the plan's trials, or refuse it with an InputError. What they print goes to `log`."""


def launch(plan: Plan, cluster: Cluster, lock: Lock) -> None:
    """Carry out the plan. This raises if the launch as a whole ends early, but not for a trial that fails."""
    say(f"Launching on Ray, whose own messages go to {plan.log}")
    with _logging_to(plan.log) as log, cluster.place(plan, log) as placement, displaying() as display:
        supervisor = Supervisor(plan, lock, display, placement.settings, placement.waiting_advice)
        with graceful_stop(supervisor.stop, display.note) as stop:
            try:
                placement.run_trials(supervisor)
            except Exception as error:
                if not supervisor.is_stopping and lock.confirm():
                    raise _explained(error, plan.log) from error
            finally:
                supervisor.close()

    run = plan.run.location
    if lock.is_lost and run.is_local:
        raise LongreinError(f"{run} was moved or deleted during training. Resume it where it is now.")
    if lock.is_lost:
        raise LongreinError(f"This process could not renew its lease on {run} in time, so another may have taken over.")
    if stop.signal:
        raise Interrupted(stop.signal)
    if fatal := supervisor.recorder.fatal:
        raise StorageError(f"{fatal} The earlier checkpoints are good; make room, then resume.")
    if refusal := supervisor.judge.refusal:
        command = f"longrein resume {shlex.quote(str(run))} objective=NAME"
        raise InputError(f"{refusal}\nThe run is saved. To go on: {command}")


def _explained(error: Exception, log: Location) -> LongreinError:
    if isinstance(error, LongreinError):
        return error
    if is_disk_full(error):
        return StorageError("The disk is full. The earlier checkpoints are good; make room, then resume.")
    traceback.print_exception(error)
    reason = (str(error).strip() or repr(error)).splitlines()[0]
    return LongreinError(f"The launch failed: {reason}\nThe checkpoints are good, so it can be resumed. See {log}")


@contextmanager
def _logging_to(log: Location) -> Iterator[Path]:
    """Send all chatter to the log, and yield its local path. Object storage gets it at the end."""
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(log.path) if log.is_local else Path(scratch, log.name)
        try:
            with chatter_to(path):
                yield path
        finally:
            if not log.is_local:
                with suppress(LongreinError):
                    log.write_bytes(path.read_bytes())
