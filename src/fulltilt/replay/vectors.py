"""Vector observations on the host, each stored once.

A step's next observation is the following step's observation, except where an episode ends. So each
environment has a stream of vectors, which takes between one and two for each step. Streams are cut
into pages of one pool. The pool is reserved for the worst case, and freed pages are used again
first, so the system never gives memory to the rest.
"""

import math
from collections.abc import Mapping

import numpy as np

from fulltilt.core.spaces import Part

_PAGE_VECTORS = 32


class Vectors:
    """The store of one part of the observation. References are as for `Frames`.

    Args:
        part: The shape and the dtype of a vector.
        envs: The number of environments.
        steps: The most steps of one environment that are ever held.
    """

    def __init__(self, part: Part, envs: int, steps: int) -> None:
        self._part = part
        # Each environment's pages, as a ring.
        self._table = np.zeros((envs, math.ceil(2 * steps / _PAGE_VECTORS) + 2), np.int64)
        # For each environment: the vectors that it has given, and the pages that it has freed.
        self._counts, self._freed = np.zeros((2, envs), np.int64)
        self._free_pages: list[int] = []
        self._touched_pages = 0
        self._pool = self._empty_pool()

    @property
    def nbytes(self) -> int:
        return self._pool[: self._touched_pages].nbytes + self._table.nbytes

    def add(self, envs: np.ndarray, before: np.ndarray, after: np.ndarray) -> np.ndarray:
        """Stores steps of distinct environments, with leading axes (time, environment).

        Returns:
            References to `before` and to `after`, with axes (2, time, environment, 2).
        """
        counts = self._counts[envs]
        previous = np.concatenate([self._pool[self._place(envs, counts)][None], after[:-1]])
        is_new = (_as_bytes(before) != _as_bytes(previous)).any(-1)
        is_new[0] |= counts == 0
        ends = counts + np.cumsum(is_new + 1, axis=0)
        had, needed = (np.ceil(x / _PAGE_VECTORS).astype(int) for x in (counts, ends[-1]))
        for index in np.flatnonzero(needed > had):
            for number in range(had[index], needed[index]):
                self._table[envs[index], number % self._table.shape[1]] = self._new_page()
        self._counts[envs] = ends[-1]

        references = np.empty((2, *ends.shape, 2), np.uint32)
        references[..., 0], references[0, ..., 1], references[1, ..., 1] = envs, ends - 1, ends
        self._pool[self._place(envs, ends)] = after
        self._pool[self._place(*references[0][is_new].T)] = before[is_new]
        return references

    def read(self, references: np.ndarray, out: np.ndarray) -> None:
        """Fills an array with the vectors that an array of shape (n, 2) refers to."""
        page, row = self._place(*references.T)
        vectors = self._pool.reshape(-1, *self._part.shape)
        np.take(vectors, page * _PAGE_VECTORS + row, axis=0, out=out, mode="clip")

    def drop_before(self, references: np.ndarray) -> None:
        """Frees the pages that neither these vectors nor any later ones are in."""
        envs, ends = references.astype(np.int64).T
        first_pages = (ends - 1) // _PAGE_VECTORS
        for index in np.flatnonzero(first_pages > self._freed[envs]):
            env = envs[index]
            numbers = np.arange(self._freed[env], first_pages[index])
            self._free_pages += self._table[env, numbers % self._table.shape[1]].tolist()
            self._freed[env] = first_pages[index]

    def to_arrays(self, prefix: str) -> dict[str, np.ndarray]:
        return {
            f"{prefix}.pool": self._pool[: self._touched_pages],
            f"{prefix}.table": self._table.copy(),
            f"{prefix}.counts": self._counts.copy(),
            f"{prefix}.freed": self._freed.copy(),
            f"{prefix}.free_pages": np.array(self._free_pages, np.int64),
        }

    def restore(self, arrays: Mapping[str, np.ndarray], prefix: str) -> None:
        self._table, self._counts, self._freed = (
            arrays[f"{prefix}.{name}"].copy() for name in ("table", "counts", "freed")
        )
        self._free_pages = arrays[f"{prefix}.free_pages"].tolist()
        self._pool, self._touched_pages = self._empty_pool(), len(arrays[f"{prefix}.pool"])
        self._pool[: self._touched_pages] = arrays[f"{prefix}.pool"]

    def _empty_pool(self) -> np.ndarray:
        return np.zeros((self._table.size, _PAGE_VECTORS, *self._part.shape), self._part.dtype)

    def _place(self, envs: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The page and the row of the last of an environment's first `ends` vectors."""
        number, row = np.divmod(ends.astype(np.int64) - 1, _PAGE_VECTORS)
        return self._table[envs, number % self._table.shape[1]], row

    def _new_page(self) -> int:
        if self._free_pages:
            return self._free_pages.pop()
        self._touched_pages += 1
        return self._touched_pages - 1


def _as_bytes(vectors: np.ndarray) -> np.ndarray:
    """Comparing bytes tells 0.0 from -0.0, so what is read is exactly what was stored."""
    return np.ascontiguousarray(vectors).reshape(*vectors.shape[:2], -1).view(np.uint8)
