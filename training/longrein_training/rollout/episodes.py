"""A trial's training episodes: those under way, and the statistics of those that ended last."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from longrein_base.arrays import Array
from longrein_training.anywhere import anywhere, namespace, scan, when
from longrein_training.health.divergences import Divergences
from longrein_training.health.rule import DivergedEpisode
from longrein_training.state import Subtree, flatten, unflatten

RECENT_EPISODES = 32


class RecentEpisodes(NamedTuple):
    table: Array  # [episode, (return, length, success)], newest last. NaN until filled, or if success is not reported.
    finished: Any  # How many, in the whole trial.

    @staticmethod
    def create(envs: int) -> "RecentEpisodes":
        return RecentEpisodes(np.full((max(RECENT_EPISODES, envs), 3), np.nan), np.array(0))

    def add(self, episodes: Array, counts: Array | None = None) -> "RecentEpisodes":
        """Add the rows of `episodes` that `counts` marks, and by default all."""
        xp, size = namespace(episodes), len(self.table)
        counts = np.ones(len(episodes), bool) if counts is None else counts
        numbers = xp.concat([xp.ones(size, bool), counts]).cumsum()
        newest = xp.searchsorted(numbers, numbers[-1] + xp.arange(1 - size, 1))
        return RecentEpisodes(xp.concat([self.table, episodes])[newest], self.finished + counts.sum())

    def emptied(self) -> "RecentEpisodes":
        return self._replace(table=np.full(self.table.shape, np.nan))

    def statistics(self) -> dict[str, float]:
        """Give the means, which are NaN until an episode ends. `success_rate` appears once one reports success."""
        return_mean, length_mean, success_rate, finished = np.asarray(_summary(self)).tolist()
        statistics = {"return_mean": return_mean, "length_mean": length_mean, "episodes": int(finished)}
        if not math.isnan(success_rate):
            statistics["success_rate"] = success_rate
        return statistics


class EpisodeLog:
    """Counts a trial's steps, and follows each episode to its end. Its arrays stay where the rollouts are."""

    def __init__(self, envs: int) -> None:
        self.steps = 0  # Of all environments together.
        self.recent, self.divergences = RecentEpisodes.create(envs), Divergences(envs)
        self._returns, self._lengths = np.zeros(envs), np.zeros(envs)

    @property
    def is_starting(self) -> Array:
        """Tell for each environment whether its next action is an episode's first."""
        return _is_zero(self._lengths)

    def record(
        self,
        reward: Array,
        done: Array,
        diverged: Array,
        success: Array,
        described: Sequence[Mapping[int, DivergedEpisode]],
    ) -> None:
        """Take in a rollout's arrays [time, env], and for each time the diverged episodes that it describes."""
        self.steps += reward.size
        self.recent, self._returns, self._lengths = _follow(
            reward, done, diverged, success, self.recent, self._returns, self._lengths
        )
        self.divergences.record_rollout(done, diverged, described)

    def abandon(self, envs: slice | Sequence[int]) -> None:
        self._returns, self._lengths = np.array(self._returns), np.array(self._lengths)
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


def discounted_returns(so_far: Array, rewards: Array, episode_start: Array, gamma: float) -> Array:
    """Sum each episode's discounted rewards up to each step, as [time, env]."""

    def step(so_far: Array, reward: Array, kept: Array) -> tuple[Array, Array]:
        so_far = reward + kept * so_far
        return so_far, so_far

    return scan(step, so_far, (rewards, gamma * ~episode_start))[1]


@anywhere
def _follow(
    reward: Array, done: Array, diverged: Array, success: Array, recent: RecentEpisodes, returns: Array, lengths: Array
) -> tuple[RecentEpisodes, Array, Array]:
    """Give the recent episodes after a rollout, and the returns and lengths of those that are under way."""
    xp = namespace(reward)
    episode_start = xp.concat([xp.zeros_like(done[:1]), done[:-1]])
    so_far, steps = xp.stack([returns, lengths], 1), xp.stack([reward, xp.ones_like(reward)], 2)
    sums = discounted_returns(so_far, steps, episode_start[..., None], gamma=1)

    def with_finished() -> RecentEpisodes:
        episodes = xp.concat([sums, success[..., None]], axis=2)
        return recent.add(episodes.reshape(-1, 3), (done & ~diverged).ravel())

    returns, lengths = xp.where(done[-1], 0, sums[-1].T)
    return when(done.any(), with_finished, recent), returns, lengths


@anywhere
def _summary(recent: RecentEpisodes) -> Array:
    """Give the mean of each column's known values, and then the number of finished episodes."""
    xp = namespace(recent)
    is_known = xp.isfinite(recent.table)
    known = is_known.sum(0)
    means = xp.where(is_known, recent.table, 0).sum(0) / xp.where(known, known, np.nan)
    return xp.append(means, recent.finished)


@anywhere
def _is_zero(lengths: Array) -> Array:
    return lengths == 0
