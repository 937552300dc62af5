"""Wraps an environment for RLlib's modules: it gives flat observations, and takes the network's raw outputs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, cast

import gymnasium
import numpy as np
from gymnasium import spaces

from longrein_base.arrays import Array
from longrein_policy.heads import ChoiceHead
from longrein_training.envs.guarded import Guarded, generator_state
from longrein_training.envs.interface import EnvSpec
from longrein_training.envs.loading import Env
from longrein_training.envs.mujoco.single import TaskEnv
from longrein_training.envs.own_state import OwnState, twin_of
from longrein_training.health.rule import STEPPING, DivergedEpisode
from longrein_training.metrics import MetricLog, Totals, episode_success, totals_of
from longrein_training.trial_spec import TrialSpec
from longrein_training.user_code import user_code

DIVERGED, SLOT = "diverged", "slot"  # In a step's `info`: that it holds nothing to learn from, and its environment.


def module_spaces(trial: TrialSpec) -> tuple[spaces.Box, spaces.Space[Any]]:
    observations, head = spaces.Box(-np.inf, np.inf, (trial.obs.layout.width,)), trial.head
    if isinstance(head, ChoiceHead):
        categories = list(head.categories)
        return observations, spaces.MultiDiscrete(categories) if categories[1:] else spaces.Discrete(categories[0])
    return observations, spaces.Box(-1, 1, (head.width,))


@dataclass
class Tally:
    """Holds one environment's statistics since the last `drain`."""

    finished: list[tuple[float, int, float]] = field(default_factory=list)  # Return, length and success.
    endings: list[DivergedEpisode | None] = field(default_factory=list)  # For each episode, how it diverged or None.
    metrics: Totals = field(default_factory=dict)
    state: dict[str, Array] = field(default_factory=dict)  # The environment's own state.


class FlatEnv(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Gives RLlib flat observations, and keeps the statistics that span rollouts until `drain` takes them."""

    def __init__(
        self,
        make: Callable[[], Env],
        spec: EnvSpec,
        actions: spaces.Space[Any],
        skip_errors: bool,
        _: Any,
    ) -> None:
        super().__init__(make())
        if isinstance(self.env, TaskEnv):
            self.env.mark_as_training()
        self._make, self._own = make, OwnState(self.env)
        self.observation_space = spaces.Box(-np.inf, np.inf, (sum(group.width for group in spec.inputs),))
        self.action_space = actions
        self._guarded, self._head = Guarded(self.env, spec.inputs, skip_errors), spec.head
        self._tally, self._metrics, self.slot = Tally(), MetricLog(), 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Array, dict[str, Any]]:
        with user_code(STEPPING):
            self._start = generator_state(self.env) if seed is None else {}  # RLlib seeds only the first episode.
            return self._guarded.reset(seed), {}

    def step(self, action: Any) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        head, guarded = self._head, self._guarded  # The head rescales, since SAC's module has applied the tanh already.
        action = head.action(np.ravel(action)) if isinstance(head, ChoiceHead) else head(action)
        with user_code(STEPPING):
            obs, reward, terminated, done, info = guarded.step(action)
            self._metrics.add_info(info)
        if guarded.diverged:
            self._tally.endings.append(replace(guarded.diverged, state=self._start))
            return obs, reward, False, True, {DIVERGED: True, SLOT: self.slot}
        if done:
            self._tally.finished.append((guarded.total_reward, guarded.length, episode_success(info)))
            self._tally.endings.append(None)
        return obs, reward, terminated, done and not terminated, {SLOT: self.slot}

    def drain(self) -> Tally:
        tally, self._tally = self._tally, Tally()
        state = self.env.save() if isinstance(self.env, TaskEnv) else {"own": self._own.save()}
        return replace(tally, metrics=totals_of(self._metrics.take()), state=state)

    def restore(self, states: Mapping[int, Mapping[str, Array]]) -> None:
        """Take this slot's state from an earlier tally, before a reset."""
        if not (saved := states.get(self.slot)):
            return
        if isinstance(self.env, TaskEnv):
            self.env.restore(saved, twin_of(lambda: cast(TaskEnv, self._make()).task))
        else:
            self._own.restore(saved["own"], twin_of(self._make))
