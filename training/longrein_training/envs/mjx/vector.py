"""Runs MJX simulations on the trial's devices. A whole rollout, with its acting, is one compiled call."""

from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from longrein_base.arrays import Array
from longrein_policy.inputs import Input
from longrein_training.devices import Devices
from longrein_training.envs.interface import Act, ActorState, RawRollout, SavedShard, Unrolled, chosen_envs
from longrein_training.envs.mjx.single import repeated
from longrein_training.envs.mjx.slim_data import combined_room
from longrein_training.envs.mjx.states import (
    fits,
    from_named,
    is_key,
    is_unstable,
    named,
    without_unread,
    without_weak_types,
)
from longrein_training.envs.mjx.task import MjxTask, fields_read
from longrein_training.envs.playground import Randomizer, batched
from longrein_training.health.rule import OVERFLOW_METRIC, UNSTABLE, DivergedEpisode
from longrein_training.metrics import Total, Totals, success_in
from longrein_training.streams import Stream, stream

# By the code that compiled steps give. 0 is a healthy step.
_CAUSES = ("", f"{UNSTABLE}.", "the observation was not finite.", "the reward was not finite.")
_RESET_BATCHES = 16  # Within a rollout, resetting every simulation would take this many calls.


class _Carry(NamedTuple):
    """What goes from one step to the next. Each array is [env, ...]."""

    states: Any
    lengths: Any  # Of the episodes under way.
    actor_state: ActorState
    spares: Any
    has_ended: Any  # Within this rollout.


class _Record(NamedTuple):
    """What the steps of a rollout give. Each array is [time, env, ...]."""

    rollout: RawRollout[Any]
    action: Any
    metrics: dict[str, Any]
    cause: Any  # A place in _CAUSES.
    length: Any  # Of the episode, with this step.
    overflow: Any  # Flags of `Room`.


class _Summary(NamedTuple):
    """All that the host learns of a rollout. Its size does not depend on the rollout's."""

    # The most ends of one simulation, and the overflow. Then the time, simulation, cause and length of the first step
    # that diverged, and each metric's samples. They are one array, because each fetch takes the host's time.
    counts: Any
    sums: Any  # Of each metric, in the order of their names.
    names: dict[str, None]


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
        max_steps: int,
        first_slot: int = 0,
    ) -> None:
        self._slots = range(first_slot, first_slot + count)
        self._task, self._inputs, self._count, self._seed, self._devices = task, inputs, count, seed, devices
        self._max_steps = max_steps
        reset, self._step = map(task.with_physics, batched(task.env, randomizer, self._keys(Stream.MODELS)))
        self._reset_some = lambda keys, ids: without_weak_types(reset(keys, ids=ids))
        self._reset = jax.jit(lambda keys: devices.on_each(self._reset_some, (0, 0), 0)(keys, jnp.arange(count)))
        self._for_each_slot = jax.jit(
            lambda key: devices.shard(jax.vmap(partial(jax.random.fold_in, key))(first_slot + jnp.arange(count)))
        )
        self._compiled = cache(lambda act, renews: jax.jit(partial(self._unroll, act, renews)))
        self._fields_read = cache(lambda: fields_read(task, randomizer) if task.physics is None else None)
        self._draws = 0
        self._renews = False  # Whether the compiled rollout renews spares.
        self._metrics: Totals = {}

    def reset(self) -> Array:
        self._states = self._reset(self._reset_keys(self._draws))
        if self._task.make_room(int(self._task.overflow(self._states))):
            return self.reset()
        self._lengths = np.zeros(self._count, np.int32)
        self._wants_state = True  # Of the first episode that diverges from here on, since a trial keeps only one.
        self._draw_spares(self._draws + 1)
        return np.asarray(self._observe(self._states))

    def unroll(self, act: Act, act_params: object, actor_state: ActorState, noise: Array) -> Unrolled:
        split = self._devices.split
        start = _Carry(self._states, *split((self._lengths, actor_state)), self._spares, None)
        end, record, obs, success, summary = self._compiled(act, self._renews)(
            start, self._spare_keys, act_params, split(noise, 1)
        )
        counts, sums, names = jax.device_get(summary)
        most_ends, overflow, time, env, cause, length, *samples = counts.tolist()
        if self._task.make_room(overflow):
            self._draw_spares(self._draws)
            return self.unroll(act, act_params, actor_state, noise)
        if most_ends > 1 and not self._renews:
            self._renews = True
            return self.unroll(act, act_params, actor_state, noise)

        diverged: list[dict[int, DivergedEpisode]] = [{} for _ in range(len(noise))]
        if cause:
            actions, state = self._way_to(record, time, env) if self._wants_state else (np.zeros(0), {})
            diverged[time][env] = DivergedEpisode(_CAUSES[cause], length, actions, state=state)
            self._wants_state = False
        self._metrics = dict(zip(sorted(names), map(Total, sums.tolist(), samples), strict=True))
        self._states, self._lengths = end.states, end.lengths
        if most_ends:
            self._draw_spares(self._draws + 1)
        return Unrolled(record.rollout, end.actor_state, obs, success, diverged)

    def take_metrics(self) -> Totals:
        taken, self._metrics = self._metrics, {}
        return taken

    def save(self) -> dict[str, Array]:
        read = self._fields_read()
        needed = self._states if read is None else without_unread(self._states, read)
        arrays = {name: np.asarray(leaf) for name, leaf in named(needed).items()}
        renews = {"renews": np.array(True)} if self._renews else {}  # The two programs may round differently.
        return {**arrays, **renews, "ages": np.asarray(self._lengths), "draws": np.array(self._draws)}

    def restore(self, saved: Mapping[str, Array], steps: int) -> dict[int, Array]:
        self._draws, self._renews, self._wants_state = int(saved["draws"]), "renews" in saved, True
        if not fits(self._states, saved):
            return dict(enumerate(self.reset()))  # The task has changed, or MJX keeps other fields now.
        self._states = self._devices.split(from_named(self._states, saved))
        self._lengths = saved["ages"].copy()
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

    def _reset_keys(self, draws: int) -> jax.Array:
        """Draw on the devices a key for each simulation's reset, which depends on its slot and not on its shard."""
        key = stream(self._seed, Stream.RESETS, draws).integers(2**32, size=2, dtype=np.uint32)
        return self._for_each_slot(key)

    def _draw_spares(self, draws: int) -> None:
        self._draws, self._spare_keys = draws, self._reset_keys(draws)
        self._spares = self._reset(self._spare_keys)

    def _way_to(self, record: _Record, time: int, env: int) -> tuple[Array, dict[str, Array]]:
        """Fetch the actions that led to one step, and the state at their episode's or the rollout's start."""
        done, actions = jax.device_get(_of_one((record.rollout.done, record.action), env, axis=1))
        ends = np.flatnonzero(done[:time])
        origin, first = (self._spares, ends[-1] + 1) if ends.size else (self._states, 0)
        if ends.size > 1:
            origin = self._reset(_keys_at(self._spare_keys, ends[-1]))
        return actions[first : time + 1], jax.device_get(_of_one(named(origin), env, axis=0))

    def _renewed(self, spares: Any, are_used: jax.Array, ids: jax.Array, keys: jax.Array, time: jax.Array) -> Any:
        """Replace the spares that are used. A new one depends on its key and the time, not on which others end."""
        size = -(-len(ids) // _RESET_BATCHES)

        def renew_some(carry: tuple[Any, jax.Array]) -> tuple[Any, jax.Array]:
            (some,) = jnp.nonzero(carry[1], size=size, fill_value=len(ids))  # Writes past the end are dropped.
            fresh = self._reset_some(_keys_at(keys.take(some, 0, mode="clip"), time), ids.take(some, mode="clip"))
            return jax.tree.map(lambda old, new: old.at[some].set(new, mode="drop"), carry, (fresh, False))

        return jax.lax.while_loop(lambda carry: carry[1].any(), renew_some, (spares, are_used))[0]

    def _observe(self, states: Any) -> jax.Array:
        parts = [spec.pick(states.obs).reshape(-1, spec.size) for spec in self._inputs]
        return jnp.concatenate(parts, 1, dtype=jnp.float32)

    def _scalar_metrics(self, states: Any) -> dict[str, jax.Array]:
        """Pick the entries of `state.metrics` that are one number for each simulation."""
        overflow = {OVERFLOW_METRIC: states.data.overflow != 0} if self._task.physics_name == "warp" else {}
        return {
            jax.tree_util.keystr(path, simple=True, separator="/"): leaf.ravel().astype(jnp.float32)
            for path, leaf in jax.tree.leaves_with_path({**states.metrics, **overflow})
            if leaf.size == states.reward.size
        }

    def _unroll(
        self, act: Act, renews: bool, start: _Carry, spare_keys: jax.Array, act_params: object, noise: jax.Array
    ) -> tuple[_Carry, _Record, jax.Array, jax.Array, _Summary]:
        """Give the end of a rollout, its record, the observations to act on next, each step's success and a summary."""
        steps = self._devices.on_each(partial(self._steps, act, renews), (0, 0, 0, None, 1), (0, 1))
        start = start._replace(has_ended=jnp.zeros(self._count, bool))
        end, record = steps(start, jnp.arange(self._count), spare_keys, act_params, noise)
        success = success_in(record.metrics)
        success = jnp.full_like(record.rollout.reward, jnp.nan) if success is None else success
        kept = _Record(without_weak_types(record.rollout), record.action, {}, None, None, None)
        return end._replace(spares=None), kept, self._observe(end.states), success, _summarise(record)

    def _steps(
        self,
        act: Act,
        renews: bool,
        start: _Carry,
        ids: jax.Array,
        spare_keys: jax.Array,
        act_params: object,
        noise: jax.Array,
    ) -> tuple[_Carry, _Record]:
        """Take a rollout's steps in the simulations of one device, which `ids` names."""

        def step(carry: _Carry, inputs: tuple[jax.Array, jax.Array]) -> tuple[_Carry, _Record]:
            (states, lengths, actor_state, spares, has_ended), (time, step_noise) = carry, inputs
            obs, episode_start = self._observe(states), lengths == 0
            starts_well = jnp.isfinite(obs).all(1)
            obs = jnp.where(starts_well[:, None], obs, 0)
            acted = act(act_params, obs, actor_state, episode_start, step_noise)
            states = repeated(partial(self._step, ids=ids), self._task.action_repeat, states, acted.action)
            next_obs, lengths = self._observe(states), lengths + 1
            is_obs_finite = starts_well & jnp.isfinite(next_obs).all(1)
            causes = [is_unstable(states), ~is_obs_finite, ~jnp.isfinite(states.reward)]
            cause = jnp.select(causes, [1, 2, 3])
            diverged = cause > 0
            next_obs, reward = jnp.where(diverged[:, None], obs, next_obs), jnp.where(diverged, 0, states.reward)
            terminated = (states.done > 0) & ~diverged
            done = terminated | diverged | (lengths >= self._max_steps)
            outcome = next_obs, reward, terminated, done, diverged
            row = RawRollout(acted.obs, episode_start, acted.dist_params, acted.raw_action, *outcome)
            metrics = {name: jnp.where(diverged, jnp.nan, x) for name, x in self._scalar_metrics(states).items()}
            if renews:
                spares = self._renewed(spares, done & has_ended, ids, spare_keys, time)
            overflow = self._task.overflow(states) | self._task.overflow(spares)
            states = _reset_where_done(states, spares, done)
            carry = _Carry(states, jnp.where(done, 0, lengths), acted.actor_state, spares, has_ended | done)
            return carry, _Record(row, acted.action, metrics, cause, lengths, jnp.full(len(ids), overflow))

        return jax.lax.scan(step, start, (jnp.arange(len(noise)), noise))


def _summarise(record: _Record) -> _Summary:
    time = record.rollout.diverged.any(1).argmax()
    env = record.rollout.diverged[time].argmax()
    metrics = [record.metrics[name] for name in sorted(record.metrics)]
    ends = record.rollout.done.sum(0).max()
    counts = [ends, combined_room(record.overflow), time, env, record.cause[time, env], record.length[time, env]]
    counts += [jnp.isfinite(values).sum() for values in metrics]
    sums = [values.sum(where=jnp.isfinite(values)) for values in metrics]
    return _Summary(jnp.array(counts), jnp.array(sums), dict.fromkeys(record.metrics))


@jax.jit(static_argnames="axis")
def _of_one(arrays: Any, env: int, axis: int) -> Any:
    return jax.tree.map(lambda array: array.take(env, axis), arrays)


def _keys_at(keys: Any, time: Any) -> jax.Array:
    """Derive the keys of a time's resets. A small number would give those that the task's own `split` does."""
    return jax.vmap(jax.random.fold_in, (0, None))(keys, ~jnp.uint32(time))


def _reset_where_done(states: Any, spares: Any, done: Any) -> Any:
    def choose(leaf: Any, spare: Any) -> Any:
        kept = leaf if is_key(leaf) else leaf.astype(spare.dtype)
        return jnp.where(done.reshape(-1, *[1] * (leaf.ndim - 1)), spare, kept)

    return jax.tree.map(choose, states, spares)
