"""A shard's rollout as it travels to the learner, which joins those of all shards.

A row repeats the steps before it, and its newest step is the last one's next observation. So only the next observations
travel, with the first of each new episode, and the learner lays the rows out again.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from longrein_base.arrays import Array
from longrein_training.envs.interface import Envs, RawRollout
from longrein_training.obs.layout import Layout
from longrein_training.rollout.acting import Acting, Collected, Position


@dataclass(frozen=True)
class Packing:
    """Acts, and packs the result: `obs` has only the first time, and `rows` are the new episodes' first steps."""

    acting: Acting
    step_width: int

    def __call__(self, envs: Envs, weights: Any, start: Position, noise: Array) -> Collected:
        collected = self.acting(envs, weights, start, noise)
        rollout, newest = RawRollout._make(map(np.asarray, collected.rollout)), slice(self.step_width)
        before_the_end = rollout.obs[1:, :, newest][rollout.done[:-1]]
        at_the_end = np.asarray(collected.rows)[rollout.done[-1], newest]
        first_steps = np.concatenate([before_the_end, at_the_end])
        on_host: dict[str, Any] = {name: np.asarray(getattr(collected, name)) for name in ("hidden_state", "success")}
        return collected._replace(rollout=rollout._replace(obs=rollout.obs[:1]), rows=first_steps, **on_host)


def joined(parts: Sequence[Collected], slots: Sequence[range], layout: Layout) -> Collected:
    """Join the packed rollouts of shards that have these slots, but for their frames."""
    rollouts, first_steps, hidden_states, successes, diverged, _ = zip(*parts, strict=True)
    rollout = RawRollout._make(np.concatenate(arrays, 1) for arrays in zip(*rollouts, strict=True))
    rows = np.empty((len(rollout.done) + 1, *rollout.obs.shape[1:]), rollout.obs.dtype)
    rows[0], newest = rollout.obs[0], rows[1:, :, : layout.step_width]
    newest[...] = rollout.next_obs
    for own, part, steps in zip(slots, rollouts, first_steps, strict=True):
        newest[:, own.start : own.stop][part.done] = steps
    layout.fill_history(rows, rollout.done)
    diverged_by_slot = [
        {own[env]: episode for own, episodes in zip(slots, step, strict=True) for env, episode in episodes.items()}
        for step in zip(*diverged, strict=True)
    ]
    hidden_state, success = np.concatenate(hidden_states), np.concatenate(successes, 1)
    return Collected(rollout._replace(obs=rows[:-1]), rows[-1], hidden_state, success, diverged_by_slot, {})
