"""What a worker does. It returns videos as bytes, since it may share neither disk nor credentials."""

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

HANG_SECONDS = 600  # Longer than a trial's default, since no setting raises it.


@dataclass(frozen=True)
class Batch:
    target: EvalTarget
    seeds: tuple[int, ...]
    video: bool = False
    full_quality: bool = False


@dataclass(frozen=True)
class Played:
    episode: Episode
    video: bytes | None = None
    renderer: str | None = None
    problem: str | None = None  # Why there is no video.
    files_read: Digests = field(default_factory=dict)


def play_watched(batch: Batch, gpu: bool, hang_seconds: float) -> tuple[list[Played], str | None]:
    """For a worker's own process, which ends if the environment hangs."""
    watchdog.start(hang_seconds)
    watch_reads()
    try:
        episodes, failure = play_batch(batch, gpu)
    finally:
        watchdog.start(None)
    files = files_read()
    return [replace(played, files_read=files) for played in episodes], failure


def play_batch(batch: Batch, gpu: bool = False) -> tuple[list[Played], str | None]:
    """The episodes that ended, and what stopped the rest."""
    target, played = batch.target, []
    doing = f"Playing {target.env}" + ("" if target.skip_errors else " (--skip-errors would end just the episode)")

    def shown(text: str | None) -> str | None:
        return text and redacted_text(text, target.policy.env_kwargs)

    try:
        with user_code(doing), ExitStack() as stack:
            period, render_mode = _video_format(target) if batch.video else (None, None)
            env = None
            for seed in batch.seeds:
                if env is None or not _forgets_at_reset(target, env):
                    stack.close()
                    seed_global_generators(0)
                    env = stack.enter_context(target.make_env(render_mode))
                seed_global_generators(seed)
                one = _play_episode(batch, env, seed, gpu, period)
                episode = replace(one.episode, cause=shown(one.episode.cause))
                played.append(replace(one, episode=episode, problem=shown(one.problem)))
    except LongreinError as error:
        return played, shown(str(error))
    return played, None


def _video_format(target: EvalTarget) -> tuple[float, str | None]:
    """Find a step's seconds and the render mode. Measuring takes steps, so it has an environment of its own."""
    with target.make_env() as env:
        return step_seconds(env), "rgb_array" if needs_render_mode(env) else None


def _forgets_at_reset(target: EvalTarget, env: gymnasium.Env[Any, Any]) -> bool:
    """Tell whether an episode depends on its seed alone. A user's Gymnasium environment may keep a curriculum."""
    return is_provided(target.env) or type(env).__module__.startswith("longrein_training.")


def _play_episode(batch: Batch, env: gymnasium.Env[Any, Any], seed: int, gpu: bool, period: float | None) -> Played:
    target = batch.target
    if not batch.video:
        return Played(run_episode(target.policy, env, seed, target.max_steps, skip_errors=target.skip_errors))
    video_renderer = VideoRenderer(env, batch.full_quality, gpu, period)
    try:
        episode = run_episode(target.policy, env, seed, target.max_steps, video_renderer.capture, target.skip_errors)
    finally:
        video = video_renderer.finish()
    return Played(episode, video, video_renderer.method, video_renderer.problem)
