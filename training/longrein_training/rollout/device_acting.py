"""Runs an actor for one rollout of an MJX task, within the task's compiled code."""

from dataclasses import dataclass
from typing import Any, cast

import jax
import jax.numpy as jnp

from longrein_base.arrays import Array
from longrein_policy.heads import BoxHead
from longrein_training.envs.interface import Acted, ActorState, DeviceEnvs, Envs
from longrein_training.nn.models import Actor
from longrein_training.nn.modules import Params
from longrein_training.obs.layout import Layout
from longrein_training.obs.view import Observations
from longrein_training.rollout.acting import Collected, Position
from longrein_training.user_code import user_code


@dataclass(frozen=True, eq=False)
class DeviceActing:
    """Acts within compiled code. The `weights` of a call are the actor's parameters and the normaliser's statistics."""

    actor: Actor[Any]
    head: BoxHead  # An MJX task takes actions in -1..1.

    def __call__(self, envs: Envs, weights: Any, start: Position, noise: Array) -> Collected:
        layout = self.actor.view.layout
        actor_state = start.hidden_state, _past(layout, start.rows) if layout.past_width else None
        with user_code("The environment"):
            unrolled = cast(DeviceEnvs, envs).unroll(self._act, weights, actor_state, noise)
        rollout, (hidden_state, past), obs, success, diverged = unrolled
        rows = _next_rows(layout, obs, past, rollout.done) if layout.past_width else obs
        return Collected(rollout, rows, hidden_state, success, diverged, {})

    def _act(
        self,
        weights: tuple[Params, jax.Array],
        newest: jax.Array,
        actor_state: ActorState,
        episode_start: jax.Array,
        noise: jax.Array,
    ) -> Acted:
        (params, stats), (hidden_state, past), view = weights, actor_state, self.actor.view
        rows = view.layout.row(newest, past, episode_start)
        features = view.encode(Observations(rows, stats))
        outputs = self.actor.network.apply({"params": params}, features[None], hidden_state, episode_start[None])
        (dist_params,), (hidden_state,) = outputs
        raw_action = self.actor.distribution.sample(dist_params, noise)
        action = jnp.tanh(raw_action) if self.head.squash == "tanh" else raw_action.clip(-1, 1)
        past = view.layout.next_past(rows) if view.layout.past_width else None
        return Acted(rows, dist_params, raw_action, action, (hidden_state, past))


# Outside compiled code, each index of a device's array would be a call of its own.
@jax.jit(static_argnums=0)
def _past(layout: Layout, rows: Array) -> Array:
    return rows[:, layout.step_width :]


@jax.jit(static_argnums=0)
def _next_rows(layout: Layout, newest: Array, past: Array, done: Array) -> Array:
    return layout.row(newest, past, done[-1])
