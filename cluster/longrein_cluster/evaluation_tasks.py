"""Batches of episodes as Ray tasks, which Ray runs again if their worker or node is lost."""

import uuid
from collections import deque
from typing import Any

import ray

from longrein_base.errors import InputError, LongreinError
from longrein_cluster.runtime.autoscaler import has_autoscaler, is_up, wait_for_node
from longrein_experiments.evaluation.folder import Folder
from longrein_experiments.evaluation.processes import WORKER_VARIABLES
from longrein_experiments.evaluation.progress import POLL_SECONDS, Results, collect
from longrein_experiments.evaluation.worker import HANG_SECONDS, Batch, play_watched
from longrein_training.process import NO_GPU, SHARED_GPU


def play_missing(folder: Folder, gpus: float) -> None:
    """Play what the folder lacks. However this ends, the episodes that came back are saved."""
    if gpus and not is_up(1, gpus) and is_up(1, 0) and not has_autoscaler():
        raise InputError("The Ray cluster has no node with a GPU for episodes. Leave out --gpus.")
    wait_for_node(1, gpus, "To play on CPUs, stop this and leave out --gpus." if gpus else "")
    batches = folder.missing(_cpus())
    collect(folder, batches, _results(deque(batches), gpus))


def _results(waiting: deque[Batch], gpus: float) -> Results:
    variables = WORKER_VARIABLES | (SHARED_GPU if gpus else NO_GPU)
    variables["LONGREIN_EVALUATION"] = (
        uuid.uuid4().hex
    )  # Ray would reuse workers that hold modules from before an edit.
    task = ray.remote(num_cpus=1, num_gpus=gpus, max_calls=0, runtime_env={"env_vars": variables})(play_watched)
    running: dict[Any, Batch] = {}
    try:
        while waiting or running:
            # More than can run at once, so that an autoscaler sees demand.
            while waiting and len(running) < 4 * _cpus() + 16:
                batch = waiting.popleft()
                running[task.remote(batch, gpus > 0, HANG_SECONDS)] = batch
            yield [(running.pop(ready), ray.get(ready)) for ready in ray.wait(list(running), timeout=POLL_SECONDS)[0]]
    except ray.exceptions.RayError as error:
        raise LongreinError(f"A Ray worker could not play its episodes: {error}") from None
    finally:
        for unfinished in running:
            ray.cancel(unfinished, force=True)


def _cpus() -> int:
    return max(1, int(ray.cluster_resources().get("CPU", 0)))
