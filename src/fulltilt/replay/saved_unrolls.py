"""A replay of packed unrolls in a checkpoint. The names here are part of the format."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fulltilt.replay.segments import SEALED, Segment
from fulltilt.system.files import Arrays

COUNT, _PRIORITIES, _OPEN = "unrolls.count", "unrolls.priorities", "unrolls.open"
_SEGMENTS = f"{SEALED}unrolls."
# A segment is freed whole, and each is a file in a checkpoint.
_FEWEST_SEGMENTS, _LARGEST_SEGMENT = 32, 256


class SavedUnrolls(NamedTuple):
    # The unrolls that have ever been added. They are numbered from 0.
    added: int
    # By number, modulo the capacity. One that was lost has 0.
    priorities: np.ndarray
    # The arrays that hold the sealed segments, oldest first, and the unrolls after those.
    segment_names: dict[int, str]
    open: list[bytes]


def segment_size(capacity: int) -> int:
    """The unrolls in each segment of a replay that holds so many."""
    return max(1, min(capacity // _FEWEST_SEGMENTS, _LARGEST_SEGMENT))


def segment_name(number: int, segment: Segment) -> str:
    return f"{_SEGMENTS}{number}.{segment.checksum:08x}"


def to_arrays(count: int, priorities: np.ndarray, unsealed: Sequence[bytes]) -> Arrays:
    """All but the sealed segments."""
    packed = Segment.joining(unsealed).data
    return {COUNT: np.array(count), _PRIORITIES: priorities.copy(), _OPEN: packed}


def from_arrays(arrays: Arrays) -> SavedUnrolls:
    names = {int(name.split(".")[-2]): name for name in arrays if name.startswith(_SEGMENTS)}
    unsealed = Segment.of(arrays[_OPEN]).items()
    return SavedUnrolls(
        int(arrays[COUNT]), arrays[_PRIORITIES], dict(sorted(names.items())), unsealed
    )


def packed_unrolls(arrays: Arrays) -> Iterator[bytes]:
    """Every unroll that could be drawn, oldest first."""
    saved = from_arrays(arrays)
    capacity = len(saved.priorities)
    for number, name in saved.segment_names.items():
        expired = max(0, saved.added - capacity - number * segment_size(capacity))
        yield from Segment.of(np.asarray(arrays[name])).items()[expired:]
    yield from saved.open
