"""MJX simulations on the trial's devices. A whole rollout, with its acting, is one compiled call."""

from collections.abc import Mapping
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from longrein_policy.inputs import Input
from longrein_policy.layers import Array
from longrein_training.devices import Devices
from longrein_training.envs.interface import Act, Rollout
from longrein_training.envs.mjx_env import repeated
from longrein_training.envs.playground import MjxTask, Randomizer, batched
from longrein_training.streams import Stream, stream


class MjxEnvs:
    """Playground's own auto-reset loses the observation that a time limit cuts off, so this wraps the raw task.

    A reset costs as much as a step, and compiled code would pay it for every simulation at every step. So each
    simulation has a spare first state, and the spares are drawn anew after any rollout that used one.
    """

    def __init__(
        self,
        task: MjxTask,
        inputs: tuple[Input, ...],
        count: int,
        seed: int,
        randomizer: Randomizer | None,
        devices: Devices,
    ) -> None:
        self._task, self._inputs, self._count, self._seed, self._devices = task, inputs, count, seed, devices
        reset, self._step = batched(task.env, randomizer, self._keys(Stream.MODELS))
        self._reset = jax.jit(lambda keys: devices.split(_settled(reset(keys))))
        self._compiled = cache(lambda act: jax.jit(partial(self._unroll, act)))
        self._ages, self._draws = np.zeros(count, np.int32), 0

    def reset(self) -> Array:
        self._states = self._reset(self._keys(Stream.RESETS, self._draws))
        self._draw_spares(self._draws + 1)
        return np.asarray(self._features(self._states))

    def unroll(self, act: Act, given: Any, memory: Array, noises: Array) -> tuple[Rollout, Array, Array]:
        self._states, *rest, rollout = self._compiled(act)(
            self._states, self._spares, self._ages, given, memory, noises
        )
        small = {name: getattr(rollout, name) for name in ("starts", "reward", "terminated", "ended")}
        (self._ages, memory, features), small = jax.device_get((rest, small))
        if small["ended"].any():
            self._draw_spares(self._draws + 1)
        return rollout._replace(**small), memory, features

    def save(self) -> dict[str, Array]:
        states = {name: np.asarray(leaf) for name, leaf in _named(self._states).items()}
        return {**states, "ages": self._ages, "draws": np.array(self._draws)}

    def restore(self, saved: Mapping[str, Array]) -> dict[int, Array]:
        like = _named(self._states)
        self._draws = int(saved["draws"])
        if any(name not in saved or saved[name].shape != leaf.shape for name, leaf in like.items()):
            return dict(enumerate(self.reset()))  # The task has changed, or MJX keeps other fields now.
        leaves = [_like(old, saved[name]) for name, old in zip(like, jax.tree.leaves(self._states), strict=True)]
        self._states, self._ages = jax.tree.unflatten(jax.tree.structure(self._states), leaves), saved["ages"].copy()
        self._draw_spares(self._draws)
        return {}

    def close(self) -> None:
        pass

    def _keys(self, purpose: Stream, *counters: int) -> Array:
        return stream(self._seed, purpose, *counters).integers(2**32, size=(self._count, 2), dtype=np.uint32)

    def _draw_spares(self, draws: int) -> None:
        self._draws, self._spares = draws, self._reset(self._keys(Stream.RESETS, draws))

    def _features(self, states: Any) -> Any:
        parts = [spec.pick(states.obs).reshape(self._count, spec.size) for spec in self._inputs]
        return jnp.concatenate(parts, 1, dtype=jnp.float32)

    def _unroll(self, act: Act, states: Any, spares: Any, ages: Any, given: Any, memory: Any, noises: Any) -> Any:
        def step(carry: tuple[Any, Any, Any], noise: Any) -> tuple[tuple[Any, Any, Any], Rollout]:
            states, ages, memory = carry
            features, starts = self._features(states), ages == 0
            output, sample, action, memory = act(given, features, memory, starts, noise)
            states = repeated(self._step, self._task.action_repeat, states, action)
            terminated = states.done > 0
            ended = terminated | (ages + 1 >= self._task.max_steps)
            # Playground's tasks end an episode whose physics has blown up. No value is taken from what it reached.
            reached: Any = self._features(states)
            reached = jnp.where(terminated[:, None] & ~jnp.isfinite(reached), 0, reached)
            row = Rollout(features, starts, output, sample, reached, states.reward, terminated, ended)
            return (_replaced(states, spares, ended), jnp.where(ended, 0, ages + 1), memory), row

        split = self._devices.split
        (states, ages, memory), rollout = jax.lax.scan(step, split((states, ages, memory)), split(noises, 1))
        return split(states), ages, memory, self._features(states), split(rollout, 1)


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _settled(states: Any) -> Any:
    """Without weak types, which a checkpoint does not keep and which would make a rollout compile twice."""
    return jax.tree.map(lambda leaf: leaf if _is_key(leaf) else leaf.astype(leaf.dtype), states)


def _replaced(states: Any, spares: Any, ended: Any) -> Any:
    def choose(leaf: Any, spare: Any) -> Any:
        kept = leaf if _is_key(leaf) else leaf.astype(spare.dtype)
        return jnp.where(ended.reshape(-1, *[1] * (leaf.ndim - 1)), spare, kept)

    return jax.tree.map(choose, states, spares)


def _named(states: Any) -> dict[str, Any]:
    return {
        f"state/{jax.tree_util.keystr(path, simple=True, separator='.')}": (
            jax.random.key_data(leaf) if _is_key(leaf) else leaf
        )
        for path, leaf in jax.tree.leaves_with_path(states)
    }


def _like(old: Any, saved: Any) -> Any:
    return jax.device_put(jax.random.wrap_key_data(saved) if _is_key(old) else saved.astype(old.dtype), old.sharding)
