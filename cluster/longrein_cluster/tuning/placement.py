"""Decides how much of the cluster each trial gets."""

import math
import shlex
from dataclasses import dataclass, field

from longrein_base.errors import InputError
from longrein_base.storage import Location
from longrein_cluster.private import has_autoscaler
from longrein_cluster.runtime.autoscaler import is_up, wait_for_node
from longrein_cluster.runtime.nodes import Node, describe
from longrein_experiments.console import say
from longrein_training.engines import ENGINES
from longrein_training.migrations import Flat
from longrein_training.settings.schema import MAX_AUTO_CPUS, ResourceSettings, Settings

ONE_CORE = [{"CPU": 1.0}]  # For a trial that has only evaluations left.


@dataclass(frozen=True)
class Allocation:
    cpus: float
    gpus: float
    at_once: int  # Trials that fit on the nodes that are up.
    memory: float  # Of the largest node that fits.
    bundles: list[dict[str, float]]  # What each of the trial's processes takes.
    strategy: str = "PACK"
    settings: Flat = field(default_factory=dict)  # What the trial must know of the above.


def _how_to_change(run: Location) -> str:
    return (
        f"To ask for less, stop this and run: longrein resume {shlex.quote(str(run))} resources.cpus=N resources.gpus=N"
    )


def waiting_advice(allocation: Allocation, run: Location) -> str:
    return (
        f"Waiting for room for a trial: {describe(allocation.cpus, allocation.gpus)}. "
        f"`ray status` shows what holds the cluster. {_how_to_change(run)}"
    )


def bring_up_node(settings: Settings, run: Location, *, strict: bool) -> None:
    """Wait for a node of the kind that the trials need, so that they can be sized to it.

    `auto`, and a resume, take a GPU if the autoscaler can add one, and otherwise go on without.
    """
    wanted, advice = settings.resources, _how_to_change(run)
    cpus = 1 if wanted.cpus == "auto" else wanted.cpus
    gpus = 1 if wanted.gpus == "auto" else wanted.gpus
    if ENGINES[settings.engine].spans_nodes:  # Its learners take one GPU each, on any nodes.
        gpus = min(gpus, 1)
    if has_autoscaler():
        wait_for_node(cpus, gpus, advice, may_give_up=wanted.gpus == "auto" or not strict)
        if not strict and gpus > 1 and not is_up(cpus, gpus):
            wait_for_node(cpus, 1, advice, may_give_up=True)
        if not strict and wanted.gpus != "auto" and gpus and not is_up(1, min(gpus, 1)):
            wait_for_node(1, min(gpus, 1), advice, may_give_up=True)  # With fewer cores, then.
        if not is_up(cpus, gpus):
            wait_for_node(cpus, 0, advice, may_give_up=not strict)
    wait_for_node(1, 0, "")
    if has_autoscaler() and wanted.gpus == "auto" and not is_up(1, 1):
        say("No GPU node is up, and the autoscaler can add none that fits, so the trials run on CPUs.")


def gpus_to_use(wanted: float | str, most: float, holder: str, *, strict: bool) -> float:
    """Give one trial's GPUs, where `holder` has at `most` so many."""
    if isinstance(wanted, str):
        return min(most, 1)
    if wanted > most:
        has = f"{holder} has {most:g}" if most else "the cluster has no GPU"
        if strict:
            raise InputError(f"'resources.gpus' is {wanted:g}, but {has}. Set it to {most:g} or auto.")
        instead = f"with {most:g}" if most else "on the CPU"
        say(f"This run asked for {wanted:g} GPU{'s' * (wanted > 1)} and {has}, so it goes on {instead}.")
    return min(wanted, most)


def allocate(wanted: ResourceSettings, trials: int, live: list[Node], *, strict: bool, free: float = 0) -> Allocation:
    """Size the trials to the nodes. Without `strict`, as on a resume, too large a request is lowered, not refused."""
    nodes = [node for node in live if node.cpus >= 1]
    if wanted.gpus == "auto" and wanted.cpus != "auto":  # A GPU is no reason to go without the cores.
        nodes = [node for node in nodes if node.cpus >= wanted.cpus] or nodes
    gpus = gpus_to_use(wanted.gpus, max(node.gpus for node in nodes), "the cluster's largest node", strict=strict)
    nodes = [node for node in nodes if node.gpus >= gpus]

    if wanted.cpus == "auto":
        cpus = min(int(max(node.cpus for node in nodes)), MAX_AUTO_CPUS)
        while cpus > 1 and sum(node.cpus // cpus for node in nodes) < trials:
            cpus -= 1
        if free >= 1:  # Others hold some of the cores. If they hold all, wait for a full share.
            cpus = min(cpus, max(1, int(free // trials)))
    elif wanted.cpus <= (largest := int(max(node.cpus for node in nodes))):
        cpus = wanted.cpus
    elif strict:
        raise InputError(f"'resources.cpus' is {wanted.cpus}, but the cluster's largest node has {largest}.")
    else:
        say(f"This run asked for {wanted.cpus} cores a trial, and goes on with the {largest} that are here.")
        cpus = largest

    if gpus and wanted.gpus == "auto":  # As many trials to a GPU as the cores allow, up to eight.
        side_by_side = max(1, min(trials, sum(node.cpus // cpus for node in nodes)))
        gpus = math.floor(1e4 / min(8, math.ceil(side_by_side / sum(node.gpus for node in nodes)))) / 1e4
    at_once = sum(int(min(node.cpus // cpus, _trials_on_gpus(node.gpus, gpus))) for node in nodes)
    memory = max(node.memory for node in nodes if node.cpus >= cpus)
    return Allocation(cpus, gpus, at_once, memory, [{"CPU": cpus, "GPU": gpus}])


def _trials_on_gpus(present: float, wanted: float) -> float:
    """Count the trials that the GPUs of a node hold. A fraction cannot span two GPUs."""
    if not wanted:
        return math.inf
    return present * (1 // wanted) if wanted < 1 else present // wanted
