"""Steps Gymnasium environments in groups: one in this process, and any others in subprocesses."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from longrein_base.arrays import Array
from longrein_base.errors import LongreinError
from longrein_policy.inputs import Input
from longrein_training.envs.gym.group import Group
from longrein_training.envs.gym.replayable import Findings
from longrein_training.envs.gym.worker import Worker
from longrein_training.envs.interface import SavedShard, Step
from longrein_training.envs.loading import Env
from longrein_training.metrics import Totals, total_of


class GymEnvs:
    """Steps all groups at once. Seeds belong to slots, so the number of processes does not change the results."""

    def __init__(
        self,
        make: Callable[[], Env],
        inputs: Sequence[Input],
        count: int,
        seed: int,
        processes: int,
        skip_errors: bool = False,
        found: Findings | None = None,
        first_slot: int = 0,
    ) -> None:
        self._all_slots = range(first_slot, first_slot + count)
        self._slots = [slots.tolist() for slots in np.array_split(self._all_slots, min(processes, count))]
        first, *others = (
            partial(Group, make, inputs, skip_errors, slots, seed, found or Findings()) for slots in self._slots
        )
        self._workers = [Worker(make_group) for make_group in others]
        self._local = first()

    def reset(self) -> Array:
        return np.concatenate(self._each("reset", lambda _: ()))

    def step(self, actions: Array) -> Step:
        if not self._workers:
            return self._local.step(actions)
        first = self._all_slots.start
        steps = self._each("step", lambda slots: (actions[slots[0] - first : slots[-1] + 1 - first],))
        *arrays, by_group = zip(*steps, strict=True)
        diverged = {
            slots[index] - first: episode
            for slots, episodes in zip(self._slots, by_group, strict=True)
            for index, episode in episodes.items()
        }
        return Step._make([*map(np.concatenate, arrays), diverged])

    def take_metrics(self) -> Totals:
        groups: list[dict[str, Array]] = self._each("take_metrics", lambda _: ())
        totals = {}
        for name in set().union(*groups):
            values = np.concatenate([group[name] for group in groups if name in group])
            totals[name] = total_of(np.sort(values))  # Sorted, the sum does not depend on the grouping.
        return totals

    def save(self, quick: bool = False) -> dict[str, Array]:
        envs = [env for group in self._each("save", lambda _: (quick,)) for env in group]
        return {
            f"{slot}/{name}": array
            for slot, env in zip(self._all_slots, envs, strict=True)
            for name, array in env.items()
        }

    def restore(self, saved: Mapping[str, Array], steps: int) -> dict[int, Array]:
        if f"{self._all_slots.start}/counts" not in saved:  # Another kind of environment saved them.
            return dict(enumerate(self.reset()))
        by_slot: dict[int, dict[str, Array]] = {}
        for key, array in saved.items():
            slot, name = key.split("/")
            by_slot.setdefault(int(slot), {})[name] = array
        restarts = [env for group in self._each("restore", lambda _: (by_slot,)) for env in group]
        return {index: obs for index, obs in enumerate(restarts) if obs is not None}

    def regroup(self, saved: Sequence[SavedShard]) -> dict[str, Array]:
        return {name: array for shard in saved for name, array in shard.arrays.items()}  # Each is named by its slot.

    def close(self) -> None:
        for worker in self._workers:
            worker.close()
        self._local.close()

    def _each(self, method: str, arguments: Callable[[list[int]], tuple[Any, ...]]) -> list[Any]:
        """Call a method of every group, with the arguments for its slots, and return the results in order."""
        for worker, slots in zip(self._workers, self._slots[1:], strict=True):
            worker.send((method, arguments(slots)))
        try:
            first = getattr(self._local, method)(*arguments(self._slots[0]))
        finally:  # An answer left unread would be taken for the next.
            others = [worker.receive() for worker in self._workers]
        if error := next((answer for answer in others if isinstance(answer, LongreinError)), None):
            raise error
        return [first, *others]
