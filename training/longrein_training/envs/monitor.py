"""The edge between environments and learner: it stops NaN, and keeps the episode statistics."""

from collections.abc import Mapping
from typing import Any, NamedTuple, cast

import numpy as np

from longrein_policy.errors import LongreinError
from longrein_policy.layers import Array
from longrein_training.envs.interface import Act, DeviceEnvs, Envs, EnvSpec, HostEnvs, Rollout, Step
from longrein_training.envs.user_code import user_code
from longrein_training.state import Branch, flatten, unflatten

RECENT_EPISODES = 32


def episode_statistics(recent: Array, episodes: int) -> dict[str, float]:
    return_mean, length_mean = recent[-episodes:].mean(0) if episodes else (np.nan, np.nan)
    return {"return_mean": return_mean, "length_mean": length_mean, "episodes": episodes}


def refuse_nan(values: Array, spec: EnvSpec, when: str, *, named: bool = True) -> None:
    """`values` are rewards [env] or features [env, width]. With `named`, the rows are all the environments."""
    if np.isfinite(values).all():
        return
    position = tuple(np.argwhere(~np.isfinite(values))[0])
    fields = [f"{one.name}[{index}]" for one in spec.inputs for index in range(one.width)]
    field = fields[position[1]] if values.ndim == 2 else "the reward"
    which = f"Environment {position[0]} of {len(values)} (counted from 0)" if named else "An environment"
    raise LongreinError(
        f"{which} gave {values[position]} in {field} at {when}. "
        "Nothing was learnt from it, and the checkpoints are unharmed."
    )


class Episodes(NamedTuple):
    features: Array  # [env, width] to act on next.
    returns: Array  # [env] of the episodes under way.
    lengths: Array  # [env]
    recent: Array  # [episode, (return, length)], newest last. NaN until filled.
    counts: Array  # Steps of each environment, and finished episodes.


class Monitor:
    def __init__(self, envs: Envs, spec: EnvSpec) -> None:
        self.envs, self.spec, self.on_device = envs, spec, hasattr(envs, "unroll")
        with user_code("The environment"):
            features = envs.reset()
        self.count = count = len(features)
        recent = np.full((max(RECENT_EPISODES, count), 2), np.nan)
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
        with user_code("The environment"):
            step = cast(HostEnvs, self.envs).step(actions)
        self._state.counts[0] += 1
        self._refuse_nan(step.reached)
        if self._record(step.reward, step.ended):
            self._refuse_nan(step.features)
        self._state.features[:] = step.features
        return step

    def unroll(self, act: Act, given: Any, memory: Array, noises: Array) -> tuple[Rollout, Array]:
        with user_code("The environment"):
            rollout, memory, features = cast(DeviceEnvs, self.envs).unroll(act, given, memory, noises)
        sums = np.asarray(rollout.features.sum((1, 2)) + rollout.reached.sum((1, 2)))  # Only these leave the device.
        for time, is_finite in enumerate(np.isfinite(sums)):
            self._state.counts[0] += 1
            for wide in () if is_finite else (rollout.features, rollout.reached):
                self._refuse_nan(np.asarray(wide[time]))
            self._record(rollout.reward[time], rollout.ended[time])
        self._state.features[:] = features
        return rollout, memory

    def statistics(self) -> dict[str, float]:
        return episode_statistics(self._state.recent, int(self._state.counts[1]))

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

    def _record(self, reward: Array, ended: Array) -> bool:
        """Gives whether an episode ended."""
        _, returns, lengths, recent, counts = self._state
        self._refuse_nan(reward)
        returns += reward
        lengths += 1
        if not ended.any():
            return False
        finished = np.column_stack([returns[ended], lengths[ended]])
        recent[:] = np.concatenate([recent[len(finished) :], finished])
        counts[1] += len(finished)
        returns[ended] = lengths[ended] = 0
        return True

    def _refuse_nan(self, values: Array) -> None:
        if not np.isfinite(values).all():
            refuse_nan(values, self.spec, f"its step {self._state.counts[0]}")
