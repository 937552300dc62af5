"""A shard: some of a trial's environments, which behave the same in whichever process they are opened."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from longrein_base.arrays import Array
from longrein_training.envs.interface import Envs, SavedShard
from longrein_training.metrics import Totals
from longrein_training.rollout.acting import Acting, Collected, Position
from longrein_training.streams import of_shard, seed_global_generators
from longrein_training.user_code import user_code


@dataclass(frozen=True)
class ShardSpec:
    """All that a process needs to open a shard."""

    open_envs: Callable[[int], Envs]  # Takes the number of threads.
    slots: range  # Which of the trial's environments it has.
    acting: Acting
    seed: int
    uses_global_generators: bool
    # Saves the environments before each rollout, to go back to if that fails or is not learnt from. None does not.
    save_start: Callable[[Any], Mapping[str, Array]] | None


class Shard:
    """Steps, saves and restores a shard's environments. `steps` counts those of all shards that the learner has."""

    def __init__(self, spec: ShardSpec, threads: int) -> None:
        self._spec, self.envs = spec, spec.open_envs(threads)
        self._last_start: tuple[int, dict[str, Array]] | None = None  # The steps and the state before the last rollout.

    def reset(self, steps: int) -> Array:
        """Begin a new episode in every environment, and give the first observations."""
        self._seed_global_generators(steps)
        self._last_start = None
        with user_code("The environment"):
            return self.envs.reset()

    def collect(self, steps: int, weights: Any, start: Position, noise: Array) -> tuple[Collected, Totals]:
        """Give a rollout, and the metrics that the environments have reported in it."""
        if save := self._spec.save_start:
            self._last_start = steps, {name: array.copy() for name, array in save(self.envs).items()}
        self._seed_global_generators(steps)
        collected = self._spec.acting(self.envs, weights, start, noise)
        with user_code("Reading the environment's metrics"):
            return collected, self.envs.take_metrics()

    def save(self, steps: int) -> dict[str, Array]:
        """Give the state at `steps`. If a rollout has left it, the environments are not called: they may be broken."""
        if self._last_start and self._last_start[0] == steps:
            return self._last_start[1]
        return self.envs.save()

    def restore(self, steps: int, saved: Sequence[SavedShard]) -> dict[int, Array]:
        """Go on from the saved shards that held these environments. Give the first observation of any that cannot."""
        self._last_start = None
        with user_code("The environment"):
            self.envs.take_metrics()  # Those of a rollout that failed.
            is_same_shard = saved[0].slots == self._spec.slots
            return self.envs.restore(saved[0].arrays if is_same_shard else self.envs.regroup(saved), steps)

    def close(self) -> None:
        with user_code("Closing the environment"):
            self.envs.close()

    def _seed_global_generators(self, steps: int) -> None:
        if self._spec.uses_global_generators:
            seed_global_generators(self._spec.seed, steps, *of_shard(self._spec.slots))
