"""What a Ray worker does. It returns videos as bytes, since it may share neither disk nor credentials."""

import random
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np

from longrein_cluster.evaluation.subjects import Subject
from longrein_policy.errors import LongreinError
from longrein_training.envs.loading import make_env
from longrein_training.envs.user_code import user_code
from longrein_training.episodes import Episode, play
from longrein_training.rendering.recorder import Recorder, needs_render_mode


@dataclass(frozen=True)
class Batch:
    subject: Subject
    seeds: tuple[int, ...]
    video: bool = False
    full_quality: bool = False


@dataclass(frozen=True)
class Played:
    episode: Episode
    video: bytes | None = None
    renderer: str | None = None
    problem: str | None = None  # Why there is no video.


def play_batch(batch: Batch, gpu: bool = False) -> tuple[list[Played], str | None]:
    """The episodes that ended, and what stopped the rest."""
    subject, played = batch.subject, []
    try:
        with user_code(f"Playing {subject.env}"), ExitStack() as stack:
            _seed_globals(0)
            env = stack.enter_context(make_env(subject.env, subject.policy.env_kwargs))
            if batch.video and needs_render_mode(env):
                stack.close()
                _seed_globals(0)
                env = stack.enter_context(make_env(subject.env, subject.policy.env_kwargs, render_mode="rgb_array"))
            for seed in batch.seeds:
                _seed_globals(seed)
                if not batch.video:
                    played.append(Played(play(subject.policy, env, seed, subject.max_steps)))
                    continue
                recorder = Recorder(env, batch.full_quality, gpu)
                try:
                    episode = play(subject.policy, env, seed, subject.max_steps, recorder.watch)
                finally:
                    video = recorder.finish()
                played.append(Played(episode, video, recorder.renderer, recorder.problem))
    except LongreinError as error:
        return played, str(error)
    return played, None


def _seed_globals(seed: int) -> None:
    """Many home-made environments draw from these instead of `self.np_random`."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
