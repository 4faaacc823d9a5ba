"""Fitting an ensemble whose members each learn from a random half of the episodes.

Their standard deviation is then the standard error of their mean, and every episode has members
that never saw it.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import numpy as np
from jaxtyping import PyTree

from fulltilt.data import episodes
from fulltilt.kernels import instructions, library
from fulltilt.system import backend, memory, processor, trees

Result = TypeVar("Result")

# With fewer episodes than this, the halves are made of stretches of time.
_MIN_EPISODES = 10


class Members:
    """Runs a function for each member, on as many cores as there are.

    Attributes:
        halves: For each member, the mask of its rows. Members come in complementary pairs.
        columns: For each member, the log's arrays on its device.
    """

    def __init__(self, count: int, columns: PyTree, ended: np.ndarray, seed: int) -> None:
        self.count, self.halves, self._seed = count, _halves(count, ended, seed), seed
        default = backend.find_devices("auto")[0]
        self._devices, self._kernels = [default], None
        if default.platform == "cpu":
            # Networks this small run best with a core each.
            cores = range(min(processor.cores(), count))
            self._devices = [backend.cpu(1, f"member {index}") for index in cores]
            built = next(filter(library.is_ready, instructions.runnable()), None)
            self._kernels = library.Native(built, 1) if built else None
        self.require_room(columns, "The dataset", "Use fewer episodes.")
        placed = [jax.device_put(columns, device) for device in self._devices]
        self.columns = [placed[member % len(placed)] for member in range(count)]

    def require_room(self, arrays: PyTree, what: str, remedy: str, copies: int = 1) -> None:
        available = backend.available_bytes(self._devices[0])
        memory.require(copies * trees.size_in_bytes(arrays), available, what, remedy)

    def seed(self, member: int) -> np.uint32:
        return np.uint32((self._seed * self.count + member) % 2**32)

    def rows(self, mask: np.ndarray) -> tuple[np.ndarray, np.int32]:
        """The rows of a mask, repeated to a size that all members share, and their number."""
        rows = np.flatnonzero(mask).astype(np.int32)
        return np.resize(rows, len(mask)), np.int32(len(rows))

    def compiled(self, function: Callable) -> Callable:
        """`function`, with a member's number before its arguments. It runs on that one's device."""
        programs: dict[Any, Callable] = {}

        def call(member: int, *arguments: PyTree) -> PyTree:
            device = self._devices[member % len(self._devices)]
            shapes = tuple(np.shape(x) for x in jax.tree.leaves(arguments))
            if (device, shapes) not in programs:
                with library.using(self._kernels):
                    # JAX would otherwise reuse a trace that was made without the kernels.
                    programs[device, shapes] = backend.compile_for(
                        device, lambda *given: function(*given), *arguments
                    )
            return jax.block_until_ready(programs[device, shapes](*arguments))

        return call

    def map(self, work: Callable[[int], Result]) -> list[Result]:
        workers = len(self._devices)
        with ThreadPoolExecutor(workers) as pool:
            shares = pool.map(
                lambda i: list(map(work, range(i, self.count, workers))), range(workers)
            )
            done = list(shares)
        return [done[member % workers][member // workers] for member in range(self.count)]


def _halves(count: int, ended: np.ndarray, seed: int) -> list[np.ndarray]:
    sizes = episodes.lengths(ended)
    group = np.repeat(np.arange(len(sizes)), sizes)
    if len(sizes) < _MIN_EPISODES:
        stretches = min(4 * _MIN_EPISODES, len(ended))
        group = np.arange(len(ended)) * stretches // len(ended)
    random, halves = np.random.default_rng(seed), []
    for _ in range(count // 2):
        half = (random.permutation(group[-1] + 1) % 2 == 0)[group]
        halves += [half, ~half]
    return halves
