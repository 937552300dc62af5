"""Encodes frames as an mp4 file that browsers play."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

import av
import numpy as np


@contextmanager
def video_writer(path: Path, frame_seconds: float, full_quality: bool) -> Iterator[Callable[[np.ndarray], None]]:
    """Yield a function that appends an RGB frame [height, width, 3]."""
    options = {"preset": "medium", "crf": "19"} if full_quality else {"preset": "superfast", "crf": "26"}
    with av.open(path, "w", format="mp4", options={"movflags": "faststart"}) as container:
        stream = container.add_stream("libx264", 1 / Fraction(frame_seconds).limit_denominator(100_000), options)
        codec = stream.codec_context
        codec.pix_fmt, codec.thread_count = "yuv420p", 1  # An episode has one core.

        def append(pixels: np.ndarray) -> None:
            if np.ndim(pixels) != 3:
                raise ValueError(f"a frame must be an array [height, width, 3], not {type(pixels).__name__}")
            if not codec.is_open:
                codec.height, codec.width = (side + side % 2 for side in pixels.shape[:2])  # As yuv420p needs.
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels[..., :3], np.uint8), format="rgb24")
            container.mux(stream.encode(frame))

        yield append
        if codec.is_open:
            container.mux(stream.encode())
