"""Images on the host: each frame stored once, and compressed without loss.

Each environment has a stream of frames, and an image is a reference to where it ends there.
Consecutive stacks overlap in the stream. That is found by comparing them, so nothing is assumed
about how an environment stacks or pads. Frames are compressed in short chunks, and chunks are
sealed in segments, which never change and so are saved only once.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import zstandard

from fulltilt.core.spaces import Part
from fulltilt.replay.segments import SEALED, Segment, Spill

_SEGMENT_CHUNKS, _FEWEST_SEGMENT_CHUNKS = 1024, 32
# A reference is the environment, and the count of its frames up to the image's last. After this
# many, the count starts again from 1.
_WRAP = 2**32 - 1
REFERENCE = np.zeros(2, np.uint32)


def stack_depth(part: Part) -> int:
    """The frames in one image, if its first axis may be a frame stack."""
    channels_first = len(part.shape) == 3 and part.shape[0] < part.shape[2]
    return part.shape[0] if channels_first or len(part.shape) == 4 else 1


class ChunkRead(NamedTuple):
    """Some frames of one chunk. It stays valid whatever is stored later, so any thread may read."""

    # Compressed, or a copy of the frames of the chunk that is still open.
    chunk: bytes | memoryview | np.ndarray
    rows: np.ndarray
    # Where the first of them goes. The others follow it.
    destination: int


def decode(reads: Sequence[ChunkRead], out: np.ndarray) -> None:
    """Writes frames into the rows of `out`. Other threads can run meanwhile."""
    decompressor = zstandard.ZstdDecompressor()
    for chunk, rows, destination in reads:
        if not isinstance(chunk, np.ndarray):
            chunk = np.frombuffer(decompressor.decompress(chunk), np.uint8)
        out[destination : destination + len(rows)] = chunk.reshape(-1, out.shape[1])[rows]


class _Stream:
    """One environment's frames, in order."""

    def __init__(self, chunk_frames: int, frame_bytes: int) -> None:
        self.count = 0
        self.segments: dict[int, Segment] = {}
        # What is not yet sealed, and what is not yet compressed.
        self.chunks: list[bytes] = []
        self.frames = np.zeros((chunk_frames, frame_bytes), np.uint8)
        self.latest = b""


class Frames:
    """The compressed store of one image of the observation, in every environment."""

    def __init__(
        self, part: Part, envs: int, chunk_frames: int, spill: Spill | None = None
    ) -> None:
        self._spill = spill or Spill()
        self._depth, self._chunk_frames = stack_depth(part), chunk_frames
        self._frame_bytes = math.prod(part.shape) // self._depth
        self._streams = [_Stream(chunk_frames, self._frame_bytes) for _ in range(envs)]
        self._segment_chunks = max(_FEWEST_SEGMENT_CHUNKS, _SEGMENT_CHUNKS // envs)
        self._compressor, self._decompressor = (
            zstandard.ZstdCompressor(3),
            zstandard.ZstdDecompressor(),
        )

    @property
    def nbytes(self) -> int:
        return sum(
            sum(segment.data.nbytes for segment in stream.segments.values())
            + sum(map(len, stream.chunks))
            + stream.frames.nbytes
            for stream in self._streams
        )

    def add(self, env: int, image: np.ndarray) -> tuple[int, int]:
        """Stores an environment's next image, and returns a reference to it."""
        stream, size, raw = self._streams[env], self._frame_bytes, image.tobytes()
        if raw != stream.latest:
            moved_on = raw[:-size] == stream.latest[size:]
            for frame in image.reshape(self._depth, size)[-1 if moved_on else 0 :]:
                self._append(stream, frame)
            stream.latest = raw
        return env, (stream.count - 1) % _WRAP + 1

    def read(self, references: np.ndarray, out: np.ndarray) -> None:
        """Fills a contiguous array with the images. A count of 0 refers to none, and is skipped."""
        references, depth = references.reshape(-1, 2), self._depth
        stacks = out.reshape(len(references), depth, self._frame_bytes)
        # In order, a chunk that several images need is decoded once.
        order, decoded = np.lexsort(references.T[::-1]), (-1, -1)
        order = order[references[order, 1] > 0]
        for index, (env, end) in zip(order.tolist(), references[order].tolist(), strict=True):
            stream, done = self._streams[env], 0
            start = self._unwrapped(stream, end) - depth
            while done < depth:
                number, first = divmod(start + done, self._chunk_frames)
                if (env, number) != decoded:
                    decoded, chunk = (env, number), self._chunk(stream, number)
                count = min(depth - done, self._chunk_frames - first)
                stacks[index, done : done + count] = chunk[first : first + count]
                done += count

    def locate(self, references: np.ndarray) -> tuple[np.ndarray, list[ChunkRead]]:
        """How to read the images' distinct frames, and which of those each image is a stack of."""
        env, end = references.reshape(-1, 2).T.astype(np.int64)
        used, places = end > 0, np.zeros((len(end), self._depth), np.int32)
        counts = np.array([stream.count for stream in self._streams])[env]
        numbers = (counts - (counts - end) % _WRAP)[:, None] + np.arange(-self._depth, 0)[None]
        # One number stands for an environment, a chunk of it and a frame of that.
        span = (counts.max(initial=0) // self._chunk_frames + 1) * self._chunk_frames
        distinct, inverse = np.unique((env[:, None] * span + numbers)[used], return_inverse=True)
        places[used] = inverse.reshape(-1, self._depth)
        chunks, rows = np.divmod(distinct, self._chunk_frames)
        chunks, starts = np.unique(chunks, return_index=True)
        reads = []
        for key, start, own in zip(chunks, starts, np.split(rows, starts[1:]), strict=False):
            index, number = divmod(int(key), span // self._chunk_frames)
            stream = self._streams[index]
            packed = self._packed(stream, number)
            reads.append(ChunkRead(stream.frames.copy() if packed is None else packed, own, start))
        return places.reshape(*references.shape[:-1], self._depth), reads

    def drop_before(self, references: np.ndarray) -> None:
        """Frees the segments that neither these images nor any later ones need."""
        for env, end in references.tolist():
            stream = self._streams[env]
            first = (self._unwrapped(stream, end) - self._depth) // self._chunk_frames
            number = first // self._segment_chunks - 1
            while stream.segments.pop(number, None):
                number -= 1

    def to_arrays(self, prefix: str) -> dict[str, np.ndarray]:
        arrays = {}
        for env, stream in enumerate(self._streams):
            name = f"{prefix}.{env}"
            for number, segment in stream.segments.items():
                arrays[f"{SEALED}{name}.{number}.{segment.checksum:08x}"] = segment.data
            arrays |= {
                f"{name}.count": np.array(stream.count),
                f"{name}.chunks": Segment.joining(stream.chunks).data,
                f"{name}.frames": stream.frames.copy(),
                f"{name}.latest": np.frombuffer(stream.latest, np.uint8),
            }
        return arrays

    def restore(self, arrays: Mapping[str, np.ndarray], prefix: str) -> None:
        for env, stream in enumerate(self._streams):
            name = f"{prefix}.{env}"
            sealed = (key for key in arrays if key.startswith(f"{SEALED}{name}."))
            stream.segments = {
                int(key.split(".")[-2]): self._spill.keep(Segment.of(np.asarray(arrays[key])))
                for key in sealed
            }
            stream.chunks = Segment.of(arrays[f"{name}.chunks"]).items()
            stream.count, stream.frames = (
                int(arrays[f"{name}.count"]),
                arrays[f"{name}.frames"].copy(),
            )
            stream.latest = arrays[f"{name}.latest"].tobytes()

    def _append(self, stream: _Stream, frame: np.ndarray) -> None:
        stream.frames[stream.count % self._chunk_frames] = frame
        stream.count += 1
        if stream.count % self._chunk_frames == 0:
            # The copy frees the room that the compressor set aside for the worst case.
            stream.chunks.append(bytes(memoryview(self._compressor.compress(stream.frames.data))))
        if len(stream.chunks) == self._segment_chunks:
            number = stream.count // self._chunk_frames // self._segment_chunks - 1
            stream.segments[number] = self._spill.keep(Segment.joining(stream.chunks))
            stream.chunks = []

    def _packed(self, stream: _Stream, number: int) -> bytes | memoryview | None:
        """A compressed chunk, or None if it is the one that is still open."""
        open_number = stream.count // self._chunk_frames
        if number == open_number:
            return None
        segment, index = divmod(number, self._segment_chunks)
        is_sealed = segment < open_number // self._segment_chunks
        return stream.segments[segment].item(index) if is_sealed else stream.chunks[index]

    def _chunk(self, stream: _Stream, number: int) -> np.ndarray:
        if (packed := self._packed(stream, number)) is None:
            return stream.frames
        return np.frombuffer(self._decompressor.decompress(packed), np.uint8).reshape(
            self._chunk_frames, -1
        )

    @staticmethod
    def _unwrapped(stream: _Stream, end: int) -> int:
        return stream.count - (stream.count - end) % _WRAP
