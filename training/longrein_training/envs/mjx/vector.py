"""Runs MJX simulations on the trial's devices. A whole rollout, with its acting, is one compiled call."""

from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from longrein_base.arrays import Array
from longrein_policy.inputs import Input
from longrein_training.devices import Devices
from longrein_training.envs.interface import Act, ActorState, RawRollout, SavedShard, Unrolled, chosen_envs
from longrein_training.envs.mjx.single import repeated
from longrein_training.envs.mjx.states import fits, from_named, is_key, is_unstable, named, without_weak_types
from longrein_training.envs.mjx.task import MjxTask
from longrein_training.envs.playground import Randomizer, batched
from longrein_training.health.rule import OVERFLOW_METRIC, UNSTABLE, DivergedEpisode
from longrein_training.metrics import Total, Totals, add_totals, success_in
from longrein_training.streams import Stream, stream

# By the code that compiled steps give. 0 is a healthy step.
_CAUSES = ("", f"{UNSTABLE}.", "the observation was not finite.", "the reward was not finite.")
_RESET_BATCHES = 16  # Within a rollout, resetting every simulation would take this many calls.


class MjxEnvs:
    """Steps and resets the raw task. Playground's own auto-reset loses the observation that a time limit cuts off.

    A reset costs as much as a step, and compiled code would pay it for every simulation at every step. So each
    simulation has a spare first state, and the spares are drawn anew after any rollout that used one. Within a
    rollout, only a simulation that ends once more is reset, in a small batch. That can double the time to compile, so
    it joins the rollout only once a simulation has ended twice.
    """

    def __init__(
        self,
        task: MjxTask,
        inputs: tuple[Input, ...],
        count: int,
        seed: int,
        randomizer: Randomizer | None,
        devices: Devices,
        first_slot: int = 0,
    ) -> None:
        self._slots = range(first_slot, first_slot + count)
        self._task, self._inputs, self._count, self._seed, self._devices = task, inputs, count, seed, devices
        reset, self._step = map(task.with_physics, batched(task.env, randomizer, self._keys(Stream.MODELS)))
        self._reset_some = lambda keys, ids=None: without_weak_types(reset(keys, ids))
        self._reset = jax.jit(lambda keys: devices.shard(self._reset_some(keys)))
        self._compiled = cache(lambda act, renews: jax.jit(partial(self._unroll, act, renews)))
        self._lengths, self._draws = np.zeros(count, np.int32), 0
        self._renews = False  # Whether the compiled rollout renews spares.
        self._metrics: Totals = {}
        self._wants_state = True  # Only of the first episode that diverges, since fetching one is slow.

    def reset(self) -> Array:
        self._states = self._reset(self._keys(Stream.RESETS, self._draws))
        self._lengths = np.zeros(self._count, np.int32)
        self._draw_spares(self._draws + 1)
        return np.asarray(self._observe(self._states))

    def unroll(self, act: Act, act_params: object, actor_state: ActorState, noise: Array) -> Unrolled:
        states, lengths = self._states, self._lengths
        later_states, rollout, actions, for_host = self._compiled(act, self._renews)(
            states, self._spares, self._later_keys, lengths, act_params, actor_state, noise
        )
        narrow = {
            name: getattr(rollout, name) for name in ("episode_start", "reward", "terminated", "done", "diverged")
        }
        for_host, narrow = jax.device_get((for_host, narrow))
        if not self._renews and narrow["done"].sum(0).max() > 1:
            self._renews = True
            return self.unroll(act, act_params, actor_state, noise)
        self._states, (self._lengths, actor_state, obs, success, totals, causes) = later_states, for_host
        diverged: list[dict[int, DivergedEpisode]] = [{} for _ in causes]
        for time, env in np.argwhere(causes).tolist():
            ends = np.flatnonzero(narrow["done"][:time, env])
            first, length = (ends[-1] + 1, 0) if ends.size else (0, lengths[env])
            taken, state = np.zeros(0), {}
            if self._wants_state:
                taken, self._wants_state = np.asarray(actions)[first : time + 1, env], False
                origin = self._spares if ends.size else states
                if ends.size > 1:
                    origin = self._reset(np.asarray(_keys_at(self._later_keys, ends[-1])))
                state = {name: np.array(np.asarray(leaf)[env]) for name, leaf in named(origin).items()}
            length += time + 1 - first
            diverged[time][env] = DivergedEpisode(_CAUSES[causes[time, env]], int(length), taken, state=state)
        reported = {name: Total(float(total), int(samples)) for name, (total, samples) in totals.items()}
        self._metrics = add_totals(self._metrics, reported)
        if narrow["done"].any():
            self._draw_spares(self._draws + 1)
        success = np.full(narrow["done"].shape, np.nan) if success is None else success
        return Unrolled(rollout._replace(**narrow), actor_state, obs, success, diverged)

    def take_metrics(self) -> Totals:
        taken, self._metrics = self._metrics, {}
        return taken

    def save(self) -> dict[str, Array]:
        states = {name: np.asarray(leaf) for name, leaf in named(self._states).items()}
        renews = {"renews": np.array(True)} if self._renews else {}  # The two programs may round differently.
        return {**states, **renews, "ages": self._lengths, "draws": np.array(self._draws)}

    def restore(self, saved: Mapping[str, Array], steps: int) -> dict[int, Array]:
        self._draws, self._renews, self._wants_state = int(saved["draws"]), "renews" in saved, True
        if not fits(self._states, saved):
            return dict(enumerate(self.reset()))  # The task has changed, or MJX keeps other fields now.
        self._states, self._lengths = from_named(self._states, saved), saved["ages"].copy()
        self._draw_spares(self._draws)
        return {}

    def regroup(self, saved: Sequence[SavedShard]) -> dict[str, Array]:
        names = [name for name in saved[0].arrays if name not in ("draws", "renews")]
        arrays = {name: chosen_envs(saved, self._slots, [shard.arrays[name] for shard in saved]) for name in names}
        return arrays | {"draws": np.array(max(int(shard.arrays["draws"]) for shard in saved))}

    def close(self) -> None:
        jax.block_until_ready((self._states, self._spares))  # Unfinished work would start the simulator again.
        self._task.close()

    def _keys(self, purpose: Stream, *counters: int) -> Array:
        """Draw a key for each simulation, which depends on its slot and not on its shard."""
        keys = stream(self._seed, purpose, *counters).integers(2**32, size=(self._slots.stop, 2), dtype=np.uint32)
        return keys[self._slots.start :]

    def _draw_spares(self, draws: int) -> None:
        self._draws, self._spares = draws, self._reset(self._keys(Stream.RESETS, draws))
        self._later_keys = self._keys(Stream.RESETS, draws, 1)

    def _renewed(self, spares: Any, are_used: jax.Array, keys: jax.Array, time: jax.Array) -> Any:
        """Replace the spares that are used. A new one depends on its key and the time, not on which others end."""
        size = -(-self._count // _RESET_BATCHES)

        def renew_some(carry: tuple[Any, jax.Array]) -> tuple[Any, jax.Array]:
            (ids,) = jnp.nonzero(carry[1], size=size, fill_value=self._count)  # Writes past the end are dropped.
            fresh = self._reset_some(_keys_at(keys.take(ids, 0, mode="clip"), time), ids)
            carry = jax.tree.map(lambda old, new: old.at[ids].set(new, mode="drop"), carry, (fresh, False))
            return self._devices.shard(carry)

        return jax.lax.while_loop(lambda carry: carry[1].any(), renew_some, (spares, are_used))[0]

    def _observe(self, states: Any) -> jax.Array:
        parts = [spec.pick(states.obs).reshape(self._count, spec.size) for spec in self._inputs]
        return jnp.concatenate(parts, 1, dtype=jnp.float32)

    def _scalar_metrics(self, states: Any) -> dict[str, jax.Array]:
        """Pick the entries of `state.metrics` that are one number for each simulation."""
        overflow = {OVERFLOW_METRIC: states.data.overflow} if self._task.physics_name == "warp" else {}
        return {
            jax.tree_util.keystr(path, simple=True, separator="/"): leaf.reshape(self._count).astype(jnp.float32)
            for path, leaf in jax.tree.leaves_with_path({**states.metrics, **overflow})
            if leaf.size == self._count
        }

    def _unroll(
        self,
        act: Act,
        renews: bool,
        states: Any,
        spares: Any,
        later_keys: jax.Array,
        lengths: jax.Array,
        act_params: object,
        actor_state: ActorState,
        noise: jax.Array,
    ) -> tuple[Any, ...]:
        def step(carry: tuple[Any, ...], inputs: tuple[jax.Array, jax.Array]) -> tuple[Any, Any]:
            (states, lengths, actor_state, spares, has_ended), (time, step_noise) = carry, inputs
            obs, episode_start = self._observe(states), lengths == 0
            starts_well = jnp.isfinite(obs).all(1)
            obs = jnp.where(starts_well[:, None], obs, 0)
            acted = act(act_params, obs, actor_state, episode_start, step_noise)
            states = repeated(self._step, self._task.action_repeat, states, acted.action)
            next_obs = self._observe(states)
            is_obs_finite = starts_well & jnp.isfinite(next_obs).all(1)
            cause = jnp.select([is_unstable(states), ~is_obs_finite, ~jnp.isfinite(states.reward)], [1, 2, 3])
            diverged = cause > 0
            next_obs, reward = jnp.where(diverged[:, None], obs, next_obs), jnp.where(diverged, 0, states.reward)
            terminated = (states.done > 0) & ~diverged
            done = terminated | diverged | (lengths + 1 >= self._task.max_steps)
            outcome = next_obs, reward, terminated, done, diverged
            row = RawRollout(acted.obs, episode_start, acted.dist_params, acted.raw_action, *outcome)
            metrics = {name: jnp.where(diverged, jnp.nan, x) for name, x in self._scalar_metrics(states).items()}
            if renews:
                spares = self._renewed(spares, done & has_ended, later_keys, time)
            states, lengths = _reset_where_done(states, spares, done), jnp.where(done, 0, lengths + 1)
            return (states, lengths, acted.actor_state, spares, has_ended | done), (row, acted.action, metrics, cause)

        shard = self._devices.shard
        carry = shard((states, lengths, actor_state, spares, jnp.zeros(self._count, bool)))
        carry, outputs = jax.lax.scan(step, carry, (jnp.arange(len(noise)), shard(noise, 1)))
        rollout, actions, metrics, causes = outputs
        states, lengths, actor_state, *_ = carry
        # The metrics are summed here, so that only two numbers of each leave the device.
        totals = {name: (x.sum(where=jnp.isfinite(x)), jnp.isfinite(x).sum()) for name, x in metrics.items()}
        for_host = lengths, actor_state, self._observe(states), success_in(metrics), totals, causes
        return shard(states), shard(rollout, 1), actions, for_host


def _keys_at(keys: Any, time: Any) -> jax.Array:
    return jax.vmap(jax.random.fold_in, (0, None))(keys, time)


def _reset_where_done(states: Any, spares: Any, done: Any) -> Any:
    def choose(leaf: Any, spare: Any) -> Any:
        kept = leaf if is_key(leaf) else leaf.astype(spare.dtype)
        return jnp.where(done.reshape(-1, *[1] * (leaf.ndim - 1)), spare, kept)

    return jax.tree.map(choose, states, spares)
