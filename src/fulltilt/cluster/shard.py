"""A replay shard's process. It only holds segments of packed unrolls, and never loads JAX."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fulltilt.cluster.messages import Link
from fulltilt.replay.segments import Segment, Spill


class Put(NamedTuple):
    """Answered with None, as is the start of the process."""

    segment: int
    data: np.ndarray


class Drop(NamedTuple):
    segment: int


class Read(NamedTuple):
    """Answered with a list of the packed unrolls."""

    # A segment, and an index in it.
    places: list[tuple[int, int]]


@dataclass(frozen=True)
class ShardRole:
    spill_to: str | None

    def __call__(self, link: Link) -> None:
        spill, segments = Spill(self.spill_to), dict[int, Segment]()
        link.send(None)
        while True:
            message = link.receive()
            if isinstance(message, Put):
                segments[message.segment] = spill.keep(Segment.of(message.data))
                link.send(None)
            elif isinstance(message, Drop):
                del segments[message.segment]
            else:
                link.send([bytes(segments[number].item(index)) for number, index in message.places])
