"""Checks a MujocoTask, and opens its simulations."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial

from longrein_policy.inputs import Input
from longrein_training import process
from longrein_training.envs.interface import EnvRequest, PreparedEnv
from longrein_training.envs.loading import Env, load
from longrein_training.envs.mujoco.mirror import check_mirror, doubt_about_mirror
from longrein_training.envs.mujoco.noise import half_widths
from longrein_training.envs.mujoco.runner import TaskRunner
from longrein_training.envs.mujoco.single import TaskEnv
from longrein_training.envs.mujoco.vector import MujocoEnvs
from longrein_training.envs.own_state import OwnState, twin_of
from longrein_training.envs.own_state.global_draws import may_draw
from longrein_training.envs.own_state.unsaved import fingerprints, warnings_of_unsaved
from longrein_training.envs.robot import with_robot
from longrein_training.envs.spaces import spec_of
from longrein_training.envs.tasks.task import MujocoTask
from longrein_training.streams import seed_global_generators
from longrein_training.user_code import user_code


def accepts(made: object) -> bool:
    return isinstance(made, MujocoTask)


def single(task: MujocoTask, name: str) -> Env:
    return TaskEnv(task)


def batched(task: MujocoTask, request: EnvRequest, make: Callable[..., MujocoTask] = load) -> PreparedEnv:
    """Check the task. `make` takes the arguments of `load`, and gives another like it."""
    settings, generators = request.settings, process.global_generators_state()
    own = OwnState(task)
    with user_code(f"Running {type(task).__name__}"), own.reverted_afterwards(), process.global_generators_kept():
        unsaved = fingerprints(own)
        checked = TaskRunner(task, 3, 1, training=True)  # One simulation alone would hide mistakes in broadcasting.
        checked.dry_run()
        warnings = (*checked.warnings, *warnings_of_unsaved(own, unsaved))
        draws = process.global_generators_state() != generators or may_draw(own.objects)
        changes_class = own.changes_a_class()
    count, skip_errors = settings.num_envs, settings.health.skip_errors
    threads = min(request.cpus, count)
    with own.reverted_afterwards(), process.global_generators_kept():
        env = TaskEnv(task)
        on_threads = f" on {threads} thread{'s' * (threads > 1)}" if settings.shards == 1 else ""
        spec = spec_of(env, f"batched MuJoCo{on_threads}", settings)
        spec = replace(with_robot(spec, env), summary="" if type(task).__str__ is object.__str__ else str(task))
    with_noise = half_widths(task, spec.inputs)  # Noise takes an image's pixels off the whole numbers.
    inputs = tuple(replace(one, image="float32") if one.image and one in with_noise else one for one in spec.inputs)
    noisy = tuple(half_widths(task, inputs)) if settings.engine == "jax" else ()  # A TaskEnv adds it in place.
    spec = replace(spec, inputs=inputs, noisy=noisy, warnings=warnings, uses_global_generators=draws)
    if settings.network.symmetric:
        mirror = check_mirror(task, threads)
        if settings.network.symmetric == "auto" and not isinstance(mirror, str):
            mirror = doubt_about_mirror(task) or mirror
        spec = replace(spec, mirror=mirror)
    spec = replace(spec, changes_a_class=changes_class)
    twin = twin_of(partial(make, settings.env, settings.env_kwargs, maker=request.maker))
    return PreparedEnv(
        spec,
        lambda seed: MujocoEnvs(task, spec.inputs, count, seed, threads, skip_errors, twin),
        partial(_open_shard, make, request, spec.inputs),
    )


def _open_shard(
    make: Callable[..., MujocoTask], request: EnvRequest, inputs: Sequence[Input], seed: int, slots: range, threads: int
) -> MujocoEnvs:
    settings = request.settings
    new_task = partial(make, settings.env, deepcopy(settings.env_kwargs), maker=request.maker)
    seed_global_generators(seed)  # A constructor that draws, say a terrain, gives every shard the same.
    threads, skip_errors = min(threads, len(slots)), settings.health.skip_errors
    twin = twin_of(new_task)
    return MujocoEnvs(new_task(), inputs, len(slots), seed, threads, skip_errors, twin, slots.start, settings.shards)
