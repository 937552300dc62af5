"""Checks an MjxEnv, and opens its simulations. JAX is imported only once there is one."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from longrein_base.errors import InputError
from longrein_policy.inputs import Input
from longrein_training import process
from longrein_training.envs import playground
from longrein_training.envs.interface import EnvRequest, PreparedEnv
from longrein_training.envs.loading import Env, load, load_function
from longrein_training.envs.robot import with_robot
from longrein_training.envs.spaces import spec_of
from longrein_training.settings.schema import Settings
from longrein_training.streams import seed_global_generators
from longrein_training.user_code import user_code

if TYPE_CHECKING:
    from longrein_training.envs.mjx.task import MjxTask
    from longrein_training.envs.mjx.vector import MjxEnvs

_ROUTES = {
    "jax": "MJX, on the learner's device",
    "native": "MuJoCo's own engine",
    "warp": "MuJoCo Warp, on the learner's device",
}


def accepts(made: object) -> bool:
    return playground.is_mjx(made)


def single(made: object, name: str, physics: str = "auto") -> Env:
    from longrein_training.envs.mjx.task import PhysicsRequest, task_of

    return _single(task_of(made, name, PhysicsRequest(physics)), name)


def batched(made: object, request: EnvRequest) -> PreparedEnv:
    settings, (task, open_envs) = request.settings, _task(made, request)
    route = _ROUTES[task.physics_name]
    if task.physics_name == "native" and settings.shards == 1:
        route += f" on {request.cpus} thread{'s' * (request.cpus > 1)}"
    one = _single(task, settings.env)
    spec = spec_of(one, f"{route} (physics={task.physics_name})", settings)
    spec = replace(with_robot(spec, one), on_device=True, warnings=spec.warnings + task.warnings)
    return PreparedEnv(
        spec, partial(open_envs, spec.inputs, settings.num_envs), partial(_open_shard, request, spec.inputs)
    )


def _open_shard(request: EnvRequest, inputs: tuple[Input, ...], seed: int, slots: range, threads: int) -> "MjxEnvs":
    settings = request.settings
    process.prepare_jax(settings.learner_threads)
    seed_global_generators(seed)
    made = load(settings.env, deepcopy(settings.env_kwargs), maker=request.maker)
    _, open_envs = _task(made, replace(request, cpus=threads))
    return cast("MjxEnvs", _OnCpu(partial(open_envs, inputs, len(slots), seed, first_slot=slots.start)))


class _OnCpu:
    """Runs a shard on the CPU also in a process that has a GPU, so that it gives the same bits as in a worker."""

    def __init__(self, open_envs: Callable[[], "MjxEnvs"]) -> None:
        self._envs = self._call(open_envs)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return partial(self._call, getattr(self._envs, name))

    @staticmethod
    def _call(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        import jax

        with jax.default_device(jax.devices("cpu")[0]):
            return function(*arguments, **keywords)


def _task(made: object, request: EnvRequest) -> tuple["MjxTask", Callable[..., "MjxEnvs"]]:
    """Choose the simulator, and give the task with a function that takes the remaining arguments of `MjxEnvs`."""
    from longrein_training.devices import Devices
    from longrein_training.envs.mjx.task import PhysicsRequest, task_of
    from longrein_training.envs.mjx.vector import MjxEnvs

    settings, randomizer = request.settings, None
    if isinstance(settings.domain_randomization, str):
        randomizer = load_function(settings.domain_randomization, "domain_randomization")
    elif settings.domain_randomization:
        randomizer = playground.registered_randomizer(settings.env)
    devices, physics = Devices(settings), settings.asked_physics
    limits = partial(_warp_limits, settings, settings.num_envs // devices.count)
    if settings.shards > 1 or settings.overlap:
        if physics not in ("auto", "native"):
            raise InputError(
                f"physics={physics} runs on the learner's device, so it cannot have 'shards' or 'overlap'. "
                "Use physics=native, or shards=1 and overlap=false."
            )
        physics = "native"
    task = task_of(made, settings.env, PhysicsRequest(physics, request.cpus, devices.count, randomizer, limits))
    max_steps = min(task.max_steps, settings.episode_limit or task.max_steps)
    return task, partial(MjxEnvs, task, randomizer=randomizer, devices=devices, max_steps=max_steps)


def _single(task: "MjxTask", name: str) -> Env:
    from longrein_training.envs.mjx.single import MjxSingleEnv

    with user_code(f"Resetting the environment {name!r}"):
        return MjxSingleEnv(task)


def _warp_limits(settings: Settings, count: int, asked: dict[str, int]) -> dict[str, int]:
    """Scale Warp's contact limits to the `count` simulations of one device, except those that the user has set."""
    from longrein_training.envs.mjx.warp import USUAL_NUM_ENVS, contact_limits

    tuned = playground.tuned_ppo_config(settings.env)
    limits = contact_limits(asked, tuned.num_envs if tuned else USUAL_NUM_ENVS, count)
    return limits | {name: limit for name, limit in asked.items() if name in settings.env_kwargs}
