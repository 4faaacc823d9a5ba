"""Compressed replay on the host, for a learner on a GPU or one that has asynchronous workers.

A batch's stacks share most of their frames, so each frame is sent once and the device stacks them.
Frames are decoded and sent by other threads, while the main one collects and the device learns.
"""

import math
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, PyTree

from fulltilt.core.experience import Rollout
from fulltilt.engine.blocks import Block
from fulltilt.engine.loops.host_frames import HostReplayLoop
from fulltilt.replay.frames import ChunkRead, decode
from fulltilt.system import processor

_MOST_DECODERS = 8
# An episode that begins inside an item adds frames. If this is too little room, it grows.
_SPARE_ROOM, _GROWTH = 1.04, 1.5


class Sent(NamedTuple):
    """A round's batches as the device is given them."""

    # In the place of each image, the rows of `frames` that it is a stack of.
    batches: PyTree
    # For each part that is an image, its distinct frames and then padding.
    frames: dict[int, Any]


class SingleFramesLoop(HostReplayLoop):
    def close(self) -> None:
        super().close()
        for pool in (self._sender, self._decoders):
            pool.shutdown(cancel_futures=True)

    def _sent_shapes(self, batches: PyTree) -> Sent:
        self._threads = min(_MOST_DECODERS, processor.cores())
        self._sender = ThreadPoolExecutor(1, "fulltilt-sender")
        self._decoders = ThreadPoolExecutor(self._threads, "fulltilt-decoder")
        # A round with no update reads no frames, and is given those that were sent last.
        self._latest_frames: dict[int, Array] = {}
        replay, history = self.replay, self.program.spec.history
        items = replay.updates_per_round * replay.batch_size
        steps = self.program.replay_sampler.steps_spanned + history - 1
        return Sent(*replay.observations.single_frame_shapes(batches, items, steps, _SPARE_ROOM))

    def _batch(self, given: Sent, index: Array) -> PyTree:
        return self.replay.observations.stacked(super()._batch(given.batches, index), given.frames)

    def _prepare(self, rollouts: Rollout, count: int) -> Any:
        with self.clock.phase("replay"):
            (batches, reads), priorities = self.replay.feed(
                self.program.to_store(rollouts),
                self.iteration,
                count,
                self.replay.observations.located,
            )
        self._make_room(reads)
        sending = self._sender.submit(self._send, batches, reads, self.input_shapes.frames)
        return self.compiled_block, sending, priorities

    def _learn(self, work: tuple[Block, Future, np.ndarray], first: int, count: int) -> list[Array]:
        block, sending, priorities = work
        return super()._learn((block, sending.result(), priorities), first, count)

    def _make_room(self, reads: dict[int, list[ChunkRead]]) -> None:
        """Compiles for more frames if these do not fit, as happens with very short episodes."""
        shapes = dict(self.input_shapes.frames)
        for part, shape in shapes.items():
            if (needed := sum(len(read.rows) for read in reads[part])) > shape.shape[0]:
                room = max(needed, math.ceil(_GROWTH * shape.shape[0]))
                shapes[part] = jax.ShapeDtypeStruct((room, *shape.shape[1:]), shape.dtype)
        if shapes != self.input_shapes.frames:
            self.input_shapes = self.input_shapes._replace(frames=shapes)
            with self.clock.phase("compile"):
                self._compile(self._carried_shapes)

    def _send(self, batches: PyTree, reads: dict[int, list[ChunkRead]], shapes: PyTree) -> Sent:
        for part, shape in shapes.items():
            latest = self._latest_frames.get(part)
            if reads[part] or latest is None or latest.shape != shape.shape:
                frames = np.zeros(shape.shape, shape.dtype)
                shares = [reads[part][i :: self._threads] for i in range(self._threads)]
                list(self._decoders.map(decode, shares, [frames] * self._threads))
                self._latest_frames[part] = jax.device_put(frames, self.device)
        return Sent(jax.device_put(batches, self.device), dict(self._latest_frames))
