"""Statistics of the training episodes that ended last."""

from typing import NamedTuple

import numpy as np

from longrein_base.arrays import Array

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
        """The means are NaN until an episode ends. There is a `success_rate` only if one has reported success."""
        filled = np.count_nonzero(~np.isnan(self.table[:, 1]))
        return_mean, length_mean, _ = self.table[-max(filled, 1) :].mean(0).tolist()
        statistics = {"return_mean": return_mean, "length_mean": length_mean, "episodes": self.finished}
        successes = self.table[:, 2][np.isfinite(self.table[:, 2])]
        if successes.size:
            statistics["success_rate"] = float(successes.mean())
        return statistics
