"""Putting the channels of images last, where convolutions want them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from jaxtyping import Array, Float

from fulltilt.kernels import library
from fulltilt.kernels.library import Kernel, Native
from fulltilt.kernels.operation import Operation, Shape

# A stack of Atari's frames. XLA would move their values one at a time.
_STACKED_FRAMES = 4
# The time that moving a value takes, in operations of a matrix product.
_WORK = 16


def channels_last(frames: Float[Array, "batch step *image"]) -> Array:
    """The steps of a history or a stack become more channels.

    Of a frame's first and last axes, the shorter is the channels.
    """
    if frames.ndim == 6:
        frames = frames.reshape(frames.shape[0], math.prod(frames.shape[1:3]), *frames.shape[3:])
    if frames.ndim == 4:
        frames = frames[..., None]
    if frames.shape[2] < frames.shape[4]:
        frames = frames.reshape(frames.shape[0], -1, *frames.shape[3:], 1)
    batch, steps, *sides, channels = frames.shape
    if (steps, channels) == (_STACKED_FRAMES, 1) and (native := library.for_arrays([frames])):
        frames = _Interleave(native)(frames.reshape(batch, steps, -1))[0]
    else:
        frames = frames.transpose(0, 2, 3, 1, 4)
    return frames.reshape(batch, *sides, steps * channels)


@dataclass(frozen=True)
class _Interleave(Operation):
    kernels: Native

    def shapes(self, *inputs: Shape) -> Sequence[Shape]:
        return [(inputs[0][0], math.prod(inputs[0][1:]))]

    def plain(self, *arrays: Array) -> list[Array]:
        return [arrays[0].swapaxes(1, 2).reshape(len(arrays[0]), -1)]

    def native(self, *arrays: Array) -> list[Array]:
        shapes, work = self.shapes(arrays[0].shape), _WORK * arrays[0].size
        return self.kernels.call(Kernel.INTERLEAVE, work, [], arrays, shapes)
