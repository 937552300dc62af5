"""One launch of a run: join Ray, place the trials, and run them until they end or a signal comes."""

import math
import shlex
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from longrein_base.errors import InputError, Interrupted, LongreinError
from longrein_base.storage import Location, StorageError, is_disk_full
from longrein_cluster.runtime.autoscaler import has_autoscaler, wait_for_node
from longrein_cluster.runtime.connect import connect
from longrein_cluster.runtime.nodes import check_shared, describe, free_cpus, live_nodes
from longrein_cluster.runtime.stopping import graceful_stop
from longrein_cluster.tuning.bundles import allocate_rllib
from longrein_cluster.tuning.display import displaying
from longrein_cluster.tuning.eval_pool import EvalPool, pool_size
from longrein_cluster.tuning.placement import Allocation, allocate, bring_up_node
from longrein_cluster.tuning.search import left_to_suggest
from longrein_cluster.tuning.supervisor import Supervisor
from longrein_experiments.console import chatter_to, say
from longrein_experiments.runs.lock import Hold
from longrein_experiments.runs.records import RUN_FILE, Run, Trial
from longrein_training.configure.memory import check_memory
from longrein_training.envs.loading import is_local
from longrein_training.trial_spec import TrialSpec

_MOST_PENDING = 16


def launch(
    run: Run,
    trials: list[Trial],
    waiting: list[Trial],
    unplayed: dict[str, list[int]],
    specs: list[TrialSpec],
    address: str | None,
    hold: Hold,
) -> None:
    """Run the `waiting` trials, and those that the search adds. `unplayed` are evaluations of the others."""
    log, to_suggest = run.location / "logs" / f"launch-{len(run.launches)}.log", left_to_suggest(run, trials)
    say(f"Launching on Ray, whose own messages go to {log}")
    is_own_env = any(is_local(spec.settings.env) for spec in specs)
    with (
        _logging_to(log) as local_log,
        connect(address, ship_folder=is_own_env, preload="longrein_cluster.tuning.tuner"),
    ):
        from longrein_cluster.tuning.tuner import run_trials  # Ray may only be imported by now.

        count = len(waiting) + to_suggest
        allocation = _allocation(run, count)
        for spec in specs:
            check_memory(spec, allocation.memory)
        check_shared(run.location, RUN_FILE)
        if count:
            say(f"{count} trial{'s' * (count > 1)} to run, each on {describe(allocation.cpus, allocation.gpus)}.")
        # Trials that wait tell an autoscaler what is needed, but Optuna suggests better the later it is asked.
        pending = 1 if to_suggest else max(allocation.at_once, _MOST_PENDING if has_autoscaler() else 1)
        running = min(count, allocation.at_once)
        pool = EvalPool(pool_size(running, sum(node.cpus for node in live_nodes()) - running * allocation.cpus))
        with displaying() as display, graceful_stop(display.note) as stop:
            supervisor = Supervisor(run, hold, trials, waiting, display, allocation, local_log, pool)
            try:
                for trial in trials:
                    if trial.name in unplayed:
                        supervisor.evaluate_ended(trial, unplayed[trial.name])
                if count:
                    run_trials(supervisor, pending, lambda: bool(stop.signal))
                supervisor.finish_evaluations(lambda: bool(stop.signal))
            except Exception as error:
                if not supervisor.is_stopping and not stop.signal and hold.confirm():
                    raise _explained(error, log) from error
            finally:
                supervisor.close()
    if hold.is_lost and not run.location.is_local:
        raise LongreinError(
            f"This process could not renew its lease on {run.location} in time, so another may have taken over."
        )
    if not (hold.is_lost and Run.is_at(run.location)):
        _remove_snapshots(run)
    if hold.is_lost:
        raise LongreinError(f"{run.location} was moved or deleted during training. Resume it where it is now.")
    if stop.signal:
        raise Interrupted(stop.signal)
    if fatal := supervisor.recorder.fatal:
        raise StorageError(f"{fatal} The earlier checkpoints are good; make room, then resume.")
    if supervisor.refusal:
        command = f"longrein resume {shlex.quote(str(run.location))} objective=NAME"
        raise InputError(f"{supervisor.refusal}\nThe run is saved. To go on: {command}")


def _allocation(run: Run, count: int) -> Allocation:
    if not count:  # Only evaluations are left, which need no GPU.
        wait_for_node(1, 0, "")
        return Allocation(0, 0, 0, math.inf, [])
    settings, changes = run.settings, run.launches[-1]["changes"]
    is_new = len(run.launches) == 1 or any(key.startswith(("resources.", "rllib.")) for key in changes)
    bring_up_node(settings, run.location, strict=is_new)
    can_grow = has_autoscaler()
    if settings.engine == "rllib":
        return allocate_rllib(settings, count, live_nodes(), strict=is_new, can_grow=can_grow)
    free = 0 if can_grow else free_cpus()  # Our own demand for a node may still hold a core.
    return allocate(settings.resources, count, live_nodes(), strict=is_new, free=free)


def _remove_snapshots(run: Run) -> None:
    """Tune's, which are pickles and are never read. For a run that was moved, Tune has made the folder again."""
    with suppress(LongreinError, OSError):
        for entry in run.checkpoints_folder.children():
            if entry.name.endswith((".pkl", ".json", "_marker")):
                entry.remove()
        if run.location.is_local and not (run.location / RUN_FILE).exists():
            for folder in [*run.checkpoints_folder.children(), run.checkpoints_folder, run.location]:
                Path(folder.path).rmdir()


def _explained(error: Exception, log: Location) -> LongreinError:
    if isinstance(error, LongreinError):
        return error
    if is_disk_full(error):
        return StorageError("The disk is full. The earlier checkpoints are good; make room, then resume.")
    traceback.print_exception(error)
    reason = (str(error).strip() or repr(error)).splitlines()[0]
    return LongreinError(f"Ray Tune failed: {reason}\nThe checkpoints are good, so the run can be resumed. See {log}")


@contextmanager
def _logging_to(log: Location) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(log.path) if log.is_local else Path(scratch, log.name)
        try:
            with chatter_to(path):
                yield path
        finally:
            if not log.is_local:
                with suppress(LongreinError):
                    log.write_bytes(path.read_bytes())
