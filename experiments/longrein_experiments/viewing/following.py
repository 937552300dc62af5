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
from longrein_experiments.evaluation.loading import trial_of
from longrein_experiments.runs.checkpoints import checkpoint_folders
from longrein_experiments.runs.sources import Source, find_checkpoint, owner_of, source_stamp
from longrein_policy.file import version_of
from longrein_policy.importers.search import candidates_in
from longrein_policy.policy import Policy
from longrein_training.checkpoint import MANIFEST, Checkpoint

POLL_SECONDS = 2


def wait_for_checkpoint(source: Location) -> None:
    """Wait until the source exists and, if it is a run that has just begun, until it has a checkpoint."""
    said = ""
    while reason := _why_not_ready(source):
        if reason != said:
            say(f"{reason} Waiting.")
        said = reason
        time.sleep(POLL_SECONDS)


def _why_not_ready(source: Location) -> str | None:
    if not source.exists():
        return f"{source} does not exist yet."
    try:
        if source.is_dir() and not find_checkpoint(source) and not candidates_in(source):
            return f"{source} holds no checkpoint yet."
    except InputError as error:
        return str(error)
    return None


class Follower:
    def __init__(
        self,
        first: Policy,
        trial: str | None,
        source: Location,
        load: Callable[[], Source],
        env: gymnasium.Env[Any, Any],
    ) -> None:
        self.policy, self.trial, self._source, self._load, self._env = first, trial, source, load, env
        self._stamp, self._problem = "", ""

    def poll(self) -> None:
        """Load the source's policy if it has changed. If that fails in any way, the last good policy stays."""
        try:
            self._check_newest()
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
            self.policy, self.trial = policy, trial_of(loaded)
            say(f"Now showing {f'trial {self.trial} at ' if self.trial else ''}{describe(policy)}.")

    def _check_newest(self) -> None:
        """Refuse a run whose newest checkpoint is damaged. One without a manifest is still being written."""
        good, notes = find_checkpoint(self._source) or (None, [])
        if good and len(notes) > 1 and (owner := owner_of(good)):  # All notes but the last are warnings.
            run, trial = owner
            folders = checkpoint_folders(run.attempts()[trial.name])
            Checkpoint.open(next(folder for folder in folders if (folder / MANIFEST).is_file())).check(quick=True)


def describe(policy: Policy) -> str:
    steps = policy.origin.get("steps")
    return f"step {steps:,}" if isinstance(steps, int) else f"version {version_of(policy)}"
