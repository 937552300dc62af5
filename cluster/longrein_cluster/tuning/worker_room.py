"""Decides how many workers a trial starts, and where."""

import math
from dataclasses import dataclass

from longrein_training.engines import ENGINES
from longrein_training.settings.schema import Settings
from longrein_training.trial_spec import TrialSpec

_MOST_TO_A_CORE = 8  # Workers, where more are asked for than there are cores. That suits a simulator that waits.
_MANY_CORES = 8  # One process makes good use of fewer.
_FAR_MORE = 4
_SHORTEST_ROLLOUT = 0.04  # Seconds, of a shard that is suggested. A shorter one would mostly wait for the exchange.


@dataclass(frozen=True)
class WorkerRoom:
    """The cores that a trial's workers may take, beside the trial's own."""

    present: float  # Those that it can count on.
    most: float  # With those of nodes that may yet join.

    def counts(self, settings: Settings, cpus: int) -> tuple[int, int]:
        """Count the workers that share the trial's own cores, and those that each ask for a core elsewhere."""
        asked = settings.resources.workers
        if asked == "auto":
            wanted, own = settings.shards, min(settings.shards, cpus)
        else:
            without_core = max(asked - self.present, cpus)
            wanted, own = asked, int(min(asked, without_core, _MOST_TO_A_CORE * cpus))
        return own, int(min(wanted - own, self.most))


def room_under_own_tuner(settings: Settings) -> WorkerRoom:
    """Take cores that Tune has not given to the trial only if the user names a number of workers."""
    return WorkerRoom(math.inf, 0 if settings.resources.workers == "auto" else math.inf)


def advice_on_shards(trial: TrialSpec, cores: float, gpus: float) -> str | None:
    """Tell the user if a trial could use far more of its `cores` with more shards."""
    settings = trial.settings
    is_on_gpu = trial.env.on_device and gpus and settings.shards == 1
    if cores < _MANY_CORES or is_on_gpu or trial.env.changes_a_class or not ENGINES[settings.engine].shards:
        return None
    most = int(min(cores, settings.iteration_steps * trial.env.step_seconds / _SHORTEST_ROLLOUT))
    shards = max((count for count in range(1, most + 1) if settings.num_envs % count == 0), default=1)
    if shards < _FAR_MORE * settings.shards:
        return None
    return (
        f"Each trial could have {cores:g} cores, and with shards={settings.shards} most of them wait. "
        f"To collect in {shards} processes, give shards={shards}."
    )
