"""Gathering the steps of asynchronous environments into whole unrolls."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fulltilt.replay.unrolls import ImageColumns, Unroll, UnrollFormat


class Finished(NamedTuple):
    env: int
    unroll: Unroll
    # For each step after the burn-in, the number of updates behind the policy that acted.
    versions: np.ndarray


class UnrollQueue:
    """One unroll in progress for each environment, and a first-in, first-out queue of full ones.

    Args:
        layout: The columns, and the length of an unroll.
        envs: The number of environments.
        burn_in: How many of the steps before an unroll it begins with. If there were none, its
            own first step stands in for them.
    """

    def __init__(self, layout: UnrollFormat, envs: int, burn_in: int = 0) -> None:
        self._length, self._burn_in = layout.length, burn_in
        rows = burn_in + layout.length
        self._columns = [np.zeros((envs, rows, *x.shape), x.dtype) for x in layout.columns]
        self._versions = np.zeros((envs, rows), np.int64)
        self._first = self._columns[layout.indices.step.first]
        self._images = layout.images
        self._frames = {index: [bytearray() for _ in range(envs)] for index in layout.images}
        self._rows, self._has_burn_in = np.full(envs, burn_in), np.zeros(envs, bool)
        # The unrolls that each environment has finished.
        self.counts = np.zeros(envs, np.int64)
        self.finished: deque[Finished] = deque()

    def __len__(self) -> int:
        return len(self.finished)

    def start_rows(self, envs: np.ndarray, values: Sequence[ArrayLike], version: int) -> None:
        """Writes the first columns: what is known before the step."""
        rows, values = self._rows[envs], list(values)
        self._versions[envs, rows] = version
        images = {i: values[image.before] for i, image in self._images.items()}
        for image in self._images.values():
            values[image.before] = 0
        for column, value in zip(self._columns, values, strict=False):
            column[envs, rows] = value
        for index, image in self._images.items():
            frames, stacks = self._frames[index], np.asarray(images[index])
            # Any other observation is the one that the step before led to.
            for position in np.flatnonzero(self._first[envs, rows]):
                _append(frames[envs[position]], stacks[position], image)
            ends = [len(frames[env]) // image.frame_bytes for env in envs.tolist()]
            self._columns[image.before][envs, rows] = ends

    def finish_rows(self, envs: np.ndarray, values: Sequence[ArrayLike]) -> None:
        """Writes the last columns: what the step gave."""
        rows, values, skipped = self._rows[envs], list(values), len(self._columns) - len(values)
        for index, image in self._images.items():
            pairs = zip(envs.tolist(), np.asarray(values[image.after - skipped]), strict=True)
            ends = [_append(self._frames[index][env], stack, image) for env, stack in pairs]
            values[image.after - skipped] = ends
        for column, value in zip(self._columns[skipped:], values, strict=True):
            column[envs, rows] = value
        self._rows[envs] = rows + 1
        for env in envs[rows + 1 == self._burn_in + self._length].tolist():
            self._finish(env)

    def discard(self, envs: np.ndarray) -> int:
        """Drops these unrolls in progress, and returns the number of steps that were in them."""
        lost = int((self._rows[envs] - self._burn_in).sum())
        self._rows[envs], self._has_burn_in[envs] = self._burn_in, False
        for frames in self._frames.values():
            for env in envs:
                frames[env] = bytearray()
        return lost

    def _finish(self, env: int) -> None:
        burn_in, length = self._burn_in, self._length
        columns = [column[env].copy() for column in self._columns]
        if burn_in:
            for stored, column in zip(self._columns, columns, strict=True):
                if not self._has_burn_in[env]:
                    column[:burn_in] = column[burn_in]
                stored[env, :burn_in] = column[length:]
        frames = {index: own[env] for index, own in self._frames.items()}
        for index, image in self._images.items():
            # The next unroll keeps the frames from its own first observation on.
            first_end = columns[image.before][length] if burn_in else columns[image.after][-1]
            dropped = int(first_end) - image.depth
            self._frames[index][env] = frames[index][dropped * image.frame_bytes :]
            for side in (image.before, image.after):
                self._columns[side][env, :burn_in] -= dropped
        versions = self._versions[env, burn_in:].copy()
        self.finished.append(Finished(env, Unroll(columns, frames), versions))
        self._rows[env], self._has_burn_in[env] = burn_in, True
        self.counts[env] += 1


def _append(frames: bytearray, stack: np.ndarray, image: ImageColumns) -> int:
    """Makes `frames` end with this stack, and returns their number.

    The overlap is found by comparing, so nothing is assumed about how an environment stacks.
    """
    raw, size = stack.reshape(-1).data, image.frame_bytes
    frames.extend(raw[-size:] if frames.endswith(raw[:-size]) else raw)
    return len(frames) // size
