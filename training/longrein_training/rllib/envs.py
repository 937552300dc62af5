"""An environment as RLlib's modules see it: flat features in, and the network's own outputs as actions."""

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from longrein_policy.heads import ChoiceHead
from longrein_policy.layers import Array
from longrein_training.envs.interface import EnvSpec
from longrein_training.envs.loading import make_env
from longrein_training.envs.monitor import refuse_nan
from longrein_training.envs.user_code import user_code
from longrein_training.plan import Plan


def module_spaces(plan: Plan) -> tuple[spaces.Box, spaces.Space[Any]]:
    observations, head = spaces.Box(-np.inf, np.inf, (plan.spec.width,)), plan.head
    if isinstance(head, ChoiceHead):
        categories = list(head.categories)
        return observations, spaces.MultiDiscrete(categories) if categories[1:] else spaces.Discrete(categories[0])
    return observations, spaces.Box(-1, 1, (head.width,))


class FeatureEnv(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Also keeps the statistics that span rollouts, until `drain` takes them."""

    def __init__(
        self, env: str, kwargs: Mapping[str, Any], spec: EnvSpec, actions: spaces.Space[Any], gamma: float, _: Any
    ) -> None:
        super().__init__(make_env(env, kwargs))
        self.observation_space, self.action_space = spaces.Box(-np.inf, np.inf, (spec.width,)), actions
        self._spec, self._gamma = spec, gamma
        self._finished: list[tuple[float, int]] = []
        self._discounted_returns: list[float] = []

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Array, dict[str, Any]]:
        self._return, self._discounted, self._length = 0.0, 0.0, 0
        with user_code("The environment"):
            return self._features(self.env.reset(seed=seed)[0]), {}

    def step(self, action: Any) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        head = self._spec.head  # It rescales, since SAC's module has applied the tanh already.
        action = head.action(np.ravel(action)) if isinstance(head, ChoiceHead) else head(action)
        with user_code("The environment"):
            observation, reward, terminated, truncated, _ = self.env.step(action)
            self._length += 1
            features, reward = self._features(observation), float(np.asarray(reward).item())
        refuse_nan(np.array([reward]), self._spec, f"step {self._length} of an episode", named=False)
        self._return, self._discounted = self._return + reward, self._gamma * self._discounted + reward
        self._discounted_returns.append(self._discounted)
        if terminated or truncated:
            self._finished.append((self._return, self._length))
        return features, reward, bool(terminated), bool(truncated and not terminated), {}

    def drain(self) -> tuple[list[tuple[float, int]], list[float]]:
        """Each finished episode's return and length, and the discounted return at each step."""
        drained, self._finished, self._discounted_returns = (self._finished, self._discounted_returns), [], []
        return drained

    def _features(self, observation: Any) -> Array:
        features = np.concatenate([one.encode(one.pick(observation)) for one in self._spec.inputs], dtype=np.float32)
        refuse_nan(features[None], self._spec, f"step {self._length} of an episode", named=False)
        return features
