"""Checks a Gymnasium environment, and chooses how many processes step it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

import gymnasium

from longrein_base.errors import InputError
from longrein_policy.inputs import Input
from longrein_training import process
from longrein_training.envs.gym.check import check_env
from longrein_training.envs.gym.normalizers import refuse_normalizers
from longrein_training.envs.gym.replayable import Findings, keeps_own_state
from longrein_training.envs.gym.vector import GymEnvs
from longrein_training.envs.importable import is_importable
from longrein_training.envs.interface import EnvRequest, PreparedEnv
from longrein_training.envs.loading import Env, load, wrappers_of
from longrein_training.envs.mujoco import builtin
from longrein_training.envs.mujoco import kind as mujoco_kind
from longrein_training.envs.own_state import OwnState
from longrein_training.envs.own_state.global_draws import may_draw
from longrein_training.envs.robot import with_robot
from longrein_training.envs.spaces import spec_of
from longrein_training.envs.tasks.task import MujocoTask
from longrein_training.user_code import user_code

# A round trip to a subprocess takes about 0.2 ms, so a step of all environments must take several times that.
_WORTH_SHARING_SECONDS = 1e-3


def accepts(made: object) -> bool:
    return isinstance(made, gymnasium.Env)


def single(made: Env, name: str) -> Env:
    return made


def batched(made: Env, request: EnvRequest) -> PreparedEnv:
    """Check the environment and prepare its groups. Gymnasium's own MuJoCo tasks go to batched MuJoCo instead."""
    settings = request.settings
    name, env_kwargs = settings.env, settings.env_kwargs
    count, skip_errors = settings.num_envs, settings.health.skip_errors
    with _closing(made):
        for space in ("observation_space", "action_space"):
            if not hasattr(made.unwrapped, space):
                raise InputError(f"{name} must set self.{space} in its __init__.")
        own = OwnState(made)
        spec = spec_of(made, "", settings)  # Refuses unsupported spaces before anything is sampled from them.
        refuse_normalizers(made, name, own)
        generators = process.global_generators_state()
        tracked = own if keeps_own_state(made) else None
        step_seconds, warnings, first_step = check_env(made, name, spec.inputs, skip_errors, tracked)
        draws = process.global_generators_state() != generators or may_draw(own.objects)
        changes_class = own.changes_a_class()
        is_builtin = name in builtin.TASKS and not request.maker
        unsupported = builtin.unsupported_arguments(made, env_kwargs) if is_builtin else []
        if is_builtin and not unsupported:
            return mujoco_kind.batched(builtin.builtin_task(name, made, env_kwargs), request, _builtin_task)
        own.revert(classes=False)  # Its resets may have randomised the model.
        spec = with_robot(spec, made)
    own.revert(classes=False)  # It may share objects with later environments, such as a dict in `env_kwargs`.

    useful = int(2 * count * step_seconds / _WORTH_SHARING_SECONDS)
    processes = max(1, min(request.cpus, count, useful))
    # A class attribute that changes would depend on which environments share a process.
    must_stay_here = changes_class or request.maker or not request.subprocesses or settings.shards > 1
    if processes > 1 and (must_stay_here or not is_importable(name)):
        processes = 1
    route = "Gymnasium's interface"
    if settings.shards == 1:
        route += f" in {processes} process{'es' * (processes > 1)}"
    if unsupported:
        route += f", because batched MuJoCo cannot honour env_kwargs.{unsupported[0]}"
    make = partial(load, name, env_kwargs, maker=request.maker)
    has_time_limit = any(isinstance(wrapper, gymnasium.wrappers.TimeLimit) for wrapper in wrappers_of(made))
    spec = replace(spec, route=route, warnings=tuple(warnings), has_time_limit=has_time_limit)
    spec = replace(spec, uses_global_generators=draws, changes_a_class=changes_class, step_seconds=step_seconds)
    found = Findings(draws, first_step)
    return PreparedEnv(
        spec,
        lambda seed: GymEnvs(make, spec.inputs, count, seed, processes, skip_errors, found),
        partial(_open_shard, request, spec.inputs, found),
    )


def _open_shard(
    request: EnvRequest, inputs: Sequence[Input], found: Findings, seed: int, slots: range, threads: int
) -> GymEnvs:
    settings = request.settings
    make = partial(load, settings.env, deepcopy(settings.env_kwargs), maker=request.maker)
    return GymEnvs(make, inputs, len(slots), seed, 1, settings.health.skip_errors, found, slots.start)


def _builtin_task(name: str, env_kwargs: Mapping[str, Any], maker: None) -> MujocoTask:
    with _closing(made := load(name, env_kwargs)):
        return builtin.builtin_task(name, made, env_kwargs)


@contextmanager
def _closing(env: Env) -> Iterator[None]:
    try:
        yield
    finally:
        with user_code("Closing the environment"):
            env.close()
