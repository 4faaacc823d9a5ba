"""Gathering the steps of asynchronous environments into whole unrolls."""

from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fulltilt.envs.workers.asynchronous import as_index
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
        self._first_column = layout.indices.step.first
        self._images = layout.images
        self._frames = {index: [bytearray() for _ in range(envs)] for index in layout.images}
        self._rows, self._has_burn_in = [burn_in] * envs, [False] * envs
        # The unrolls that each environment has finished.
        self.counts = np.zeros(envs, np.int64)
        self.finished: deque[Finished] = deque()

    def __len__(self) -> int:
        return len(self.finished)

    def start_rows(self, envs: np.ndarray, values: Sequence[Any], version: int) -> None:
        """Writes the first columns: what is known before the step. `envs` are in order."""
        place, values = self._next_rows(envs), list(values)
        self._versions[place] = version
        for index, image in self._images.items():
            frames, stacks, ends = self._frames[index], values[image.before], []
            for position, env in enumerate(envs.tolist()):
                # Any other observation is the one that the step before led to.
                if values[self._first_column][position]:
                    _append(frames[env], stacks[position], image)
                ends.append(len(frames[env]) // image.frame_bytes)
            values[image.before] = ends
        for column, value in zip(self._columns, values, strict=False):
            column[place] = value

    def finish_rows(self, envs: np.ndarray, values: Sequence[Any]) -> None:
        """Writes the last columns: what the step gave."""
        place, values = self._next_rows(envs), list(values)
        skipped, members = len(self._columns) - len(values), envs.tolist()
        for index, image in self._images.items():
            frames, pairs = (
                self._frames[index],
                zip(members, values[image.after - skipped], strict=True),
            )
            values[image.after - skipped] = [_append(frames[env], x, image) for env, x in pairs]
        for column, value in zip(self._columns[skipped:], values, strict=True):
            column[place] = value
        for env in members:
            self._rows[env] += 1
            if self._rows[env] == self._burn_in + self._length:
                self._finish(env)

    def discard(self, envs: np.ndarray) -> int:
        """Drops these unrolls in progress, and returns the number of steps that were in them."""
        lost = 0
        for env in envs.tolist():
            lost += self._rows[env] - self._burn_in
            self._rows[env], self._has_burn_in[env] = self._burn_in, False
            for frames in self._frames.values():
                frames[env] = bytearray()
        return lost

    def _next_rows(self, envs: np.ndarray) -> tuple[Any, Any]:
        """An index of each column. For one worker's environments it is a quick one."""
        rows = [self._rows[env] for env in envs.tolist()]
        return (as_index(envs), rows[0]) if min(rows) == max(rows) else (envs, np.array(rows))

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
