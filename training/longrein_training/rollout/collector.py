"""Collecting a rollout that an algorithm can learn from as it is."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from longrein_base.arrays import Array
from longrein_training.health.blow_ups import BlowUps, Verdict
from longrein_training.nn.models import Actor, Memory
from longrein_training.nn.modules import Params
from longrein_training.obs.normalizer import ObsNormalizer
from longrein_training.obs.view import Observations
from longrein_training.rollout.acting import DeviceActing, HostActing
from longrein_training.rollout.sampler import Sampler
from longrein_training.trial_spec import TrialSpec


class Rollout(NamedTuple):
    """The steps of one iteration. Each array is [time, env, ...], of NumPy or of JAX."""

    obs: Observations
    next_rows: Any  # Read them as `next_obs`.
    actor_memory: Memory
    dist_params: Any  # The actor's outputs.
    raw_action: Any  # As sampled, before the head maps it into the action space.
    reward: Any
    terminated: Any  # A true end.
    done: Any  # A true end, or a time limit.
    weight: Any  # 1, or 0 for a step that holds nothing to learn from.
    verdict: Verdict  # Which rewards are records, for whatever scales or stores them.

    @property
    def next_obs(self) -> Observations:
        """Give what each action led to, also where the episode ended."""
        return self.obs._replace(rows=self.next_rows)

    @property
    def episode_start(self) -> Any:
        return self.actor_memory.episode_start


class Collector:
    def __init__(self, trial: TrialSpec, sampler: Sampler, actor: Actor[Any]) -> None:
        self.sampler, self._layout, self._settings = sampler, trial.obs.layout, trial.settings
        self.normalizer = ObsNormalizer(trial.obs, trial.settings, trial.init_policy)
        self.hidden_state = actor.initial_hidden_state(trial.settings.num_envs)
        self.blow_ups = BlowUps(trial.settings.num_envs, can_wait=trial.settings.algorithm.buffer_size > 0)
        acting = DeviceActing if trial.env.on_device else HostActing
        self._act = acting(sampler, self.normalizer, actor, trial.head)

    @property
    def steps(self) -> int:
        """Count the steps so far, of all environments together."""
        return self.sampler.episodes.steps

    @property
    def shape(self) -> tuple[int, int]:
        """Give a rollout's [time, env]."""
        return self._settings.algorithm.rollout, self._settings.num_envs

    def collect(self, params: Params, noise: Array) -> Rollout:
        """Act with the actor's `params` and the exploration `noise` [time, env, size]."""
        first_hidden_state = self.hidden_state
        raw, self.hidden_state = self._act(params, first_hidden_state, noise)
        next_rows = self._layout.next_rows(raw.obs, raw.next_obs)
        is_wild = partial(self.normalizer.is_wild, next_rows)
        reward, verdict = self.blow_ups.judge(raw.reward, raw.done, raw.diverged, is_wild=is_wild)
        frames = self.sampler.frame_store.frames

        rows, is_suspect = raw.obs, verdict.is_suspect
        if verdict.is_void.any():  # Such a step may only hold zeros for a bad first observation.
            rows, is_suspect = np.asarray(rows)[~verdict.is_void], is_suspect[~verdict.is_void]
        self.normalizer.update(rows, is_suspect, frames, self._settings.num_envs)

        return Rollout(
            obs=Observations(raw.obs, self.normalizer.stats, frames),
            next_rows=next_rows,
            actor_memory=Memory(first_hidden_state, raw.episode_start),
            dist_params=raw.dist_params,
            raw_action=raw.raw_action,
            reward=reward,
            terminated=raw.terminated,
            done=raw.done,
            weight=(~verdict.is_void).astype(np.float32),
            verdict=verdict,
        )
