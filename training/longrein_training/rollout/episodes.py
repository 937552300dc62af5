"""A trial's training episodes: those under way, and the statistics of those that ended last."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from longrein_base.arrays import Array
from longrein_training.health.divergences import Divergences
from longrein_training.health.rule import DivergedEpisode
from longrein_training.state import Subtree, flatten, unflatten

RECENT_EPISODES = 32


class RecentEpisodes(NamedTuple):
    table: Array  # [episode, (return, length, success)], newest last. NaN until filled, or if success is not reported.
    finished: int  # In the whole trial.

    @staticmethod
    def create(envs: int) -> "RecentEpisodes":
        return RecentEpisodes(np.full((max(RECENT_EPISODES, envs), 3), np.nan), 0)

    def add(self, episodes: Array) -> "RecentEpisodes":
        table = np.concatenate([self.table, episodes])[-len(self.table) :]
        return RecentEpisodes(table, self.finished + len(episodes))

    def emptied(self) -> "RecentEpisodes":
        return self._replace(table=np.full_like(self.table, np.nan))

    def statistics(self) -> dict[str, float]:
        """Give the means, which are NaN until an episode ends. `success_rate` appears once one reports success."""
        filled = int(np.count_nonzero(~np.isnan(self.table[:, 1])))
        return_mean, length_mean, _ = self.table[-max(filled, 1) :].mean(0).tolist()
        statistics = {"return_mean": return_mean, "length_mean": length_mean, "episodes": self.finished}
        successes = self.table[:, 2][np.isfinite(self.table[:, 2])]
        if successes.size:
            statistics["success_rate"] = float(successes.mean())
        return statistics


class EpisodeLog:
    """Counts a trial's steps, and follows each episode to its end."""

    def __init__(self, envs: int) -> None:
        self.steps = 0  # Of all environments together.
        self.recent, self.divergences = RecentEpisodes.create(envs), Divergences(envs)
        self._returns, self._lengths = np.zeros(envs), np.zeros(envs)

    @property
    def is_starting(self) -> Array:
        """Tell for each environment whether its next action is an episode's first."""
        return self._lengths == 0

    def record(self, reward: Array, done: Array, success: Array, diverged: Mapping[int, DivergedEpisode]) -> None:
        """Take in one step of every environment."""
        self.steps += len(reward)
        self._returns += reward
        self._lengths += 1
        if not done.any():
            return
        finished = done
        if diverged or self.divergences.count:
            finished = done.copy()
            for slot in np.flatnonzero(done).tolist():
                self.divergences.record(slot, diverged.get(slot))
                finished[slot] = slot not in diverged
        self.recent = self.recent.add(np.array([self._returns, self._lengths, success]).T[finished])
        self.abandon(done)

    def abandon(self, envs: int | slice | Array) -> None:
        self._returns[envs] = self._lengths[envs] = 0

    def restart(self) -> None:
        self.recent = self.recent.emptied()
        self.abandon(slice(None))

    def save(self) -> dict[str, Array]:
        under_way = {"returns": self._returns, "lengths": self._lengths}
        return flatten(
            {"steps": self.steps, "episodes": under_way, "recent": self.recent, "diverged": self.divergences}
        )

    def restore(self, saved: Mapping[str, Array]) -> None:
        self.steps, self.recent = unflatten(self.steps, saved, "steps"), unflatten(self.recent, saved, "recent")
        self._returns = unflatten(self._returns, saved, "episodes/returns")
        self._lengths = unflatten(self._lengths, saved, "episodes/lengths")
        self.divergences.restore(Subtree(saved, "diverged"))
