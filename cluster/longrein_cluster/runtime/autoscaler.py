"""Gets a node from a cluster's autoscaler. It tells nobody which kinds it has, so the only way is to ask for one."""

import time

from longrein_cluster.private import has_autoscaler, is_infeasible
from longrein_cluster.runtime.nodes import describe, live_nodes
from longrein_experiments.console import say

_POLL_SECONDS = 0.5
_REMINDER_SECONDS = 120


def is_up(cpus: float, gpus: float) -> bool:
    return any(node.holds(cpus, gpus) for node in live_nodes())


def wait_for_node(cpus: float, gpus: float, advice: str, *, may_give_up: bool = False) -> None:
    """Wait until a node with so much is up or, if it `may_give_up`, until the autoscaler says that it has none."""
    from ray.util import placement_group, remove_placement_group

    if is_up(cpus, gpus):
        return
    wanted, bundle = describe(cpus, gpus), {"CPU": cpus, "GPU": gpus} if gpus else {"CPU": cpus}
    demand, said, said_at = placement_group([bundle]), "", 0.0
    try:
        while not is_up(cpus, gpus):
            if not has_autoscaler():
                text = f"Waiting for a node with {wanted} to join. The cluster has no autoscaler to add one."
            elif not is_infeasible(bundle):
                text = f"Waiting for the autoscaler to add a node with {wanted}."
            elif may_give_up:
                return
            else:
                text = f"Waiting for a node with {wanted}, but the autoscaler has no such kind of node to add."
            if text != said or time.monotonic() - said_at > _REMINDER_SECONDS:
                said, said_at = text, time.monotonic()
                say(f"{text} {advice}".strip())
            time.sleep(_POLL_SECONDS)
    finally:
        remove_placement_group(demand)
