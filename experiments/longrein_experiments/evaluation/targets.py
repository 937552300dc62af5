"""Describes what a worker evaluates. Workers import this, so it stays apart from the reading of runs."""

from dataclasses import dataclass, field
from typing import Any

import gymnasium

from longrein_experiments.evaluation.conditions import Condition, condition_text
from longrein_policy.policy import Policy
from longrein_training.envs.kinds import make_env


@dataclass(frozen=True)
class EvalTarget:
    """One policy in one environment, under one condition."""

    name: str
    policy: Policy  # With the arguments that the environment is made with, secrets included.
    env: str
    physics: str
    max_steps: int | None
    skip_errors: bool = False
    condition: Condition = field(default_factory=dict)  # Without secrets.
    changes: Condition = field(default_factory=dict)  # What differs from the policy's arguments, without secrets.
    trial: str | None = None  # The trial that stored the policy.
    version: str | None = None  # The stored policy's version.
    can_render: bool = False
    setup: str = ""  # Equal setups give equal episodes, unless a file has been edited.

    @property
    def label(self) -> str:
        return f"{self.name} with {condition_text(self.condition)}" if self.condition else self.name

    @property
    def trained_steps(self) -> int | None:
        steps = self.policy.origin.get("steps")
        return steps if isinstance(steps, int) and 0 <= steps < 2**63 else None

    def make_env(self, render_mode: str | None = None) -> gymnasium.Env[Any, Any]:
        return make_env(self.env, self.policy.env_kwargs, render_mode, physics=self.physics)
