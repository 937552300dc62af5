"""Follows a source for `--watch`, and keeps its newest policy that fits the environment."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import gymnasium

from longrein_base.errors import InputError
from longrein_base.storage import Location
from longrein_experiments.console import say
from longrein_experiments.evaluation.episodes import check_fit
from longrein_experiments.runs.records import Run
from longrein_experiments.runs.sources import Source, source_stamp
from longrein_policy.file import version_of
from longrein_policy.policy import Policy

POLL_SECONDS = 2


def wait_for_checkpoint(source: Location) -> None:
    """Wait until a run that has just begun has its first checkpoint."""
    has_said = False
    while Run.is_at(source):
        try:
            source_stamp(source)
            return
        except InputError as error:
            if not has_said:
                say(f"{error} Waiting for one.")
            has_said = True
            time.sleep(POLL_SECONDS)


class Follower:
    def __init__(self, first: Policy, source: Location, load: Callable[[], Source], env: gymnasium.Env[Any, Any]):
        self.policy, self._source, self._load, self._env = first, source, load, env
        self._stamp, self._problem = "", ""

    def poll(self) -> None:
        """Load the source's policy if it has changed. If that fails in any way, the last good policy stays."""
        try:
            stamp = source_stamp(self._source)  # Taken first, so a write during the load is seen next time.
            if stamp == self._stamp:
                return
            loaded = self._load()
            policy = replace(loaded.policy, env=self.policy.env, env_kwargs=self.policy.env_kwargs)
            check_fit(policy, self._env)
        except Exception as error:
            if str(error) != self._problem:
                say(f"Warning: keeping the last policy. {error}")
            self._problem = str(error)
            return
        self._stamp, self._problem = stamp, ""
        if version_of(policy) != version_of(self.policy):
            self.policy = policy
            say(f"Now showing {describe(policy)}.")


def describe(policy: Policy) -> str:
    steps = policy.origin.get("steps")
    return f"step {steps:,}" if isinstance(steps, int) else f"version {version_of(policy)}"
