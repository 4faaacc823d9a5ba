"""One environment's unroll, as it waits in a queue, crosses a network and lies in a replay shard.

Consecutive image stacks overlap, so an unroll holds each frame once, and an image is the position
of its last frame. A packed unroll is compressed as a whole. That also reduces each next observation
that is a vector to a few bytes, since it repeats the following observation.
"""

import math
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import zstandard

from fulltilt.core.experience import Rollout
from fulltilt.core.plan import Plan
from fulltilt.core.spaces import Part
from fulltilt.replay.frames import stack_depth

# On Atari, level 3 is up to a quarter smaller than level 1, for a microsecond more a frame.
_COMPRESSION_LEVEL = 3
_COUNT_BYTES = 4
# A batch has room for this many episodes to begin in each unroll, or else it takes a larger size.
_USUAL_EPISODE_STARTS = 2


class Unroll(NamedTuple):
    """The burn-in, if there is any, and then the steps to learn from."""

    # For each leaf of a `Rollout`, its values over time.
    columns: list[np.ndarray]
    # For each part of the observation that is an image, by its index, the distinct frames.
    frames: dict[int, Any]


class ImageColumns(NamedTuple):
    """Where one image is among the columns, before and after each step, and its stacking."""

    before: int
    after: int
    shape: tuple[int, ...]
    depth: int
    frame_bytes: int


class UnrollFormat:
    """The layout of a plan's unrolls, and the conversions to and from it.

    Args:
        row: The shapes of one step of some environments, as a collector gives it.
        parts: What an environment reports with each observation.
        plan: Gives the length of an unroll, and what is learned from it.
    """

    def __init__(self, row: Rollout, parts: Sequence[Part], plan: Plan) -> None:
        leaves, self._structure = jax.tree.flatten(row)
        # A `Rollout` that has, in the place of each array, the index of its column.
        self.indices: Any = jax.tree.unflatten(self._structure, range(len(leaves)))
        self.columns = [np.zeros(leaf.shape[1:], leaf.dtype) for leaf in leaves]
        self.images: dict[int, ImageColumns] = {}
        for index, part in enumerate(parts):
            if part.is_byte_image:
                sides = self.indices.step.observation[index], self.indices.next_observation[index]
                depth = stack_depth(part)
                size = math.prod(part.shape) // depth
                self.images[index] = ImageColumns(*sides, part.shape, depth, size)
                self.columns[sides[0]] = self.columns[sides[1]] = np.zeros((), np.int32)

        self.length = plan.rollout_length
        self.burn_in = max(
            (x.steps_per_item - self.length for x in plan.replay_samplers), default=0
        )
        self.rows = self.burn_in + self.length
        # The rows of each column that are packed. An LSTM's state is far larger than a frame.
        self._packed_rows = [self.rows] * len(leaves)
        if plan.history == 1 and all(sampler.first_memory_only for sampler in plan.samplers):
            for index in jax.tree.leaves(self.indices.memory):
                self._packed_rows[index] = 1
        if plan.uses_replay:
            # Only the first priority is made of these, and the server does that.
            for index in jax.tree.leaves(self.indices.extras):
                self._packed_rows[index] = 1
        self._codecs = _Codecs()

    def pack(self, unroll: Unroll) -> bytes:
        """The number of frames of each image, and then the compressed columns and frames."""
        counts = (len(unroll.frames[i]) // image.frame_bytes for i, image in self.images.items())
        header = b"".join(count.to_bytes(_COUNT_BYTES, "little") for count in counts)
        pieces = [x[:n].tobytes() for x, n in zip(unroll.columns, self._packed_rows, strict=True)]
        pieces += [unroll.frames[index] for index in self.images]
        return header + self._codecs.compressor.compress(b"".join(pieces))

    def unpack(self, packed: bytes) -> Unroll:
        """Any thread may call this, and others can run while it decompresses."""
        compressed = memoryview(packed)[_COUNT_BYTES * len(self.images) :]
        raw, offset = self._codecs.decompressor.decompress(compressed), 0
        columns, frames = [], {}
        for like, rows in zip(self.columns, self._packed_rows, strict=True):
            columns.append(np.ndarray((rows, *like.shape), like.dtype, raw, offset))
            offset += columns[-1].nbytes
        for (index, image), count in zip(self.images.items(), self._counts(packed), strict=True):
            frames[index] = memoryview(raw)[offset : offset + count * image.frame_bytes]
            offset += count * image.frame_bytes
        return Unroll(columns, frames)

    def room_for(self, batch: Sequence[bytes]) -> tuple[int, ...]:
        """For each image, frames enough for any of these packed unrolls.

        Each size needs a compiled program of its own, so there are few, and one is the usual.
        """
        rooms = list(self.usual_room)
        for packed in batch if rooms else ():
            for position, count in enumerate(self._counts(packed)):
                while rooms[position] < count:
                    rooms[position] *= 2
        return tuple(rooms)

    @property
    def usual_room(self) -> tuple[int, ...]:
        return tuple(
            self.rows + x.depth * (1 + _USUAL_EPISODE_STARTS) for x in self.images.values()
        )

    def column_shapes(self, count: int, *, packed: bool) -> Rollout:
        """Of `columns_of` so many unrolls, which have been `packed` and unpacked, or have not."""
        rows = self._packed_rows if packed else [self.rows] * len(self.columns)
        pairs = zip(self.columns, rows, strict=True)
        shapes = [jax.ShapeDtypeStruct((n, count, *x.shape), x.dtype) for x, n in pairs]
        return jax.tree.unflatten(self._structure, shapes)

    def frame_shapes(self, count: int, room: Sequence[int]) -> dict[int, jax.ShapeDtypeStruct]:
        return {
            index: jax.ShapeDtypeStruct((count, frames, image.frame_bytes), np.uint8)
            for (index, image), frames in zip(self.images.items(), room, strict=True)
        }

    def columns_of(self, unrolls: Sequence[Unroll]) -> Rollout:
        """With leading axes (time, unroll)."""
        columns = [np.stack(x, axis=1) for x in zip(*(x.columns for x in unrolls), strict=True)]
        return jax.tree.unflatten(self._structure, columns)

    def batch(
        self, unrolls: Sequence[Unroll], room: Sequence[int] | None = None
    ) -> tuple[Rollout, dict[int, np.ndarray]]:
        """The columns, and the frames with leading axes (unroll, frame).

        The frames are padded to `room`, or else to the most that an unroll has.
        """
        frames = {}
        for position, (index, image) in enumerate(self.images.items()):
            own = [np.frombuffer(unroll.frames[index], np.uint8) for unroll in unrolls]
            size = room[position] * image.frame_bytes if room else max(map(len, own))
            padded = np.empty((len(unrolls), size), np.uint8)
            for row, values in zip(padded, own, strict=True):
                row[: len(values)] = values
            frames[index] = padded.reshape(len(unrolls), -1, image.frame_bytes)
        return self.columns_of(unrolls), frames

    def stacked(self, rollout: Rollout, frames: Mapping[int, Any]) -> Rollout:
        """From what `batch` gave, a rollout with whole images, in NumPy or on a device."""
        columns = jax.tree.leaves(rollout)
        for index, image in self.images.items():
            for side in (image.before, image.after):
                stacks = _stacks(frames[index], columns[side], image.depth)
                columns[side] = stacks.reshape(*columns[side].shape, *image.shape)
        xp = rollout.reward.__array_namespace__()
        rows = len(rollout.reward)
        columns = [x if len(x) == rows else xp.repeat(x, rows, axis=0) for x in columns]
        return jax.tree.unflatten(self._structure, columns)

    def _counts(self, packed: bytes) -> list[int]:
        starts = range(0, _COUNT_BYTES * len(self.images), _COUNT_BYTES)
        return [int.from_bytes(packed[start : start + _COUNT_BYTES], "little") for start in starts]


class _Codecs(threading.local):
    """Threads must not share these."""

    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(_COMPRESSION_LEVEL)
        self.decompressor = zstandard.ZstdDecompressor()


def _stacks(frames: Any, ends: Any, depth: int) -> Any:
    """For `ends` with axes (time, unroll), the `depth` frames of that unroll before each."""
    positions = ends[..., None] + np.arange(-depth, 0, dtype=np.int32)[None, None]
    if isinstance(frames, np.ndarray):
        return frames[np.arange(len(frames))[None, :, None], positions]
    # As a batched gather, it needs nothing from the other devices that share the unrolls.
    return jax.vmap(lambda own, rows: own[rows], (0, 1), 1)(frames, positions)
