"""Collecting a rollout that an algorithm can learn from as it is."""

from functools import partial
from typing import Any, NamedTuple, cast

import jax
import numpy as np

from longrein_base.arrays import Array
from longrein_policy.heads import BoxHead
from longrein_policy.layers import Layer
from longrein_training.envs.interface import PreparedEnv, RawRollout
from longrein_training.health.blow_ups import BlowUps, Verdict
from longrein_training.nn.models import Actor, Memory
from longrein_training.nn.modules import Params
from longrein_training.nn.policy_layers import refresh_policy_layers, to_policy_layers
from longrein_training.obs.normalizer import ObsNormalizer
from longrein_training.obs.view import Observations
from longrein_training.rollout.acting import Acting, HostActing
from longrein_training.rollout.device_acting import DeviceActing
from longrein_training.rollout.sampler import Sampler
from longrein_training.rollout.workers import Workers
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
    earlier_params: Params | None = None  # The actor's that acted, if it has been updated since.

    @property
    def next_obs(self) -> Observations:
        """Give what each action led to, also where the episode ended."""
        return self.obs._replace(rows=self.next_rows)

    @property
    def episode_start(self) -> Any:
        return self.actor_memory.episode_start


class Plan(NamedTuple):
    """What a rollout is collected with."""

    params: Params
    obs_stats: Array
    noise: Array  # [time, env, size]


class Collector:
    def __init__(self, trial: TrialSpec, source: PreparedEnv, workers: Workers, actor: Actor[Any]) -> None:
        self._layout, self._settings, self._actor = trial.obs.layout, trial.settings, actor
        self.normalizer = ObsNormalizer(trial.obs, trial.settings, trial.init_policy)
        self.blow_ups = BlowUps(trial.settings.num_envs, can_wait=trial.settings.algorithm.buffer_size > 0)
        self._on_device = trial.env.on_device
        acting: Acting = HostActing(actor.view, trial.head, actor.distribution.sample)
        if self._on_device:
            acting = DeviceActing(actor, cast(BoxHead, trial.head))
        self.sampler = Sampler(trial, source, workers, acting, actor.network.state_size)
        self.next_plan: Plan | None = None  # With `overlap`.
        self._layers: tuple[Layer, ...] = ()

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
        plan, first_hidden_state = Plan(params, self.normalizer.stats, noise), self.sampler.hidden_state
        if self._settings.overlap:
            raw, earlier_params = self._exchange(plan)
        else:
            self.start(plan)
            raw, earlier_params = self.sampler.finish(), None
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
            earlier_params=earlier_params,
        )

    def _exchange(self, plan: Plan) -> tuple[RawRollout[Array], Params]:
        """Give the rollout of the last call's plan, with the parameters that acted, and start one by this plan."""
        plan = plan._replace(params=jax.tree.map(np.array, plan.params))  # The update reuses their memory.
        earlier = self.next_plan or plan._replace(noise=np.roll(plan.noise[::-1], 1, axis=1))
        if not self.sampler.has_started:
            self.start(earlier)
        raw, self.next_plan = self.sampler.finish(), plan
        if self.steps < self._settings.steps:
            self.start(plan)
        return raw, earlier.params

    def start(self, plan: Plan) -> None:
        """Have the shards begin a rollout."""
        if self._on_device:
            self.sampler.start((plan.params, plan.obs_stats), plan.noise)
            return
        self._layers = self._layers or to_policy_layers(self._actor.network, plan.params)
        refresh_policy_layers(self._layers, plan.params)
        self.sampler.start((self._layers, self._actor.view.normalizer(plan.obs_stats)), plan.noise)
