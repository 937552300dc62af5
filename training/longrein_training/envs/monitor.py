"""The edge between environments and learner: it stops NaN, and keeps the episode statistics."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from longrein_policy.errors import LongreinError
from longrein_policy.layers import Array
from longrein_training.envs.interface import Envs, EnvSpec, Step
from longrein_training.envs.user_code import user_code
from longrein_training.state import Branch, flatten, unflatten

_RECENT_EPISODES = 32


class Episodes(NamedTuple):
    features: Array  # [env, width] to act on next.
    returns: Array  # [env] of the episodes under way.
    lengths: Array  # [env]
    recent: Array  # [episode, (return, length)], newest last. NaN until filled.
    counts: Array  # Steps of each environment, and finished episodes.


class Monitor:
    def __init__(self, envs: Envs, spec: EnvSpec) -> None:
        self.envs, self.spec = envs, spec
        with user_code("The environment"):
            features = envs.reset()
        self.count = count = len(features)
        recent = np.full((max(_RECENT_EPISODES, count), 2), np.nan)
        self._state = Episodes(features.copy(), np.zeros(count), np.zeros(count), recent, np.zeros(2, np.int64))
        self._refuse_nan(features)

    @property
    def features(self) -> Array:
        return self._state.features

    @property
    def starts(self) -> Array:
        """[env] of bool: whether the next action is an episode's first."""
        return self._state.lengths == 0

    @property
    def steps(self) -> int:
        return int(self._state.counts[0]) * self.count

    def step(self, actions: Array) -> Step:
        features, returns, lengths, recent, counts = self._state
        with user_code("The environment"):
            step = self.envs.step(actions)
        counts[0] += 1
        self._refuse_nan(step.reached)
        self._refuse_nan(step.reward)
        features[:] = step.features
        returns += step.reward
        lengths += 1
        if step.ended.any():
            self._refuse_nan(step.features)
            finished = np.column_stack([returns[step.ended], lengths[step.ended]])
            recent[:] = np.concatenate([recent[len(finished) :], finished])
            counts[1] += len(finished)
            returns[step.ended] = lengths[step.ended] = 0
        return step

    def statistics(self) -> dict[str, float]:
        episodes = int(self._state.counts[1])
        return_mean, length_mean = self._state.recent[-episodes:].mean(0) if episodes else (np.nan, np.nan)
        return {"return_mean": return_mean, "length_mean": length_mean, "episodes": episodes}

    def save(self) -> dict[str, Array]:
        return flatten({"episodes": self._state, "envs": self.envs.save()})

    def restore(self, saved: Mapping[str, Array]) -> int:
        """Gives the number of environments that had to start a new episode."""
        self._state = state = unflatten(self._state, saved, "episodes/")
        with user_code("The environment"):
            restarted = self.envs.restore(Branch(saved, "envs"))
        for slot, features in restarted.items():
            state.features[slot], state.returns[slot], state.lengths[slot] = features, 0, 0
        return len(restarted)

    def _refuse_nan(self, values: Array) -> None:
        if np.isfinite(values).all():
            return
        position = tuple(np.argwhere(~np.isfinite(values))[0])
        fields = [f"{spec.name}[{index}]" for spec in self.spec.inputs for index in range(spec.width)]
        field = fields[position[1]] if values.ndim == 2 else "the reward"
        raise LongreinError(
            f"Environment {position[0]} of {self.count} (counted from 0) gave {values[position]} in {field} "
            f"at its step {self._state.counts[0]}. Nothing was learnt from it, and the checkpoints are unharmed."
        )
