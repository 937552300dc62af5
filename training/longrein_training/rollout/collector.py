"""Collecting a rollout that an algorithm can learn from as it is."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, cast

import jax
import numpy as np

from longrein_base.arrays import Array
from longrein_policy.heads import BoxHead
from longrein_policy.layers import Layer
from longrein_training.anywhere import anywhere, is_on_device
from longrein_training.devices import Devices
from longrein_training.envs.interface import PreparedEnv, RawRollout
from longrein_training.health.blow_ups import BlowUps, Peaks, Verdict, judge
from longrein_training.nn.models import Actor, Memory
from longrein_training.nn.modules import Params
from longrein_training.nn.policy_layers import refresh_policy_layers, to_policy_layers
from longrein_training.obs.frames import Frames
from longrein_training.obs.normalizer import ObsNormalizer
from longrein_training.obs.statistics import RunningMeanStd
from longrein_training.obs.view import Observations
from longrein_training.rollout.acting import Acting, HostActing
from longrein_training.rollout.device_acting import DeviceActing
from longrein_training.rollout.draws import DeviceGenerator, Generator
from longrein_training.rollout.sampler import Sampler
from longrein_training.rollout.workers import Workers
from longrein_training.trial_spec import TrialSpec


class Rollout(NamedTuple):
    """The steps of one iteration. Each array is [time, env, ...], on the host or on the device."""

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

    def with_outcomes_on_host(self) -> "Rollout":
        """Fetch the rewards and flags, for an algorithm that handles them in NumPy. The wide arrays stay."""
        if not is_on_device(self.reward):
            return self
        names = ("actor_memory", "reward", "terminated", "done", "weight", "verdict")
        return self._replace(**jax.device_get({name: getattr(self, name) for name in names}))


class Plan(NamedTuple):
    """What a rollout is collected with."""

    params: Params
    obs_stats: Array
    noise: Array  # [time, env, size]


class Collector:
    """Collects rollouts. Those of an MJX task stay on the device, unless they come from several shards."""

    def __init__(self, trial: TrialSpec, source: PreparedEnv, workers: Workers, actor: Actor[Any]) -> None:
        self._layout, self._settings, self._devices = trial.obs.layout, trial.settings, Devices(trial.settings)
        self.normalizer = ObsNormalizer(trial.obs, trial.settings, trial.init_policy)
        self.blow_ups = BlowUps(trial.settings.num_envs, can_wait=trial.settings.algorithm.buffer_size > 0)
        acting, self._weights_of = _acting(trial, actor, self._devices)
        self.sampler = Sampler(trial, source, workers, acting, actor.network.state_size)
        self.next_plan: Plan | None = None  # With `overlap`.
        self._stays_on_device = trial.env.on_device and trial.settings.shards == 1
        self._reviewed = anywhere(self._review)

    @property
    def steps(self) -> int:
        """Count the steps so far, of all environments together."""
        return self.sampler.episodes.steps

    @property
    def shape(self) -> tuple[int, int]:
        """Give a rollout's [time, env]."""
        return self._settings.algorithm.rollout, self._settings.num_envs

    def generator(self, rng: np.random.Generator) -> Generator:
        """Give a generator that follows from `rng`, and draws where the rollouts lie."""
        return DeviceGenerator(rng, self._devices) if self._stays_on_device else rng

    def collect(self, params: Params, noise: Array) -> Rollout:
        """Act with the actor's `params` and the exploration `noise` [time, env, size]."""
        plan, first_hidden_state = Plan(params, self.normalizer.stats, noise), self.sampler.hidden_state
        if self._settings.overlap:
            raw, earlier_params = self._exchange(plan)
        else:
            self.start(plan)
            raw, earlier_params = self.sampler.finish(), None
        frames = self.sampler.frame_store.frames
        self.blow_ups.peaks, self.normalizer.rms, next_rows, reward, weight, verdict = self._reviewed(
            raw, frames, self.blow_ups.peaks, self.normalizer.rms
        )
        return Rollout(
            obs=Observations(raw.obs, self.normalizer.stats, frames),
            next_rows=next_rows,
            actor_memory=Memory(first_hidden_state, raw.episode_start),
            dist_params=raw.dist_params,
            raw_action=raw.raw_action,
            reward=reward,
            terminated=raw.terminated,
            done=raw.done,
            weight=weight,
            verdict=verdict,
            earlier_params=earlier_params,
        )

    def _review(
        self, raw: RawRollout[Array], frames: Frames, peaks: Peaks, rms: RunningMeanStd
    ) -> tuple[Peaks, RunningMeanStd, Array, Array, Array, Verdict]:
        """Judge a rollout's rewards, and take its healthy steps into the statistics."""
        next_rows = self._layout.next_rows(raw.obs, raw.next_obs)
        is_wild = partial(self.normalizer.is_wild, rms, next_rows)
        peaks, reward, verdict = judge(peaks, raw.reward, raw.done, raw.diverged, self.blow_ups.can_wait, is_wild)
        rms = self.normalizer.updated(rms, raw.obs, verdict.is_suspect, verdict.is_void, frames)
        return peaks, rms, next_rows, reward, (~verdict.is_void).astype(np.float32), verdict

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
        self.sampler.start(self._weights_of(plan), plan.noise)


def _acting(trial: TrialSpec, actor: Actor[Any], devices: Devices) -> tuple[Acting, Callable[[Plan], Any]]:
    """Choose how the shards act. Also give the function that turns a plan into the weights that they take."""
    if trial.env.on_device:
        acting = DeviceActing(actor, cast(BoxHead, trial.head))
        if trial.settings.shards > 1:  # They act on CPUs.
            return acting, lambda plan: jax.device_get((plan.params, plan.obs_stats))
        return acting, lambda plan: (plan.params, devices.split(plan.obs_stats, None))
    layers: list[Layer] = []

    def host_weights(plan: Plan) -> Any:
        layers[:] = layers or to_policy_layers(actor.network, plan.params)
        refresh_policy_layers(layers, plan.params)
        return layers, actor.view.normalizer(plan.obs_stats)

    return HostActing(actor.view, trial.head, actor.distribution.sample), host_weights
