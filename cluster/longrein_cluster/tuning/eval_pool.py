"""The Ray actors that play a launch's periodic evaluations.

They reserve no core. So trials that fill the cluster cannot starve them, and they keep no trial from starting.
"""

import math
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from longrein_base.storage import Location
from longrein_cluster.runtime.nodes import node_of
from longrein_experiments.evaluation.periodic import Outcome, evaluate_policy
from longrein_experiments.runs.evaluations import Result
from longrein_training.process import NO_GPU
from longrein_training.settings.schema import Settings

_TRIES = 2  # A process that is lost again has more likely crashed or hung than lost its node.
_IDLE_SECONDS = 600  # An idle actor keeps an autoscaler from removing its node.
_MOST_SPARE_CORES = 8


@dataclass(eq=False)
class _Worker:
    actor: Any
    node: str | None
    idle_since: float = math.inf


class EvalWorker:
    def evaluate(self, policy: Location, settings: Settings) -> Outcome:
        return evaluate_policy(policy.read_bytes(), settings)


def pool_size(trials_at_once: int, spare_cores: float) -> int:
    return max(1, math.ceil(trials_at_once / 2) + int(min(max(spare_cores, 0), _MOST_SPARE_CORES)))


class EvalPool:
    """An actor is started only when all others are busy."""

    def __init__(self, size: int) -> None:
        self._threads, self._lock = ThreadPoolExecutor(size), threading.Lock()
        self._workers: list[_Worker] = []
        self._is_closed = False

    def submit(self, policy: Location, settings: Settings) -> Future[Outcome]:
        return self._threads.submit(self._evaluate, policy, settings)

    def end_idle(self) -> None:
        with self._lock:
            for worker in [one for one in self._workers if time.monotonic() - one.idle_since > _IDLE_SECONDS]:
                self._end(worker)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            for worker in self._workers.copy():
                self._end(worker)
        self._threads.shutdown(cancel_futures=True)

    def _evaluate(self, policy: Location, settings: Settings) -> Outcome:
        import ray

        for _ in range(_TRIES):
            with self._lock:
                if self._is_closed:
                    break
                worker = next((one for one in self._workers if one.idle_since < math.inf), None) or self._start()
                worker.idle_since = math.inf
            try:
                return ray.get(worker.actor.evaluate.remote(policy, settings))
            except ray.exceptions.RayTaskError as error:
                return Outcome(Result(error=error.traceback_str))
            except ray.exceptions.RayError:
                with self._lock:
                    self._end(worker)
            finally:
                worker.idle_since = time.monotonic()
        return Outcome(Result(error="Its process crashed, hung or was lost. The launch's log may say where."))

    def _start(self) -> _Worker:
        """On the node with the most free cores, among those without a GPU if there are any."""
        import ray
        from ray._private.state import available_resources_per_node
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        from longrein_experiments.evaluation.pool import WORKER_VARIABLES

        free = available_resources_per_node()
        nodes = {node["NodeID"]: node_of(node["Resources"]) for node in ray.nodes() if node["Alive"]}

        def merit(name: str) -> tuple[bool, float]:
            ours = sum(worker.node == name for worker in self._workers)
            return not nodes[name].gpus, free.get(name, {}).get("CPU", 0) - ours

        node = max((name for name in nodes if nodes[name].cpus >= 1), key=merit, default=None)
        options: dict[str, Any] = {"num_cpus": 1}  # With no worker node left, an autoscaler must see a demand.
        if node:
            options = {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=True)}
        actor = ray.remote(runtime_env={"env_vars": WORKER_VARIABLES | NO_GPU}, **options)(EvalWorker).remote()
        self._workers.append(_Worker(actor, node))
        return self._workers[-1]

    def _end(self, worker: _Worker) -> None:
        import ray

        if worker in self._workers:
            self._workers.remove(worker)
            ray.kill(worker.actor)
