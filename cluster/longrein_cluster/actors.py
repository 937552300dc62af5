"""Ray actors for a trial's periodic evaluations.

They reserve no core. So trials that fill the cluster cannot starve them, and they keep no trial from starting.
"""

import random
import threading
from collections.abc import Callable
from concurrent.futures import BrokenExecutor
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from longrein_cluster.runtime.nodes import node_of
from longrein_experiments.evaluation.pool import WORKER_VARIABLES, Pool, has_ended
from longrein_training.process import NO_GPU

_ATTEMPTS = 2  # A process that is lost again has more likely crashed or hung than lost its node.
_IDLE_SECONDS = 600  # An idle actor keeps an autoscaler from removing its node.


def actor_pool(size: int) -> Pool:
    """Make a pool of actors that see no GPU. They end with this process, and after a while without calls."""
    return Pool(_Actor, size, _ATTEMPTS)


@ray.remote(num_cpus=0, runtime_env={"env_vars": WORKER_VARIABLES | NO_GPU})
class EvalWorker:
    def run(self, call: Callable[[], Any]) -> Any:
        return call()


class _Actor:
    def __init__(self, cancelled: threading.Event) -> None:
        self._cancelled = cancelled
        self._handle: Any = None
        self._idle_timer: threading.Timer | None = None

    def run(self, call: Callable[[], Any]) -> Any:
        self._stop_timer()
        if not self._handle:  # The affinity also keeps it out of the trial's placement group.
            strategy = NodeAffinitySchedulingStrategy(_choose_node(), soft=True)
            self._handle = EvalWorker.options(scheduling_strategy=strategy).remote()  # type: ignore[attr-defined]
        future = self._handle.run.remote(call).future()
        while not has_ended(future, self._cancelled):
            pass
        self._idle_timer = threading.Timer(_IDLE_SECONDS, self._kill)
        self._idle_timer.daemon = True
        self._idle_timer.start()
        if future.exception() and not isinstance(future.exception(), ray.exceptions.RayTaskError):
            raise BrokenExecutor
        return future.result()

    def end(self) -> None:
        self._stop_timer()
        self._kill()

    def _stop_timer(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
            self._idle_timer.join()

    def _kill(self) -> None:
        if self._handle:
            ray.kill(self._handle)
        self._handle = None


def _choose_node() -> str:
    """Draw a node without a GPU, if there is one. Each core has the same chance, so that trials spread their actors."""
    nodes = {node["NodeID"]: node_of(node["Resources"]) for node in ray.nodes() if node["Alive"]}
    with_cores = [name for name, node in nodes.items() if node.cpus]
    names = [name for name in with_cores if not nodes[name].gpus] or with_cores
    return random.SystemRandom().choices(names, [nodes[name].cpus for name in names])[0]
