"""Ray as the `Cluster` of a launch: it joins or starts Ray, sizes the trials to its nodes, and hands them to Tune."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from longrein_base.storage import Location
from longrein_cluster.private import has_autoscaler
from longrein_cluster.runtime.autoscaler import wait_for_node
from longrein_cluster.runtime.connect import check_lasting, connect, starts_own_ray
from longrein_cluster.runtime.nodes import check_shared, describe, free_cpus, live_nodes
from longrein_cluster.tuning.bundles import allocate_rllib
from longrein_cluster.tuning.placement import ONE_CORE, Allocation, allocate, bring_up_node, waiting_advice
from longrein_cluster.tuning.worker_room import WorkerRoom, advice_on_shards
from longrein_experiments.console import say
from longrein_experiments.launching.launch import Placement
from longrein_experiments.launching.plan import Plan
from longrein_experiments.runs.records import RUN_FILE, Run
from longrein_training import process
from longrein_training.configure.keys import is_placement
from longrein_training.configure.memory import check_memory
from longrein_training.engines import ENGINES
from longrein_training.envs.loading import is_local
from longrein_training.settings.schema import Settings

_MOST_PENDING = 16
_MOST_SPARE_CORES = 8  # For the evaluations of one trial.


@dataclass(frozen=True)
class RayCluster:
    address: str | None

    @property
    def is_this_machine(self) -> bool:
        return starts_own_ray(self.address)

    def check_output(self, run: Location) -> None:
        check_lasting(run)

    def will_have_gpu(self, settings: Settings, run: Location) -> bool:
        """Tell whether the trials will get a GPU. On a cluster that is joined, this waits for their first node."""
        if settings.resources.gpus != "auto":
            return settings.resources.gpus > 0
        if self.is_this_machine:
            return process.jax_would_have_gpu()
        with connect(self.address):
            bring_up_node(settings, run, strict=True)
            return allocate(settings.resources, 1, live_nodes(), strict=True).gpus > 0

    @contextmanager
    def place(self, plan: Plan, log: Path) -> Iterator[Placement]:
        is_own_env = any(is_local(spec.settings.env) for spec in plan.specs)
        with connect(self.address, ship_folder=is_own_env, preload="longrein_cluster.tuning.tuner") as is_embedded:
            from longrein_cluster.tuning.tuner import run_trials  # Ray may only be imported by now.

            count = len(plan.waiting) + plan.to_suggest
            allocation = _allocation(plan.run, count)
            for spec in plan.specs:
                check_memory(spec, allocation.memory)
            check_shared(plan.run.location, RUN_FILE)
            if count:
                say(f"{count} trial{'s' * (count > 1)} to run, each on {describe(allocation.cpus, allocation.gpus)}.")
            # Trials that wait tell an autoscaler what is needed, but Optuna suggests better the later it is asked.
            pending = 1 if plan.to_suggest else max(allocation.at_once, _MOST_PENDING if has_autoscaler() else 1)
            spare_cores = _spare_cores(allocation, count or len(plan.unevaluated))
            if count and (advice := advice_on_shards(plan.specs[0], allocation.cpus + spare_cores, allocation.gpus)):
                say(advice)
            shared = {
                "evaluators": 1 + min(spare_cores, _MOST_SPARE_CORES),
                "room": _worker_room(spare_cores, count, is_embedded),
            }
            run = partial(run_trials, allocation=allocation, pending=pending, shared=shared, log=log)
            yield Placement(run, allocation.settings, waiting_advice(allocation, plan.run.location))


def _worker_room(spare_cores: int, trials: int, is_embedded: bool) -> WorkerRoom:
    """Let workers wait for nodes that may join. Unless an autoscaler adds enough for all, several trials come first."""
    if has_autoscaler():
        return WorkerRoom(math.inf, math.inf)
    return WorkerRoom(spare_cores, math.inf if trials == 1 and not is_embedded else spare_cores)


def _allocation(run: Run, count: int) -> Allocation:
    """Find the room for each of `count` trials. If there are none, only evaluations are left, which need no GPU."""
    if not count:
        wait_for_node(1, 0, "")
        return Allocation(1, 0, int(sum(node.cpus for node in live_nodes())), math.inf, ONE_CORE)
    settings, changes = run.settings, run.launches[-1]["changes"]
    is_new = len(run.launches) == 1 or any(map(is_placement, changes))
    bring_up_node(settings, run.location, strict=is_new)
    can_grow = has_autoscaler()
    if ENGINES[settings.engine].spans_nodes:
        return allocate_rllib(settings, count, live_nodes(), strict=is_new, can_grow=can_grow)
    free = 0 if can_grow else free_cpus()  # Our own demand for a node may still hold a core.
    return allocate(settings.resources, count, live_nodes(), strict=is_new, free=free)


def _spare_cores(allocation: Allocation, trials: int) -> int:
    """Count each running trial's share of the cores that no trial takes."""
    running = max(1, min(trials, allocation.at_once))
    return int(max(0, sum(node.cpus for node in live_nodes()) - running * allocation.cpus) // running)
