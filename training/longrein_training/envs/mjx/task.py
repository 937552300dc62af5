"""Chooses the simulator for an MjxEnv, and finds out what the task asks of it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, cast

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from mujoco import mjx

from longrein_base.errors import InputError
from longrein_training.devices import full_precision
from longrein_training.envs.mjx.interception import Physics, Simulator, intercepted
from longrein_training.envs.mjx.native import NativeSimulator
from longrein_training.envs.mjx.slim_data import DERIVED_FIELDS, Fields, Room, UnsupportedError, Usage, combined_room
from longrein_training.envs.playground import Randomizer, batched
from longrein_training.user_code import user_code

_EPISODE_STEPS = 1000  # The time limit where the config has no `episode_length`.
_MOST_JAX_DOFS = 4  # On a CPU, MJX is the faster only for a model this small that has no contacts.


@dataclass(frozen=True)
class PhysicsRequest:
    name: str = "auto"
    threads: int = 1
    devices: int = 1
    randomizer: Randomizer | None = None
    # Turns the contact limits that the task asks for into those to use. By default they are for one simulation.
    warp_limits: Callable[[dict[str, int]], dict[str, int]] | None = None


@dataclass(frozen=True, eq=False)
class MjxTask:
    env: Any  # A mujoco_playground.MjxEnv
    action_repeat: int
    max_steps: int  # In actions.
    physics_name: str = "jax"
    physics: Physics | None = None  # It serves the task's calls. None leaves them to MJX.
    warnings: tuple[str, ...] = ()

    def with_physics(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap the task's `reset` or `step`, or a batched form of it, so that JAX traces it with this physics."""

        def call(*arguments: Any, **keywords: Any) -> Any:
            with intercepted(self.env, self.physics):
                return full_precision(function)(*arguments, **keywords)

        return call

    def overflow(self, state: Any) -> jax.Array:
        """Give the flags of `Room` that any simulation of a state has. Only Warp runs out of room."""
        return combined_room(state.data.overflow) if self.physics_name == "warp" else jnp.int32(0)

    def make_room(self, overflow: int) -> bool:
        """Raise the limits that Warp has run out of. If there were any, what it computed must be computed again."""
        if lacking := Room(overflow) & ~Room.FIXED:
            cast(Any, self.physics).simulator.make_room(lacking)
        return bool(lacking)

    def close(self) -> None:
        """End the simulator's threads. JAX's caches would keep them for as long as the process lives."""
        if self.physics and isinstance(self.physics.simulator, NativeSimulator):
            self.physics.simulator.close()


@lru_cache(1)  # Evaluation asks for the same task again and again.
def task_of(env: Any, name: str, request: PhysicsRequest) -> MjxTask:
    config = getattr(env, "_config", {})  # Playground has no public way to the time limit.
    repeat = config.get("action_repeat", 1)
    task = MjxTask(env, repeat, -(-config.get("episode_length", _EPISODE_STEPS) // repeat))
    has_jax_model = env.mjx_model.impl == mjx.Impl.JAX
    physics = _fastest_physics(env.mj_model, request, has_jax_model) if request.name == "auto" else request.name
    if physics == "jax":
        if not has_jax_model:
            raise InputError(
                f"physics=jax needs a model with impl=jax, and {name} has impl={env.mjx_model.impl.value}."
            )
        return task
    if physics == "native" and request.devices > 1:
        raise InputError("physics=native uses one device. Lower 'resources.gpus', or use physics=warp or jax.")
    try:
        with user_code(f"Running {name} on physics={physics}"):
            return _with_simulator(task, physics, request)
    except InputError as error:
        if request.name != "auto" or not has_jax_model:
            raise
        return replace(task, warnings=(f"physics=auto takes jax, not {physics}. {str(error).splitlines()[-1]}",))


def _fastest_physics(model: mujoco.MjModel, request: PhysicsRequest, has_jax_model: bool) -> str:
    if not model.nv:
        return "jax"
    if jax.default_backend() != "cpu":
        return "warp" if "cuda" in jax.devices()[0].client.platform_version else "jax"
    if request.devices > 1:
        return "jax"
    has_contacts = (model.npair or model.geom_contype.any()) and not (
        model.opt.disableflags & (mujoco.mjtDisableBit.mjDSBL_CONTACT | mujoco.mjtDisableBit.mjDSBL_CONSTRAINT)
    )
    return "native" if has_contacts or model.nv > _MOST_JAX_DOFS or not has_jax_model else "jax"


def _with_simulator(task: MjxTask, name: str, request: PhysicsRequest) -> MjxTask:
    model = task.env.mj_model
    simulator: Simulator = NativeSimulator(model, request.threads) if name == "native" else _NoSimulator()
    usage = _trace(replace(task, physics=Physics(simulator, model, DERIVED_FIELDS, Usage())), request.randomizer)
    if name == "warp":
        from longrein_training.envs.mjx.warp import WarpSimulator, has_cuda, limits_for_one

        if jax.default_backend() != "cpu" and not has_cuda():
            raise InputError("Warp finds no GPU that it can use. It may need a newer NVIDIA driver than JAX does.")
        simulator = WarpSimulator(model, (request.warp_limits or limits_for_one)(usage.limits))
    derived = tuple(field for field in DERIVED_FIELDS if field in usage.fields)
    return replace(task, physics_name=name, physics=Physics(simulator, model, derived, usage))


def fields_read(task: MjxTask, randomizer: Randomizer | None) -> set[str] | None:
    """Name the fields of `mjx.Data` that a task on MJX's own physics reads, or give None if it may read any."""
    watched = replace(task, physics=Physics(_NoSimulator(), task.env.mj_model, DERIVED_FIELDS, Usage()))
    try:
        with user_code("Tracing the task"):
            return _trace(watched, randomizer).fields
    except InputError:
        return None


class _NoSimulator:
    """Stands in for Warp while the task is traced, since Warp needs the contact limits that tracing finds."""

    def advance(self, data: Fields, model_changes: Fields, substeps: int) -> Fields:
        return data


def _trace(task: MjxTask, randomizer: Randomizer | None) -> Usage:
    """Trace a reset and a step without compiling. Tracing takes every branch, so it sees all that the task reads."""

    def first_states() -> tuple[Any, Any]:
        keys, reset, step = np.zeros(2, np.uint32), task.env.reset, task.env.step
        if randomizer:
            keys = np.zeros((2, 2), np.uint32)
            reset, step = batched(task.env, randomizer, keys)
        first = reset(jnp.asarray(keys))
        return first, step(first, jnp.zeros((*keys.shape[:-1], task.env.action_size)))

    assert task.physics
    first, second = jax.eval_shape(task.with_physics(first_states))
    if isinstance(second.data, mjx.Data) or not task.physics.usage.has_stepped:
        raise UnsupportedError("does not step its data by mjx.step or mujoco_playground.step")
    if isinstance(first.data, mjx.Data):
        raise UnsupportedError("resets to data that comes from neither mjx.make_data nor mjx.forward")
    return task.physics.usage
