"""Checks an MjxEnv, and opens its simulations. JAX is imported only once there is one."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from longrein_training.envs import playground
from longrein_training.envs.interface import EnvRequest, PreparedEnv
from longrein_training.envs.loading import Env, load_function
from longrein_training.envs.robot import robot_of
from longrein_training.envs.spaces import spec_of
from longrein_training.settings.schema import Settings
from longrein_training.user_code import user_code

if TYPE_CHECKING:
    from longrein_training.envs.mjx.task import MjxTask

_ROUTES = {
    "jax": "MJX, on the learner's device",
    "native": "MuJoCo's own engine on {}",
    "warp": "MuJoCo Warp, on the learner's device",
}


def accepts(made: object) -> bool:
    return playground.is_mjx(made)


def single(made: object, name: str, physics: str = "auto") -> Env:
    from longrein_training.envs.mjx.task import PhysicsRequest, task_of

    return _single(task_of(made, name, PhysicsRequest(physics)), name)


def batched(made: object, request: EnvRequest) -> PreparedEnv:
    from longrein_training.devices import Devices
    from longrein_training.envs.mjx.task import PhysicsRequest, task_of
    from longrein_training.envs.mjx.vector import MjxEnvs

    settings, randomizer = request.settings, None
    if isinstance(settings.domain_randomization, str):
        randomizer = load_function(settings.domain_randomization, "domain_randomization")
    elif settings.domain_randomization:
        randomizer = playground.registered_randomizer(settings.env)
    devices, limits = Devices(settings), partial(_warp_limits, settings)
    task = task_of(
        made, settings.env, PhysicsRequest(settings.asked_physics, request.cpus, devices.count, randomizer, limits)
    )
    route = _ROUTES[task.physics_name].format(f"{request.cpus} thread{'s' * (request.cpus > 1)}")
    one = _single(task, settings.env)
    spec = spec_of(one, f"{route} (physics={task.physics_name})", settings)
    spec = replace(spec, robot=robot_of(lambda: one), on_device=True, warnings=spec.warnings + task.warnings)
    return PreparedEnv(spec, lambda seed: MjxEnvs(task, spec.inputs, settings.num_envs, seed, randomizer, devices))


def _single(task: "MjxTask", name: str) -> Env:
    from longrein_training.envs.mjx.single import MjxSingleEnv

    with user_code(f"Resetting the environment {name!r}"):
        return MjxSingleEnv(task)


def _warp_limits(settings: Settings, asked: dict[str, int]) -> dict[str, int]:
    """Scale Warp's contact limits to the number of environments, except those that the user has set."""
    from longrein_training.envs.mjx.warp import USUAL_NUM_ENVS, contact_limits

    tuned = playground.tuned_ppo_config(settings.env)
    limits = contact_limits(asked, tuned.num_envs if tuned else USUAL_NUM_ENVS, settings.num_envs)
    return limits | {name: limit for name, limit in asked.items() if name in settings.env_kwargs}
