"""Runs a chunk of episodes in a worker. Videos return as bytes, since a worker may share no disk or credentials."""

from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

import gymnasium

from longrein_base.errors import LongreinError
from longrein_base.redaction import redacted_text
from longrein_experiments.evaluation.edits import Digests, files_read, watch_reads
from longrein_experiments.evaluation.episodes import Episode, run_episode
from longrein_experiments.evaluation.targets import EvalTarget
from longrein_training.envs.control_period import step_seconds
from longrein_training.envs.loading import is_provided
from longrein_training.health import watchdog
from longrein_training.process import seed_global_generators
from longrein_training.rendering.renderer import VideoRenderer, needs_render_mode
from longrein_training.user_code import user_code


@dataclass(frozen=True)
class Chunk:
    """Names the episodes of one target that a worker runs in one call."""

    target: EvalTarget
    seeds: tuple[int, ...]
    video: bool = False
    full_quality: bool = False


@dataclass(frozen=True)
class RenderedEpisode:
    """Holds an episode, with its video if one was asked for."""

    episode: Episode
    video: bytes | None = None
    method: str | None = None  # What drew the video.
    problem: str | None = None  # Why there is no video.


@dataclass(frozen=True)
class ChunkResult:
    episodes: list[RenderedEpisode]  # Those that ended.
    failure: str | None = None  # What stopped the rest.
    files_read: Digests = field(default_factory=dict)


def run_in_worker(chunk: Chunk, gpu: bool, hang_seconds: float) -> ChunkResult:
    """Run a chunk, and note the files that it reads. An environment that hangs ends this process."""
    watchdog.start(hang_seconds)
    watch_reads()
    try:
        result = run_chunk(chunk, gpu)
    finally:
        watchdog.start(None)
    return replace(result, files_read=files_read())


def run_chunk(chunk: Chunk, gpu: bool = False) -> ChunkResult:
    """Run a chunk's episodes until one raises an error. No text in the result holds a secret."""
    target, episodes = chunk.target, []
    hint = "" if target.skip_errors else " (--skip-errors would end just the episode)"

    def shown(text: str | None) -> str | None:
        return text and redacted_text(text, target.policy.env_kwargs)

    try:
        with user_code(f"Evaluating {target.env}{hint}"), ExitStack() as stack:
            period, render_mode = _video_format(target) if chunk.video else (None, None)
            env = None
            for seed in chunk.seeds:
                if env is None or not _forgets_at_reset(target, env):
                    stack.close()
                    seed_global_generators(0)
                    env = stack.enter_context(target.make_env(render_mode))
                seed_global_generators(seed)
                rendered = _run_and_render(chunk, env, seed, gpu, period)
                episode = replace(rendered.episode, cause=shown(rendered.episode.cause))
                episodes.append(replace(rendered, episode=episode, problem=shown(rendered.problem)))
    except LongreinError as error:
        return ChunkResult(episodes, shown(str(error)))
    return ChunkResult(episodes)


def _video_format(target: EvalTarget) -> tuple[float, str | None]:
    """Find a step's seconds and the render mode. Measuring takes steps, so it has an environment of its own."""
    with target.make_env() as env:
        return step_seconds(env), "rgb_array" if needs_render_mode(env) else None


def _forgets_at_reset(target: EvalTarget, env: gymnasium.Env[Any, Any]) -> bool:
    """Tell whether an episode depends on its seed alone. A user's Gymnasium environment may keep a curriculum."""
    return is_provided(target.env) or type(env).__module__.startswith("longrein_training.")


def _run_and_render(
    chunk: Chunk, env: gymnasium.Env[Any, Any], seed: int, gpu: bool, period: float | None
) -> RenderedEpisode:
    target = chunk.target
    if not chunk.video:
        return RenderedEpisode(run_episode(target.policy, env, seed, target.max_steps, skip_errors=target.skip_errors))
    renderer = VideoRenderer(env, chunk.full_quality, gpu, period)
    try:
        episode = run_episode(target.policy, env, seed, target.max_steps, renderer.capture, target.skip_errors)
    finally:
        video = renderer.finish()
    return RenderedEpisode(episode, video, renderer.method, renderer.problem)
