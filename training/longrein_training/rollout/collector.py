"""Collecting a rollout with an actor: in NumPy for environments on the host, and compiled for those on the device."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from longrein_base.arrays import Array
from longrein_policy.heads import BoxHead
from longrein_policy.layers import Layer, run_layers
from longrein_training.envs.interface import Acted, ActorState, Rollout
from longrein_training.nn.modules import Network, Params
from longrein_training.nn.normalizers import ObsNormalizer, RunningMeanStd
from longrein_training.nn.policy_layers import refresh_policy_layers, to_policy_layers
from longrein_training.rollout.monitor import Monitor
from longrein_training.trial_spec import TrialSpec

Sample = Callable[[Any, Any], Any]  # (dist_params, noise) -> raw_action, for arrays of NumPy and of JAX.


class Collector:
    def __init__(
        self, trial: TrialSpec, envs: Monitor, obs_normalizer: ObsNormalizer, actor: Network, sample: Sample
    ) -> None:
        self._envs, self._obs_normalizer, self._actor, self._sample = envs, obs_normalizer, actor, sample
        self._head, self._columns, self._layout = trial.head, trial.actor_columns, trial.layout
        self._layers: tuple[Layer, ...] = ()

    def collect(
        self, params: Params, obs_rms: RunningMeanStd, hidden_state: Array, noise: Array
    ) -> tuple[Rollout[Array], Array]:
        """Take a step for each row of `noise` [time, env, size]. Also give the actor's hidden state after the last."""
        if self._envs.on_device:
            act_params = params, self._obs_normalizer.stats(obs_rms)
            rollout, hidden_state = self._envs.unroll(self._act_on_device, act_params, hidden_state, noise)
        else:
            rollout, hidden_state = self._collect_on_host(params, obs_rms, hidden_state, noise)
        if self._layout.history > 1:
            parts = [rollout.next_obs, self._layout.next_past(rollout.obs)]
            rollout = rollout._replace(next_obs=rollout.obs.__array_namespace__().concat(parts, axis=-1))
        return self._envs.judge(rollout), hidden_state

    def _collect_on_host(
        self, params: Params, obs_rms: RunningMeanStd, hidden_state: Array, noise: Array
    ) -> tuple[Rollout[Array], Array]:
        """A small network costs less in NumPy than a call into JAX does."""
        layers = self._layers = self._layers or to_policy_layers(self._actor, params)
        refresh_policy_layers(layers, params)
        normalize = self._obs_normalizer.for_policy(obs_rms, self._columns)
        rows, images, diverged = [], self._envs.images, np.zeros(noise.shape[:2], bool)
        for time, step_noise in enumerate(noise):
            obs, episode_start = self._envs.obs.copy(), self._envs.episode_start
            if self._layout.history > 1:
                obs = self._layout.row(obs, self._envs.past_frames, episode_start)
                self._envs.past_frames = self._layout.next_past(obs)
            if hidden_state.size:
                hidden_state = hidden_state * ~episode_start[:, None]
            features = obs.take(self._columns, 1)
            if images:
                features = self._layout.with_pixels(features, self._columns, images.pixels)
            dist_params, hidden_state = run_layers(layers, normalize(features), hidden_state)
            raw_action = self._sample(dist_params, step_noise)
            step = self._envs.step(self._head(raw_action))
            rows.append(
                (obs, episode_start, dist_params, raw_action, step.next_obs, step.reward, step.terminated, step.done)
            )
            if step.diverged:
                diverged[time, list(step.diverged)] = True
        return Rollout._make([*map(np.array, zip(*rows, strict=True)), diverged]), hidden_state

    def _act_on_device(
        self,
        act_params: tuple[Params, jax.Array],
        frame: jax.Array,
        actor_state: ActorState,
        episode_start: jax.Array,
        noise: jax.Array,
    ) -> Acted:
        assert isinstance(self._head, BoxHead)  # An MJX task takes actions in -1..1.
        (params, obs_stats), (hidden_state, past_frames) = act_params, actor_state
        obs = self._layout.row(frame, past_frames, episode_start)
        norm_obs = self._obs_normalizer.normalize(obs, obs_stats)[:, self._columns]
        outputs = self._actor.apply({"params": params}, norm_obs[None], hidden_state, episode_start[None])
        (dist_params,), (hidden_state,) = outputs
        raw_action = self._sample(dist_params, noise)
        action = jnp.tanh(raw_action) if self._head.squash == "tanh" else raw_action.clip(-1, 1)
        return Acted(obs, dist_params, raw_action, action, (hidden_state, self._layout.next_past(obs)))
