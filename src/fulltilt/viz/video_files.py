"""Frames as the bytes of a GIF, a WebP or an MP4."""

import importlib.util
import io
import itertools
from collections.abc import Iterator
from fractions import Fraction

import numpy as np
from PIL import Image

from fulltilt.core.errors import InputError
from fulltilt.system.extras import install_command

FORMATS = ("gif", "webp", "mp4")
_LONGEST_SIDE = 480


def require_encoder(kind: str) -> None:
    if kind == "mp4" and importlib.util.find_spec("av") is None:
        raise InputError(
            f"An MP4 needs PyAV. Write a .gif, or install it: {install_command('video')}"
        )


def encoded(frames: Iterator[np.ndarray], frame_seconds: float, kind: str) -> bytes:
    """A video in one of `FORMATS`, from RGB frames of one shape."""
    file = io.BytesIO()
    if kind == "mp4":
        _write_mp4(file, frames, frame_seconds)
    else:
        first, *rest = map(_small, frames)
        # A GIF counts time in hundredths of a second.
        duration = 10 * round(100 * frame_seconds)
        first.save(file, kind, save_all=True, append_images=rest, duration=duration, loop=0)
    return file.getvalue()


def _small(frame: np.ndarray) -> Image.Image:
    """The frame at a byte a pixel, since every frame is held until the video is written."""
    image = Image.fromarray(frame)
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    return image.quantize(method=Image.Quantize.FASTOCTREE)


def _write_mp4(file: io.BytesIO, frames: Iterator[np.ndarray], frame_seconds: float) -> None:
    """H.264 with 4:2:0 colour, which every browser plays, and which needs even sides."""
    import av

    first = next(frames)
    height, width, _ = first.shape
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream(
            "h264", rate=Fraction(1 / frame_seconds).limit_denominator(1000)
        )
        stream.height, stream.width = height + height % 2, width + width % 2
        stream.pix_fmt = "yuv420p"
        for frame in itertools.chain([first], frames):
            even = np.pad(frame, ((0, height % 2), (0, width % 2), (0, 0)), mode="edge")
            container.mux(stream.encode(av.VideoFrame.from_ndarray(even, format="rgb24")))
        container.mux(stream.encode())
