"""The Ray actor that holds some of a trial's shards. It imports JAX only for a task that is written in JAX."""

import faulthandler
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import ray
from threadpoolctl import threadpool_limits

from longrein_base.errors import LongreinError
from longrein_training import process
from longrein_training.health import watchdog
from longrein_training.rollout.shard import Shard, ShardSpec
from longrein_training.rollout.workers import Calls


@ray.remote(concurrency_groups={"answering": 1})
class ShardWorker:
    def __init__(self, threads: int, hang_seconds: float, marker: str) -> None:
        if marker:
            print(marker, file=sys.stderr, flush=True)
        process.hide_gpus()
        process.import_from_working_folder()
        process.import_and_freeze("longrein_training.envs.mujoco.kind")  # While the learner imports JAX.
        faulthandler.enable(all_threads=False)
        self._threads, self._hang_seconds = threads, hang_seconds
        self._shards: dict[int, Shard] = {}

    def run(self, calls: Calls, new: Mapping[int, ShardSpec]) -> dict[int, Any] | LongreinError:
        """Open the `new` shards, and make the calls. An expected error is returned, since Ray would reword it."""
        watchdog.start(self._hang_seconds)
        try:
            if new:
                threadpool_limits(1)  # As in the trial's own process, so that the actions are the same.
                self._shards |= {index: Shard(spec, self._threads) for index, spec in new.items()}
            return {index: call(self._shards[index]) for index, call in calls.items()}
        except LongreinError as error:
            return error

    def close(self, shards: Iterable[int]) -> None:
        for index in self._shards.keys() & set(shards):
            self._shards.pop(index).close()

    @ray.method(concurrency_group="answering")
    def answer(self) -> None:
        """Return, on a thread of its own, unless the whole process is frozen or out of reach."""
