"""Describes what a trial trains: its settings, environment, observations and head. See `configure/trial.py`."""

from collections.abc import Mapping
from dataclasses import dataclass

from longrein_base.errors import InputError
from longrein_policy.heads import Head
from longrein_policy.policy import Policy
from longrein_training.envs.interface import EnvSpec
from longrein_training.obs.spec import ObsSpec
from longrein_training.settings.schema import Settings


@dataclass(frozen=True)
class TrialSpec:
    settings: Settings
    env: EnvSpec
    obs: ObsSpec
    head: Head
    sources: Mapping[str, Policy]  # The policies that settings name, by key.

    @property
    def init_policy(self) -> Policy | None:
        """Give the policy whose layers and normaliser the actor starts with."""
        return self.sources.get("init_from")

    @property
    def transition_width(self) -> int:
        """Count the float32 values of a transition: two observations, the action, the reward and `terminated`."""
        return 2 * self.obs.layout.width + self.head.width + 2

    def check_actions_of(self, key: str) -> None:
        """Refuse the policy that the setting `key` names if it gives other actions than the environment takes."""
        theirs, ours = self.sources[key].head, self.head
        if (theirs.kind, theirs.width) != (ours.kind, ours.width):
            raise InputError(
                f"The policy of {key!r} gives {theirs.kind} actions from {theirs.width} outputs, and "
                f"{self.settings.env} needs {ours.kind} actions from {ours.width}."
            )
