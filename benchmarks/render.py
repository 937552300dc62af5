"""Seconds to make a video of one episode: Gymnasium's defaults against Longrein's renderers.

    python benchmarks/render.py [--envs HalfCheetah-v5 Hopper-v5] [--seconds 2]

Every row steps the same episode and encodes it with the same encoder. Gymnasium's row draws each step with
`env.render()`, as its RecordVideo does. Drivers are warmed up first, and each video opens its own renderer.
"""

import argparse
import os
import tempfile
import time
from functools import partial
from pathlib import Path
from unittest.mock import patch

from targets import at_least, exit_on_a_miss

from longrein_training.envs.kinds import make_env
from longrein_training.rendering.backends import find_backend
from longrein_training.rendering.renderer import VideoRenderer
from longrein_training.rendering.video import video_writer


def run_episode(env, seconds, watch):
    env.reset(seed=0)
    env.action_space.seed(0)
    watch()
    for _ in range(round(seconds / env.unwrapped.dt)):  # Past a fall too, so that every video is equally long.
        env.unwrapped.step(env.action_space.sample())
        watch()


def gymnasium_video(env, seconds):
    with (
        tempfile.TemporaryDirectory() as folder,
        video_writer(Path(folder, "v.mp4"), env.unwrapped.dt, False) as append,
    ):
        run_episode(env, seconds, lambda: append(env.render()))


def longrein_video(env, seconds, full_quality=False):
    video_renderer = VideoRenderer(env, full_quality)
    run_episode(env, seconds, video_renderer.capture)
    if video_renderer.finish() is None:
        raise SystemExit(video_renderer.problem)


def ray_cast_video(env, seconds):
    with (
        patch.dict(os.environ, MUJOCO_GL="off"),
        patch(f"{VideoRenderer.__module__}.find_backend", find_backend.__wrapped__),
    ):
        longrein_video(env, seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--envs", nargs="+", default=["HalfCheetah-v5", "Hopper-v5"])
    parser.add_argument("--seconds", type=float, default=2, help="simulated seconds in each video")
    options = parser.parse_args()
    backend = find_backend().backend
    if backend is None:
        raise SystemExit("Gymnasium needs OpenGL, and no backend works here. See `longrein doctor`.")
    os.environ.update(backend.variables)
    makers = {
        "Gymnasium": gymnasium_video,
        "Longrein": longrein_video,
        "Longrein, ray casting": ray_cast_video,
        "Longrein, full quality": partial(longrein_video, full_quality=True),
    }
    print(f"{options.seconds:g} simulated seconds, 480 x 480, {backend.name}")
    for name in options.envs:
        timings = {}
        for label, make_video in makers.items():
            with make_env(name, {}, "rgb_array") as env:
                make_video(env, 0)
                start = time.perf_counter()
                make_video(env, options.seconds)
                timings[label] = time.perf_counter() - start
            print(
                f"{name:16}{label:24}{timings[label]:7.2f} s{timings['Gymnasium'] / timings[label]:7.1f}x", flush=True
            )
        at_least(f"{name}, times as fast as Gymnasium", timings["Gymnasium"] / timings["Longrein"], 5)


if __name__ == "__main__":
    main()
    exit_on_a_miss()
