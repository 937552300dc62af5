"""Presents one simulation of an MJX task as a Gymnasium environment, for checks and evaluation."""

from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from gymnasium import spaces

from longrein_base.arrays import Array
from longrein_base.errors import InputError
from longrein_training.envs.held_command import HeldCommand
from longrein_training.envs.mjx.ctrl import ctrl_function
from longrein_training.envs.mjx.states import from_named, is_unstable, without_weak_types
from longrein_training.envs.mjx.task import MjxTask
from longrein_training.health.rule import UNSTABLE, instability


def repeated(step: Callable[..., Any], times: int, state: Any, action: Any) -> Any:
    """Hold an action for some steps. The returned state has their rewards, summed up to the first end."""
    if times == 1:
        return step(state, action)

    def once(state: Any, _: None) -> tuple[Any, tuple[Any, Any]]:
        state = step(state, action)
        return state, (state.reward, state.done)

    state, (rewards, dones) = jax.lax.scan(once, state, length=times)
    is_over = jnp.cumsum(dones, 0) - dones > 0
    return state.replace(reward=jnp.where(is_over, 0, rewards).sum(0), done=dones.max(0))


@lru_cache(1)
def _compiled(task: MjxTask) -> tuple[Any, Any]:
    """Compile `reset` and `step`, each of which returns the state, whether it is unstable, and its overflow."""
    reset, step = map(task.with_physics, (task.env.reset, task.env.step))

    def checked(function: Callable[..., Any], *arguments: Any) -> tuple[Any, jax.Array, jax.Array]:
        state = jax.tree.map(jnp.asarray, function(*arguments))
        return without_weak_types(state), is_unstable(state), task.overflow(state)

    return jax.jit(partial(checked, reset)), jax.jit(partial(checked, partial(repeated, step, task.action_repeat)))


class MjxSingleEnv(gymnasium.Env[Any, Any]):
    """Runs one simulation, which `model` and `data` follow for a renderer. It compiles nothing before a reset."""

    dt_is_exact = True  # So the control period is not measured, which would compile a step.
    state: Any  # The task's, from the first reset on.

    def __init__(self, task: MjxTask) -> None:
        self.task, self._steps, self.held_command = task, 0, HeldCommand()
        env = task.env
        self._reset, self._step = _compiled(task)
        first, *_ = self._reset.eval_shape(jax.random.PRNGKey(0))
        if first.reward.shape or first.done.shape:
            raise InputError(f"{type(env).__name__} must give one reward and one `done`, for a single simulation.")
        self.observation_space = _space_of(first.obs)
        self.action_space = spaces.Box(-1, 1, (env.action_size,))
        self.model, self.data = env.mj_model, mujoco.MjData(env.mj_model)
        self.ctrl_for = ctrl_function(task, first)
        self.dt = float(env.dt * task.action_repeat)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Start an episode. `options` may give the `state` from which an episode diverged."""
        super().reset(seed=seed)
        self._steps = 0
        state, unstable = self._with_room(self._reset, self.np_random.integers(2**32, size=2, dtype=np.uint32))
        if options:
            state = from_named(state, options["state"])
            unstable = is_unstable(state)
        return self._enter(state, unstable), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observation = self._enter(*self._with_room(self._step, self.state, np.asarray(action, np.float32)))
        self._steps += 1
        reward, done, metrics = jax.tree.map(np.asarray, (self.state.reward, self.state.done, self.state.metrics))
        return observation, float(reward), bool(done), self._steps >= self.task.max_steps, metrics

    def command(self) -> Array | None:
        return np.asarray(self.state.info["command"]) if "command" in self.state.info else None

    def add_velocity(self, change: Array) -> None:
        data = self.state.data
        self.state = self.state.replace(
            data=data.replace(qvel=(np.asarray(data.qvel) + change).astype(data.qvel.dtype))
        )

    def _with_room(self, compiled: Callable[..., Any], *arguments: Any) -> tuple[Any, jax.Array]:
        """Reset or step, and do so again for as long as Warp needs more room."""
        while True:
            state, unstable, overflow = compiled(*arguments)
            if not self.task.make_room(int(overflow)):
                return state, unstable

    def _enter(self, state: Any, unstable: jax.Array) -> Any:
        if self.held_command.is_active:
            state.info["command"] = self.held_command.replace(state.info["command"])
        self.state = state
        for name in ("qpos", "qvel", "mocap_pos", "mocap_quat"):
            getattr(self.data, name)[:] = getattr(state.data, name)
        if np.asarray(unstable):
            instability.cause = f"{UNSTABLE}."
        else:
            mujoco.mj_forward(self.model, self.data)
        return jax.tree.map(np.asarray, state.obs)


def _space_of(observation: Any) -> spaces.Space[Any]:
    if isinstance(observation, Mapping):
        return spaces.Dict({key: _space_of(part) for key, part in observation.items()})
    return spaces.Box(-np.inf, np.inf, observation.shape)
