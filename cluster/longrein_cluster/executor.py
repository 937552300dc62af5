"""Runs evaluations as Ray tasks, which Ray repeats if their worker or node is lost."""

import uuid
from collections.abc import Callable
from concurrent import futures
from functools import partial
from typing import Any

import ray

from longrein_base.errors import InputError
from longrein_cluster.private import has_autoscaler
from longrein_cluster.runtime.autoscaler import is_up, wait_for_node
from longrein_experiments.evaluation.pool import WORKER_VARIABLES
from longrein_training.process import NO_GPU, SHARED_GPU


class RayExecutor(futures.Executor):
    """Runs each call on one core and a share of a GPU. Making it waits for a node that has those.

    `shutdown(cancel_futures=True)` stops the calls that are running too.
    """

    def __init__(self, gpus: float) -> None:
        if gpus and not is_up(1, gpus) and is_up(1, 0) and not has_autoscaler():
            raise InputError("The Ray cluster has no node with a GPU for episodes. Leave out --gpus.")
        wait_for_node(1, gpus, "To evaluate on CPUs, stop this and leave out --gpus." if gpus else "")
        variables = WORKER_VARIABLES | (SHARED_GPU if gpus else NO_GPU)
        # With equal variables, Ray would reuse workers that hold modules from before an edit.
        variables["LONGREIN_EVALUATION"] = uuid.uuid4().hex
        self._task = ray.remote(num_cpus=1, num_gpus=gpus, max_calls=0, runtime_env={"env_vars": variables})(_evaluate)
        self._running: dict[futures.Future[Any], Any] = {}  # Ray's reference to each task.

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> futures.Future[Any]:
        reference = self._task.remote(partial(fn, *args, **kwargs))
        future = reference.future()
        self._running[future] = reference
        future.add_done_callback(self._forget)
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        running = list(self._running)
        if cancel_futures:
            for future in running:
                future.cancel()
        elif wait:
            futures.wait(running)

    def _forget(self, future: futures.Future[Any]) -> None:
        reference = self._running.pop(future)
        if future.cancelled():
            ray.cancel(reference, force=True)


def cluster_cpus() -> int:
    return max(1, int(ray.cluster_resources().get("CPU", 0)))


def _evaluate(call: Callable[[], Any]) -> Any:
    return call()
