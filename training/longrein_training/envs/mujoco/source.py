"""Checking a MujocoTask, and opening its simulations."""

from copy import deepcopy
from dataclasses import replace

from longrein_training import process
from longrein_training.envs.interface import EnvRequest, EnvSource
from longrein_training.envs.loading import Env
from longrein_training.envs.mujoco.noise import half_widths, noise_warnings
from longrein_training.envs.mujoco.simulations import Simulations
from longrein_training.envs.mujoco.single import TaskEnv
from longrein_training.envs.mujoco.task import MujocoTask
from longrein_training.envs.mujoco.vector import MujocoEnvs
from longrein_training.envs.robot import robot_of
from longrein_training.envs.spaces import arrays_of, spec_of
from longrein_training.envs.user_code import user_code


def accepts(made: object) -> bool:
    return isinstance(made, MujocoTask)


def single(task: MujocoTask, name: str) -> Env:
    return TaskEnv(task)


def batched(task: MujocoTask, request: EnvRequest) -> EnvSource:
    settings, generators = request.settings, process.global_generators_state()
    with user_code(f"Running {type(task).__name__}"):
        checked = Simulations(task, 3, 1, training=True)  # One simulation alone would hide mistakes in broadcasting.
        arrays = arrays_of(checked.dry_run())
    draws = process.global_generators_state() != generators
    count, skip_errors = settings.num_envs, settings.health.skip_errors
    threads = min(request.cpus, count)
    spec = spec_of(TaskEnv(task), f"batched MuJoCo on {threads} thread{'s' * (threads > 1)}", settings)
    robot = robot_of(lambda: TaskEnv(deepcopy(task)))  # A task may keep state of its own.
    with_noise = half_widths(task, spec.inputs)  # Noise takes an image's pixels off the whole numbers.
    inputs = tuple(replace(one, image="float32") if one.image and one in with_noise else one for one in spec.inputs)
    noisy = tuple(half_widths(task, inputs)) if settings.engine == "jax" else ()  # A TaskEnv adds it in place.
    warnings = (*checked.warnings, *noise_warnings(task, arrays))
    spec = replace(spec, robot=robot, inputs=inputs, noisy=noisy, warnings=warnings, uses_global_generators=draws)
    return EnvSource(spec, lambda seed: MujocoEnvs(task, spec.inputs, count, seed, threads, skip_errors))
