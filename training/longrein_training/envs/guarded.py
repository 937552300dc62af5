"""Steps one Gymnasium environment under the health rule, for training on either engine and for evaluation."""

import json
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import gymnasium
import numpy as np

from longrein_base.arrays import Array
from longrein_policy.inputs import Input
from longrein_training.envs.loading import held_by
from longrein_training.health.rule import DivergedEpisode, instability, is_finite, may_skip, not_finite, raised

MAX_KEPT_ACTIONS = 20_000
_FLOAT32 = np.dtype(np.float32)


class Guarded:
    """Flattens observations, and keeps the episode's seed and actions.

    After a reset that went wrong, the observation is zero and the first step diverges.
    """

    def __init__(self, env: gymnasium.Env[Any, Any], inputs: Sequence[Input], skip_errors: bool = False) -> None:
        self.env, self.skip_errors, self._inputs = env, skip_errors, inputs
        self._is_flat = not (inputs[0].path or inputs[0].categories) and len(inputs[0].shape) == 1
        self._shape = (sum(group.width for group in inputs),)
        self._may_have_warned = True  # Whether MuJoCo may have reported an instability in this environment.
        are_vectors = all(len(group.path) == len(group.shape) == 1 and not group.categories for group in inputs)
        self._vector_keys = [group.path[0] for group in inputs] if are_vectors else []
        self._vector_forms = [(group.shape, np.dtype(np.float64)) for group in inputs]
        instability.watch_mujoco()

    def reset(self, seed: int | None) -> Array:
        self.seed, self.actions, self.length, self.total_reward = seed, bytearray(), 0, 0.0
        self.diverged: DivergedEpisode | None = None
        instability.cause = None
        try:
            self.observation = self.env.reset(seed=seed)[0]
        except Exception as error:
            self.bad_start: str | None = self._cause_of(error)
        else:
            self.obs = self._flatten(self.observation)
            self.bad_start = not_finite(self._inputs, self.obs)
        if self.bad_start:
            self.obs = np.zeros(self._shape, np.float32)
        if self._may_have_warned or instability.cause:
            self._rearm_warnings()
        return self.obs

    def step(self, action: Array) -> tuple[Array, float, bool, bool, object]:
        """Return the flat observation, the reward, `terminated`, `done` and `info`, and note any divergence."""
        if self.bad_start:
            return self._diverge(self.bad_start)
        self.length += 1
        if self.length <= MAX_KEPT_ACTIONS:
            self.actions += action.tobytes()
        instability.cause = None
        try:
            self.observation, reward, terminated, truncated, info = self.env.step(action.copy())
        except Exception as error:
            return self._diverge(self._cause_of(error))
        obs = self._flatten(self.observation)
        reward = float(reward if isinstance(reward, float) else np.asarray(reward).item())
        if instability.cause or not (math.isfinite(reward) and is_finite(obs)):
            return self._diverge(instability.cause or not_finite(self._inputs, obs, reward) or "")
        self.obs = obs
        self.total_reward += reward
        return obs, reward, bool(terminated), bool(terminated or truncated), info

    def as_actions(self, data: bytes) -> Array:
        space = self.env.action_space
        return np.frombuffer(data, space.dtype).reshape(-1, *space.shape or ())

    def _diverge(self, cause: str) -> tuple[Array, float, bool, bool, object]:
        self._may_have_warned = True
        self.diverged = DivergedEpisode(cause, self.length, self.as_actions(bytes(self.actions)), self.seed)
        return self.obs, 0.0, False, True, None

    def _cause_of(self, error: Exception) -> str:
        """Describe an error that may end just the episode, and raise any other again."""
        if instability.cause:  # dm_control raises when MuJoCo warns.
            return instability.cause
        if not (self.skip_errors and may_skip(error)):
            raise error
        return raised(error)

    def _flatten(self, observation: Any) -> Array:
        is_ready = self._is_flat and type(observation) is np.ndarray and observation.dtype is _FLOAT32
        if is_ready and observation.shape == self._shape:  # The usual case, which is worth a microsecond.
            return observation.copy()
        if self._vector_keys and type(observation) is dict:  # A task's named vectors, in one conversion.
            parts: list[Any] = [observation.get(key) for key in self._vector_keys]
            if [type(part) is np.ndarray and (part.shape, part.dtype) for part in parts] == self._vector_forms:
                with np.errstate(over="ignore"):
                    return np.concatenate(parts, dtype=np.float32)
        parts = [group.encode(group.pick(observation)) for group in self._inputs]
        return np.concatenate(parts, -1) if len(parts) > 1 else parts[0].copy()

    def _rearm_warnings(self) -> None:
        """Zero MuJoCo's counts of warnings, which not every reset does. MuJoCo warns only while a count is zero."""
        self._may_have_warned = False
        if mujoco := sys.modules.get("mujoco"):
            for data in held_by(self.env.unwrapped, mujoco.MjData).values():
                data.warning.number[:] = 0


def generator_state(env: gymnasium.Env[Any, Any]) -> dict[str, Array]:
    """Save the environment's generator, so that an episode which starts without a seed can be replayed."""
    if not isinstance(env.np_random, np.random.Generator):
        return {}
    state = json.dumps(env.np_random.bit_generator.state, default=np.ndarray.tolist)
    return {"np_random": np.frombuffer(state.encode(), np.uint8)}


def replay(env: gymnasium.Env[Any, Any], episode: DivergedEpisode) -> Iterator[tuple[gymnasium.Env[Any, Any], Any]]:
    """Replay an episode, and yield the environment and its observation after the reset and after each step."""
    state = dict(episode.state)
    if "np_random" in state:
        env.np_random.bit_generator.state = json.loads(state.pop("np_random").tobytes())
    yield env, env.reset(seed=episode.seed, options={"state": state} if state else None)[0]
    for action in episode.actions:
        yield env, env.step(action.copy())[0]
