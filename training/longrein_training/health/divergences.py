"""Counts a trial's diverged episodes, keeps the first, and stops the trial if they are too common."""

import json
import math
from collections.abc import Mapping

import numpy as np

from longrein_base.arrays import Array
from longrein_base.errors import LongreinError
from longrein_training.health.rule import DivergedEpisode
from longrein_training.state import Subtree, flatten

# At least so many episodes count as recent. Each environment has an equal share, so one cannot crowd out the rest.
_RECENT_EPISODES = 100


class Divergences:
    def __init__(self, envs: int) -> None:
        self.count = 0
        self.first: DivergedEpisode | None = None
        self._recent = np.zeros((envs, math.ceil(_RECENT_EPISODES / envs)), bool)  # [env, episode], newest last.
        self._worst: tuple[int, DivergedEpisode] | None = None  # Since the last check: the peak count, and its episode.

    def record(self, slot: int, diverged: DivergedEpisode | None) -> None:
        """Record the end of an episode in one environment."""
        if not (diverged and diverged.ended_all) or self._stands_for_all(slot):
            self._recent[slot] = [*self._recent[slot, 1:], diverged is not None]
        if diverged:
            self.count += 1
            self.first = self.first or diverged
            recent = int(np.count_nonzero(self._recent))
            if not self._worst or recent >= self._worst[0]:
                self._worst = recent, diverged

    def _stands_for_all(self, slot: int) -> bool:
        """Tell whether this slot counts an exception that ended the episodes of all environments.

        Such an exception counts as one diverged episode in every 100 environments, and in other slots each time.
        """
        envs = len(self._recent)
        exceptions = (self.count - slot) // envs
        return (slot + exceptions) % min(envs, _RECENT_EPISODES) == 0

    def check(self, max_share: float) -> None:
        worst, self._worst = self._worst, None
        if worst and worst[0] > max_share * self._recent.size:
            raise LongreinError(
                f"Too many episodes diverge: {self.count:,} so far, and over health.max_diverged={max_share:g} of the "
                f"recent ones. Fix the environment, or raise that setting.\n{worst[1]}"
            )

    def save(self) -> dict[str, Array]:
        state: dict[str, object] = {"count": self.count, "recent": np.flatnonzero(self._recent)}
        if first := self.first:
            facts = json.dumps({"cause": first.cause, "length": first.length, "seed": first.seed}).encode()
            state["first"] = {"facts": np.frombuffer(facts, np.uint8), "actions": first.actions, "state": first.state}
        return flatten(state)

    def restore(self, saved: Mapping[str, Array]) -> None:
        self.count, self.first, self._recent[:] = int(saved["count"]), None, False
        self._recent.flat[saved["recent"]] = True
        if self.count:
            facts, state = json.loads(saved["first/facts"].tobytes()), dict(Subtree(saved, "first/state"))
            self.first = DivergedEpisode(**facts, actions=saved["first/actions"], state=state)
