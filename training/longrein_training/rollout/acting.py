"""Running an actor for one rollout: in NumPy for environments on the host, and compiled for those on the device.

Each takes a step for every row of `noise` [time, env, size], and also gives the actor's hidden state after the last.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from longrein_base.arrays import Array
from longrein_policy.heads import BoxHead, Head
from longrein_policy.layers import Layer, run_layers
from longrein_training.envs.interface import Acted, ActorState, RawRollout
from longrein_training.nn.models import Actor
from longrein_training.nn.modules import Params
from longrein_training.nn.policy_layers import refresh_policy_layers, to_policy_layers
from longrein_training.obs.normalizer import ObsNormalizer
from longrein_training.obs.view import Observations
from longrein_training.rollout.sampler import Sampler


class HostActing:
    """Acts in NumPy, where a small network costs less than a call into JAX does."""

    def __init__(self, sampler: Sampler, normalizer: ObsNormalizer, actor: Actor[Any], head: Head) -> None:
        self._sampler, self._normalizer, self._actor, self._head = sampler, normalizer, actor, head
        self._layers: tuple[Layer, ...] = ()

    def __call__(self, params: Params, hidden_state: Array, noise: Array) -> tuple[RawRollout[Array], Array]:
        sampler, view, sample = self._sampler, self._actor.view, self._actor.distribution.sample
        layers = self._layers = self._layers or to_policy_layers(self._actor.network, params)
        refresh_policy_layers(layers, params)
        normalize = self._normalizer.for_policy(view)
        steps, diverged = [], np.zeros(noise.shape[:2], bool)
        for time, step_noise in enumerate(noise):
            rows, episode_start = sampler.observe()
            if hidden_state.size:
                hidden_state = hidden_state * ~episode_start[:, None]
            features = normalize(view.raw(rows, sampler.frame_store.frames))
            dist_params, hidden_state = run_layers(layers, features, hidden_state)
            raw_action = sample(dist_params, step_noise)
            step = sampler.step(self._head(raw_action))
            outcome = step.next_obs, step.reward, step.terminated, step.done
            steps.append((rows, episode_start, dist_params, raw_action, *outcome))
            if step.diverged:
                diverged[time, list(step.diverged)] = True
        return RawRollout._make([*map(np.array, zip(*steps, strict=True)), diverged]), hidden_state


class DeviceActing:
    def __init__(self, sampler: Sampler, normalizer: ObsNormalizer, actor: Actor[Any], head: Head) -> None:
        assert isinstance(head, BoxHead)  # An MJX task takes actions in -1..1.
        self._sampler, self._normalizer, self._actor, self._head = sampler, normalizer, actor, head

    def __call__(self, params: Params, hidden_state: Array, noise: Array) -> tuple[RawRollout[Array], Array]:
        return self._sampler.unroll(self._act, (params, self._normalizer.stats), hidden_state, noise)

    def _act(
        self,
        act_params: tuple[Params, jax.Array],
        newest: jax.Array,
        actor_state: ActorState,
        episode_start: jax.Array,
        noise: jax.Array,
    ) -> Acted:
        (params, stats), (hidden_state, past), view = act_params, actor_state, self._actor.view
        rows = view.layout.row(newest, past, episode_start)
        features = view.encode(Observations(rows, stats))
        outputs = self._actor.network.apply({"params": params}, features[None], hidden_state, episode_start[None])
        (dist_params,), (hidden_state,) = outputs
        raw_action = self._actor.distribution.sample(dist_params, noise)
        action = jnp.tanh(raw_action) if self._head.squash == "tanh" else raw_action.clip(-1, 1)
        return Acted(rows, dist_params, raw_action, action, (hidden_state, view.layout.next_past(rows)))
