"""What a worker does. It returns videos as bytes, since it may share neither disk nor credentials."""

from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

import gymnasium

from longrein_cluster.evaluation.edits import Digests, files_read, watch_reads
from longrein_cluster.evaluation.targets import EvalTarget
from longrein_policy.shared.errors import LongreinError
from longrein_policy.shared.redaction import redacted_text
from longrein_training import watchdog
from longrein_training.envs.user_code import user_code
from longrein_training.process import ONE_XLA_THREAD, seed_global_generators
from longrein_training.rendering.recorder import Recorder, needs_render_mode
from longrein_training.rollout.play import Episode, play

HANG_SECONDS = 600  # Longer than a trial's default, since no setting raises it.
WORKER_VARIABLES = {
    "SDL_VIDEODRIVER": "offscreen",  # Not "dummy", with which highway-env draws nothing.
    "SDL_AUDIODRIVER": "dummy",
    **ONE_XLA_THREAD,
}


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
            seed_global_generators(0)
            env = stack.enter_context(target.make_env())
            if batch.video and needs_render_mode(env):
                stack.close()
                seed_global_generators(0)
                env = stack.enter_context(target.make_env(render_mode="rgb_array"))
            for seed in batch.seeds:
                seed_global_generators(seed)
                one = _play_episode(batch, env, seed, gpu)
                episode = replace(one.episode, cause=shown(one.episode.cause))
                played.append(replace(one, episode=episode, problem=shown(one.problem)))
    except LongreinError as error:
        return played, shown(str(error))
    return played, None


def _play_episode(batch: Batch, env: gymnasium.Env[Any, Any], seed: int, gpu: bool) -> Played:
    target = batch.target
    if not batch.video:
        return Played(play(target.policy, env, seed, target.max_steps, skip_errors=target.skip_errors))
    recorder = Recorder(env, batch.full_quality, gpu)
    try:
        episode = play(target.policy, env, seed, target.max_steps, recorder.watch, target.skip_errors)
    finally:
        video = recorder.finish()
    return Played(episode, video, recorder.renderer, recorder.problem)
