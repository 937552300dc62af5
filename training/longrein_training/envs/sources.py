"""Choosing the source that runs an environment, and checking the environment on the way."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace

from longrein_policy.errors import InputError
from longrein_training.envs.builtin import TASKS, builtin_task, unhonoured
from longrein_training.envs.check import check_env
from longrein_training.envs.gym_envs import GymEnvs
from longrein_training.envs.interface import Envs, EnvSpec
from longrein_training.envs.loading import Env, control_period, load, load_function
from longrein_training.envs.playground import MjxTask, registered_randomizer
from longrein_training.envs.spaces import head_of, inputs_of
from longrein_training.envs.task import MujocoTask
from longrein_training.envs.user_code import user_code
from longrein_training.settings.schema import Settings

# A round trip to a subprocess takes about 0.2 ms, so a step of all environments must take several times that.
_WORTH_SHARING_SECONDS = 1e-3


@dataclass(frozen=True)
class EnvSource:
    spec: EnvSpec
    open: Callable[[int], Envs]  # Takes the trial's seed.


def env_source(settings: Settings, cpus: int = 1) -> EnvSource:
    env, env_kwargs, count = settings.env, settings.env_kwargs, settings.num_envs
    made = load(env, env_kwargs)
    if isinstance(task := getattr(made, "task", None), MjxTask) and not isinstance(made, MujocoTask):
        if settings.engine == "rllib":
            raise InputError(f"{env} is stepped on the device, which needs engine=jax.")
        return _on_device(task, _spec(made, "MJX, on the learner's device"), settings)
    if settings.domain_randomization:
        raise InputError(f"'domain_randomization' is for MJX environments, and {env} is none. Randomise in its reset.")
    if isinstance(made, MujocoTask):
        return _tuned(made, count, cpus)
    with closing(made):
        for space in ("observation_space", "action_space"):
            if not hasattr(made.unwrapped, space):
                raise InputError(f"{env} must set self.{space} in its __init__.")
        _spec(made, "")  # Refuses unsupported spaces before anything is sampled from them.
        step_seconds = check_env(made, env)
    obstacles = unhonoured(made, env_kwargs) if env in TASKS else []
    if env in TASKS and not obstacles:
        return _tuned(builtin_task(env, made, env_kwargs), count, cpus)
    processes = max(1, min(cpus, count, int(2 * count * step_seconds / _WORTH_SHARING_SECONDS)))
    route = f"Gymnasium's vector environments in {processes} process{'es' * (processes > 1)}"
    if obstacles:
        route += f", because the tuned path cannot honour env_kwargs.{obstacles[0]}"
    return EnvSource(_spec(made, route), lambda seed: GymEnvs(env, env_kwargs, count, seed, processes))


def _tuned(task: MujocoTask, count: int, cpus: int) -> EnvSource:
    from longrein_training.envs.mujoco_envs import MujocoEnvs
    from longrein_training.envs.simulations import Simulations
    from longrein_training.envs.task_env import TaskEnv

    with user_code(f"Running {type(task).__name__}"):
        Simulations(task, 3, 1).rehearse()  # One simulation alone would hide mistakes in broadcasting.
    spec = _spec(TaskEnv(task), f"the tuned MuJoCo path on {min(cpus, count)} thread{'s' * (min(cpus, count) > 1)}")
    return EnvSource(spec, lambda seed: MujocoEnvs(task, count, seed, cpus))


def _on_device(task: MjxTask, spec: EnvSpec, settings: Settings) -> EnvSource:
    from longrein_training.devices import Devices
    from longrein_training.envs.mjx_envs import MjxEnvs

    randomization, count, randomizer = settings.domain_randomization, settings.num_envs, None
    if isinstance(randomization, str):
        randomizer = load_function(randomization, "domain_randomization")
    elif randomization:
        randomizer = registered_randomizer(settings.env)
    privileged = tuple(one for one in spec.inputs if one.name.startswith("privileged"))
    spec = replace(spec, privileged=privileged if privileged != spec.inputs else ())
    devices = Devices(settings.resources.devices, count)
    return EnvSource(spec, lambda seed: MjxEnvs(task, spec.inputs, count, seed, randomizer, devices))


def _spec(env: Env, route: str) -> EnvSpec:
    return EnvSpec(inputs_of(env.observation_space), head_of(env.action_space, "rescale"), control_period(env), route)
