"""Counts a trial's diverged episodes, keeps the first, and stops the trial if they are too common."""

import json
import math
from collections.abc import Mapping, Sequence

import numpy as np

from longrein_base.arrays import Array
from longrein_base.errors import LongreinError
from longrein_training.anywhere import anywhere, namespace, scan
from longrein_training.health.rule import DivergedEpisode
from longrein_training.state import Subtree, flatten

# At least so many episodes count as recent. Each environment has an equal share, so one cannot crowd out the rest.
_RECENT_EPISODES = 100


class Divergences:
    def __init__(self, envs: int) -> None:
        self.count = 0
        self.first: DivergedEpisode | None = None
        self._recent = np.zeros((envs, math.ceil(_RECENT_EPISODES / envs)), bool)  # [env, episode], newest last.
        self._recent_count = 0
        self._worst: tuple[int, DivergedEpisode] | None = None  # Since the last check: the peak count, and an episode.

    def record(self, slot: int, diverged: DivergedEpisode | None) -> None:
        """Record the end of an episode in one environment."""
        done = np.arange(len(self._recent))[None] == slot
        self.record_rollout(done, done & bool(diverged), [{slot: diverged} if diverged else {}])

    def record_rollout(self, done: Array, diverged: Array, described: Sequence[Mapping[int, DivergedEpisode]]) -> None:
        """Record the ends [time, env] of a rollout. For each time, `described` has the diverged episodes by slot.

        A device describes only the rollout's first.
        """
        episodes = [(time, *item) for time, by_slot in enumerate(described) for item in sorted(by_slot.items())]
        if not (episodes or self._recent_count):
            return
        counts = done.copy() if any(episode.ended_all for _, _, episode in episodes) else done
        for earlier, (time, slot, episode) in enumerate(episodes, self.count):
            if episode.ended_all:
                counts[time, slot] = self._stands_for_all(slot, earlier)
        self._recent, figures = _recent_after(self._recent, counts, diverged)
        new, peak, self._recent_count = np.asarray(figures).tolist()
        self.count += new
        if episodes:
            self.first = self.first or episodes[0][-1]
            if not self._worst or peak >= self._worst[0]:
                self._worst = peak, episodes[-1][-1]

    def _stands_for_all(self, slot: int, earlier: int) -> bool:
        """Tell whether this slot counts an exception that ended the episodes of all environments.

        Such an exception counts as one diverged episode in every 100 environments, and in other slots each time.
        `earlier` episodes have diverged before this one.
        """
        envs = len(self._recent)
        exceptions = (earlier - slot) // envs
        return (slot + exceptions) % min(envs, _RECENT_EPISODES) == 0

    def check(self, max_share: float) -> None:
        worst, self._worst = self._worst, None
        if worst and worst[0] > max_share * self._recent.size:
            raise LongreinError(
                f"Too many episodes diverge: {self.count:,} so far, and over health.max_diverged={max_share:g} of the "
                f"recent ones. Fix the environment, or raise that setting.\n{worst[1]}"
            )

    def save(self) -> dict[str, Array]:
        state: dict[str, object] = {"count": self.count, "recent": np.flatnonzero(np.asarray(self._recent))}
        if first := self.first:
            facts = json.dumps({"cause": first.cause, "length": first.length, "seed": first.seed}).encode()
            state["first"] = {"facts": np.frombuffer(facts, np.uint8), "actions": first.actions, "state": first.state}
        return flatten(state)

    def restore(self, saved: Mapping[str, Array]) -> None:
        self.count, self.first, self._recent = int(saved["count"]), None, np.zeros(self._recent.shape, bool)
        self._recent.flat[saved["recent"]], self._recent_count = True, len(saved["recent"])
        if self.count:
            facts, state = json.loads(saved["first/facts"].tobytes()), dict(Subtree(saved, "first/state"))
            self.first = DivergedEpisode(**facts, actions=saved["first/actions"], state=state)


@anywhere
def _recent_after(recent: Array, counts: Array, diverged: Array) -> tuple[Array, Array]:
    """Add the ends that count to the recent ones.

    Also count the episodes that diverged here, and the recent ones that had: at the worst moment, and at the end.
    """
    xp = namespace(counts)

    def step(recent: Array, counts: Array, diverged: Array) -> tuple[Array, Array]:
        recent = xp.where(counts[:, None], xp.concat([recent[:, 1:], diverged[:, None]], axis=1), recent)
        return recent, recent.sum()

    recent, totals = scan(step, recent, (counts, diverged))
    return recent, xp.stack([diverged.sum(), (totals * diverged.any(1)).max(), totals[-1]])
