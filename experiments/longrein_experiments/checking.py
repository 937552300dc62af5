"""Runs an environment with zero or random actions, and writes a page on what a learner would get from it."""

import json
import time
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, Literal, cast

import gymnasium
import numpy as np

from longrein_base.arrays import Array
from longrein_base.redaction import redacted, redacted_text
from longrein_base.storage import Location
from longrein_experiments.pages import check_replaceable, number, write_page
from longrein_experiments.runs.opening import read_given
from longrein_training.configure.resolve import resolve
from longrein_training.envs.guarded import Guarded
from longrein_training.envs.interface import EnvRequest, EnvSpec, HostEnvs, PreparedEnv
from longrein_training.envs.kinds import make_env, prepare_env
from longrein_training.envs.loading import Env
from longrein_training.envs.mujoco.mirror import check_mirror, doubt_about_mirror
from longrein_training.envs.mujoco.single import TaskEnv
from longrein_training.metrics import REWARD_PREFIX, MetricLog
from longrein_training.process import seed_global_generators
from longrein_training.rendering.renderer import VideoRenderer, can_render, needs_render_mode
from longrein_training.settings.schema import Settings

Actions = Literal["zero", "random"]
PAGE, VIDEO = "index.html", "check.mp4"
_EPISODES, _MOST_STEPS, _VIDEO_SECONDS, _TIMED_STEPS = 5, 1000, 5, 20
_MEASURES = (np.mean, np.std, np.min, np.max)


@dataclass
class _Episodes:
    """Gathers what some episodes gave."""

    endings: list[dict[str, Any]] = field(default_factory=list)
    observations: dict[str, list[Array]] = field(default_factory=dict)  # By group: each step's lowest and highest.
    log: MetricLog = field(default_factory=MetricLog)
    rewards: list[float] = field(default_factory=list)


def check(experiment: str | None, overrides: Mapping[str, Any], actions: Actions, out: str) -> list[str]:
    """Check the environment of an experiment, write the page into the folder `out`, and return the main findings."""
    folder, settings = Location.parse(out), resolve(read_given(experiment or {}, overrides))
    check_replaceable(folder / PAGE)
    untied = settings.model_copy(update={"network": settings.network.model_copy(update={"symmetric": False})})
    prepared = prepare_env(EnvRequest(untied, subprocesses=False))
    spec, episodes, warnings = prepared.spec, _Episodes(), list(prepared.spec.warnings)
    with closing(_make(settings)) as env:
        renderer = VideoRenderer(env, period=spec.control_period) if can_render(env) else None
        act = _actor(env.action_space, actions)
        for seed in range(_EPISODES):
            _run(Guarded(env, spec.inputs), spec, seed, act, episodes, None if seed else renderer)
        mirror = _mirror_text(env)
    if video := renderer and renderer.finish():
        (folder / VIDEO).write_bytes(video)
    else:
        warnings.append(f"there is no video: {renderer.problem if renderer else 'the environment cannot be drawn'}.")
    warnings += [f"episode {seed} {one['ending']}" for seed, one in enumerate(episodes.endings) if one["diverged"]]

    findings = [
        *spec.summary.splitlines(),
        f"Mirror: {mirror}",
        _robot_text(spec),
        _time_text(prepared, settings, act),
    ]
    findings, warnings = ([redacted_text(text, settings.env_kwargs) for text in part] for part in (findings, warnings))
    metrics = {name: _spread(values) for name, values in episodes.log.take().items()}
    write_page(
        folder / PAGE,
        "check.html",
        title=settings.env,
        env_kwargs=json.dumps(redacted(settings.env_kwargs)) if settings.env_kwargs else "",
        actions=actions,
        video=VIDEO if video else None,
        findings=findings,
        warnings=warnings,
        endings=episodes.endings,
        observations=[(one.name, one.size, _range(episodes.observations.get(one.name))) for one in spec.inputs],
        rewards={"The whole reward": _spread(np.array(episodes.rewards))}
        | {name.removeprefix(REWARD_PREFIX): one for name, one in metrics.items() if name.startswith(REWARD_PREFIX)},
        metrics={name: one for name, one in metrics.items() if not name.startswith(REWARD_PREFIX)},
        robot=spec.robot,
    )
    lengths = ", ".join(f"{one['length']:,} ({one['ending'].partition(':')[0]})" for one in episodes.endings)
    return [
        *findings,
        f"Steps of each episode, with {actions} actions: {lengths}.",
        *(f"Warning: {w}" for w in warnings),
    ]


def _make(settings: Settings) -> Env:
    env = make_env(settings.env, settings.env_kwargs, physics=settings.asked_physics)
    if not needs_render_mode(env):
        return env
    env.close()
    return make_env(settings.env, settings.env_kwargs, "rgb_array")


def _actor(space: gymnasium.Space[Any], actions: Actions) -> Callable[[], Any]:
    """Give a function for the next action. Where a space lacks zero, it is the nearest, or the first choice."""
    space.seed(0)
    if actions == "random":
        return space.sample
    if isinstance(space, gymnasium.spaces.Box):
        return lambda: np.clip(0, space.low, space.high).astype(space.dtype)
    return lambda: 0 * space.sample() + getattr(space, "start", 0)


def _run(
    episode: Guarded, spec: EnvSpec, seed: int, act: Callable[[], Any], into: _Episodes, renderer: VideoRenderer | None
) -> None:
    """Run one episode, of which the renderer gets the first seconds."""
    seed_global_generators(seed)
    episode.reset(seed)
    cause, terminated, done = episode.bad_start, False, False
    while not cause:
        for group in spec.inputs:
            values = np.ravel(group.pick(episode.observation)).astype(float)
            into.observations.setdefault(group.name, []).append(np.array([values.min(), values.max()]))
        is_last = done or episode.length >= _MOST_STEPS
        if renderer and episode.length * (spec.control_period or 0) <= _VIDEO_SECONDS:
            renderer.capture(is_last)
        if is_last:
            break
        _, reward, terminated, done, info = episode.step(act())
        if episode.diverged:
            cause = episode.diverged.cause
        else:
            into.rewards.append(reward)
            into.log.add_info(info)
    ending = f"diverged: {cause}" if cause else "terminated" if terminated else "truncated" if done else "still running"
    into.endings.append({"length": episode.length, "return": episode.total_reward, "ending": ending, "diverged": cause})


def _range(extremes: list[Array] | None) -> tuple[float | None, float | None]:
    return (float(np.min(extremes)), float(np.max(extremes))) if extremes else (None, None)


def _spread(values: Array) -> list[float | None]:
    """Give the mean, the standard deviation, the lowest and the highest of the values that are finite."""
    finite = values[np.isfinite(values)]
    return [round(float(measure(finite)), 8) + 0.0 if finite.size else None for measure in _MEASURES]


def _mirror_text(env: Env) -> str:
    if not isinstance(env, TaskEnv):
        return "none holds: only a MujocoTask has one."
    if isinstance(mirror := check_mirror(env.task), str):
        return f"none holds: {mirror}"
    doubt = doubt_about_mirror(env.task)
    return f"no difference was found, but symmetric=auto will not tie the weights: {doubt}" if doubt else "it holds."


def _robot_text(spec: EnvSpec) -> str:
    if spec.robot:
        return f"The policy file will describe the robot's {len(spec.robot.actuators)} actuators."
    return spec.no_robot or "The robot has no description, because the environment has no MuJoCo model."


def _time_text(prepared: PreparedEnv, settings: Settings, act: Callable[[], Any]) -> str:
    """Time the environments as training steps them, on one core."""
    if prepared.spec.on_device:
        return f"Time: not measured, as a step is compiled together with the policy. It runs by {prepared.spec.route}."
    with closing(cast(HostEnvs, prepared.open(0))) as envs:
        envs.reset()
        batches = [np.array([act() for _ in range(settings.num_envs)]) for _ in range(_TIMED_STEPS)]
        start = time.process_time()
        for batch in batches:
            envs.step(batch)
        seconds = (time.process_time() - start) / (_TIMED_STEPS * settings.num_envs)
    return f"Time: {number(round(1e6 * seconds))} µs of CPU for a step, among {settings.num_envs} environments."
