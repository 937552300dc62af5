"""Where a trial's shards run. Here that is the trial's own process; longrein_cluster runs them in Ray actors."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from longrein_training.rollout.shard import Shard, ShardSpec

Calls = Mapping[int, Callable[[Shard], Any]]  # By shard. They can be pickled.


class Workers(Protocol):
    """Runs calls on shards, one set of calls at a time."""

    def open(self, specs: Sequence[ShardSpec]) -> None:
        """Open the shards. After `close_shards`, this can be called again with others."""

    def describe(self) -> str:
        """Tell the user where the shards are, as in "on 4 workers"."""

    def submit(self, calls: Calls) -> None: ...

    def results(self) -> dict[int, Any]:
        """Wait for the submitted calls, and give their results in the order of the shards, or the first one's error."""

    def plan_moves(self) -> list[int]:
        """Name the shards that a new worker could take over."""

    def move(self) -> None:
        """Close those shards, and open them anew where they now belong."""

    def close_shards(self) -> None: ...

    def close(self) -> None:
        """End the processes. They outlive a stage, so that all keep the code that they imported at the start."""


class OwnProcess(Workers):
    """Runs shards one after the other, when their results are asked for."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._calls: Calls = {}
        self.shards: list[Shard] = []

    def open(self, specs: Sequence[ShardSpec]) -> None:
        self.shards = [Shard(spec, self._threads) for spec in specs]

    def describe(self) -> str:
        return "in this process"

    def submit(self, calls: Calls) -> None:
        self._calls = calls

    def results(self) -> dict[int, Any]:
        calls, self._calls = self._calls, {}
        return {index: call(self.shards[index]) for index, call in calls.items()}

    def plan_moves(self) -> list[int]:
        return []

    def move(self) -> None:
        """Nothing moves within one process."""

    def close_shards(self) -> None:
        shards, self.shards = self.shards, []
        for shard in shards:
            shard.close()

    def close(self) -> None:
        """There is no other process to end."""
