"""Renders an episode as a video at real-time speed, with whichever method works on this machine."""

import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import gymnasium

from longrein_training.envs.control_period import step_seconds
from longrein_training.rendering.backends import find_backend
from longrein_training.rendering.opengl import OpenGL
from longrein_training.rendering.raycast import RayCaster
from longrein_training.rendering.simulation import simulation_of
from longrein_training.rendering.video import video_writer

RAY_CASTING = "ray casting"


def needs_render_mode(env: gymnasium.Env[Any, Any]) -> bool:
    """Tell whether the environment draws its own frames, but only if it is made with `render_mode="rgb_array"`."""
    can_draw = "rgb_array" in env.metadata.get("render_modes", ())
    return can_draw and env.render_mode != "rgb_array" and not simulation_of(env)


def can_render(env: gymnasium.Env[Any, Any]) -> bool:
    return bool(simulation_of(env)) or env.render_mode == "rgb_array" or needs_render_mode(env)


class VideoRenderer:
    """Renders one episode. Call `capture` after the reset and after each step, and then `finish`.

    A failure to draw never costs the episode: it ends the video and is kept in `problem`.
    """

    def __init__(
        self, env: gymnasium.Env[Any, Any], full_quality: bool = False, gpu: bool = False, period: float | None = None
    ) -> None:
        """Take `period` as the seconds of a step. Without it, the environment is stepped to measure them."""
        self._period = period or step_seconds(env)
        self.method = ""  # What draws the frames, in words for the user.
        self.problem: str | None = None
        self._env, self._full_quality, self._gpu = env, full_quality, gpu
        # Every frame is a whole number of steps, so the video keeps real time without judder.
        self._stride = max(1, round(1 / (self._period * (60 if full_quality else 25))))
        self._steps = 0
        self._folder, self._stack = tempfile.TemporaryDirectory(), ExitStack()
        self._path = Path(self._folder.name, "video.mp4")

    def capture(self, last: bool = False) -> None:
        if self.problem:
            return
        try:
            if not self._steps:  # Only now, because a reset may replace the model.
                self._draw = self._open_renderer()
                seconds = self._stride * self._period
                self._append = self._stack.enter_context(video_writer(self._path, seconds, self._full_quality))
            if last or self._steps % self._stride == 0:
                self._append(self._draw())
        except Exception as error:
            self.problem = f"{type(error).__name__}: {error}"
        self._steps += 1

    def finish(self) -> bytes | None:
        """Return the content of the mp4 file, or None if there was a problem."""
        with self._folder:
            self._stack.close()
            return self._path.read_bytes() if self._steps and not self.problem else None

    def _open_renderer(self) -> Callable[[], Any]:
        if not (simulation := simulation_of(self._env)):
            self.method = "the environment's render()"
            return self._env.render
        if backend := find_backend(self._gpu).backend:
            os.environ.update(backend.variables)
            with suppress(Exception):  # The environment's own imports may have tied PyOpenGL to another backend.
                renderer = OpenGL(simulation, backend.name, self._full_quality)
                self._stack.callback(renderer.close)
                self.method = backend.name
                return renderer.frame
        self.method = RAY_CASTING
        return RayCaster(simulation, self._full_quality).frame
