"""Any deterministic Gymnasium environment, saved without pickle: its episode's seed and the actions since."""

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np

from longrein_policy.layers import Array
from longrein_training.envs.spaces import inputs_of
from longrein_training.streams import Stream, stream

MAX_REPLAY_STEPS = 20_000


class Replayable(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Gives features for observations, and seeds each episode from (trial seed, slot, episode number)."""

    def __init__(self, env: gymnasium.Env[Any, Any], seed: int, slot: int) -> None:
        super().__init__(env)
        self._inputs, self._seed, self._slot = inputs_of(env.observation_space), seed, slot
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (sum(spec.width for spec in self._inputs),))
        self._episode = -1

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Array, dict[str, Any]]:
        self._episode += 1
        self._actions, self._age, self._return = bytearray(), 0, 0.0
        seed = int(stream(self._seed, Stream.RESETS, self._slot, self._episode).integers(2**31))
        self._features = self._encode(self.env.reset(seed=seed)[0])
        return self._features, {}

    def step(self, action: Any) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        self._age += 1
        if self._age <= MAX_REPLAY_STEPS:
            self._actions += action.tobytes()
        observation, reward, terminated, truncated, _ = self.env.step(action.copy())
        reward = float(reward if isinstance(reward, float) else np.asarray(reward).item())
        self._features = self._encode(observation)
        self._return += reward
        return self._features, reward, terminated, truncated, {}

    def save(self) -> dict[str, Array]:
        return {
            "counts": np.array([self._episode, self._age]),
            "actions": np.frombuffer(bytes(self._actions), self.action_space.dtype),
            "outcome": self._outcome(),
        }

    def restore(self, by_slot: Mapping[int, Mapping[str, Array]]) -> Array | None:
        """Replay the episode. If it cannot be, or turns out differently, give the first features of a new one."""
        saved = by_slot[self._slot]
        episode, age = saved["counts"].tolist()
        self._episode = episode - 1
        self.reset()
        if age <= MAX_REPLAY_STEPS:
            actions = saved["actions"].reshape(age, *self.action_space.shape or ())
            ended_early = any(any(self.step(action)[2:4]) for action in actions)
            if not ended_early and np.array_equal(self._outcome(), saved["outcome"]):
                return None
        return self.reset()[0]

    def _encode(self, observation: Any) -> Array:
        """A new array. NaN passes, so that the Monitor can say where it came from."""
        return np.concatenate([spec.encode(spec.pick(observation)) for spec in self._inputs], -1)

    def _outcome(self) -> Array:
        return np.append(self._features, self._return)
