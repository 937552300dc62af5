"""One launch of a run: join Ray, place the trials, and run them until they end or a signal comes."""

import errno
import tempfile
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from longrein_cluster.connect import connect
from longrein_cluster.console import chatter_to, say
from longrein_cluster.runs import Run, Trial
from longrein_cluster.tuning.stopping import graceful_stop
from longrein_policy.errors import Interrupted, LongreinError
from longrein_policy.storage import Location, StorageError
from longrein_training.envs.loading import is_local
from longrein_training.plan import Plan
from longrein_training.settings.resolve import validate

_MOST_PENDING = 16


def launch(
    run: Run, trials: list[Trial], waiting: list[Trial], plans: list[Plan], address: str | None, lost: threading.Event
) -> None:
    """Run the `waiting` trials, and those that the search adds. `lost` tells that another driver has the run."""
    settings, log = validate(run.settings), run.location / "logs" / f"launch-{len(run.launches)}.log"
    to_suggest = settings.sweep.samples * len(settings.seeds) - len(trials) if settings.sweep.search == "optuna" else 0
    say(f"Launching on Ray, whose own messages go to {log}")
    is_own_env = any(is_local(plan.settings.env) for plan in plans)
    with _logging_to(log), connect(address, ship_folder=is_own_env, preload="longrein_cluster.tuning.tuner"):
        from longrein_cluster.tuning import placement
        from longrein_cluster.tuning.bundles import rllib_share
        from longrein_cluster.tuning.display import displaying
        from longrein_cluster.tuning.supervisor import Supervisor
        from longrein_cluster.tuning.tuner import run_trials

        count = len(waiting) + max(to_suggest, 0)
        is_new = len(run.launches) == 1 or any(
            key.startswith(("resources.", "rllib.")) for key in run.launches[-1]["changes"]
        )
        nodes = placement.live_nodes(), placement.possible_nodes()
        if settings.engine == "rllib":
            share = rllib_share(settings, count, *nodes, strict=is_new)
        else:
            share = placement.share_out(settings.resources, count, *nodes, strict=is_new, free=placement.free_cpus())
        for plan in plans:
            plan.check_memory(share.memory)
        placement.check_shared(run.location)
        gpus = f" and {share.gpus:g} GPU{'s' * (share.gpus > 1)}" * bool(share.gpus)
        say(f"{count} trial{'s' * (count > 1)} to run, each on {share.cpus:g} core{'s' * (share.cpus > 1)}{gpus}.")
        if not share.at_once:
            say("No node that is up can hold a trial. Waiting for the cluster's autoscaler to add one.")
        # Trials that wait tell an autoscaler what is needed, but Optuna suggests better the later it is asked.
        pending = 1 if to_suggest else max(share.at_once, _MOST_PENDING if nodes[1] else 1)
        with displaying() as display, graceful_stop(display.note) as stop:
            supervisor = Supervisor(run, trials, waiting, display, share.settings)
            try:
                run_trials(supervisor, share, pending, lambda: bool(stop.signal) or lost.is_set())
            except Exception as error:
                if not stop.signal and not supervisor.fatal:
                    raise _explained(error, log) from error
            finally:
                if not lost.is_set():
                    supervisor.close()
    with suppress(LongreinError):
        for entry in run.tune_folder.children():  # Tune's snapshots, which are pickles and are never read.
            if entry.name.endswith((".pkl", ".json", "_marker")):
                entry.remove()
    if stop.signal:
        raise Interrupted(stop.signal)
    if lost.is_set():
        raise LongreinError(f"Another process took over {run.location} while this one could not renew its lease.")
    if supervisor.fatal:
        raise StorageError(f"{supervisor.fatal} The earlier checkpoints are good; make room, then resume.")


def _explained(error: Exception, log: Location) -> LongreinError:
    if isinstance(error, LongreinError):
        return error
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return StorageError("The disk is full. The earlier checkpoints are good; make room, then resume.")
    traceback.print_exception(error)
    reason = (str(error).strip() or repr(error)).splitlines()[0]
    return LongreinError(f"Ray Tune failed: {reason}\nThe checkpoints are good, so the run can be resumed. See {log}")


@contextmanager
def _logging_to(log: Location) -> Iterator[None]:
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(log.path) if log.is_local else Path(scratch, log.name)
        try:
            with chatter_to(path):
                yield
        finally:
            if not log.is_local:
                with suppress(LongreinError):
                    log.write_bytes(path.read_bytes())
