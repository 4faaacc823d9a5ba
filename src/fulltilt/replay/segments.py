"""Segments: runs of compressed items that never change, and so are saved or moved only once."""

import mmap
import tempfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import IO, NamedTuple, Self

import numpy as np

from fulltilt.core.errors import InputError

# In a checkpoint, arrays whose names begin with this never change.
SEALED = "sealed."
# Each spill file holds a descriptor, so later ones are larger.
_FIRST_FILE_BYTES, _LARGEST_FILE_BYTES, _GROWTH = 16_000_000, 4_000_000_000, 1.1


class Segment(NamedTuple):
    """Its bytes are the items' offsets, as uint32, and then the items."""

    data: np.ndarray
    offsets: np.ndarray
    checksum: int

    @classmethod
    def of(cls, data: np.ndarray) -> Self:
        offsets = data[: data[:4].view("<u4")[0]].view("<u4")
        return cls(data, offsets.copy(), zlib.crc32(data.data))

    @classmethod
    def joining(cls, items: Sequence[bytes]) -> Self:
        offsets = np.cumsum([4 * len(items) + 4, *map(len, items)]).astype("<u4")
        return cls.of(np.frombuffer(b"".join([offsets.tobytes(), *items]), np.uint8))

    def item(self, index: int) -> memoryview:
        return self.data.data[self.offsets[index] : self.offsets[index + 1]]

    def items(self) -> list[bytes]:
        return [bytes(self.item(index)) for index in range(len(self.offsets) - 1)]


class Spill:
    """Moves segments to files in a folder, or with no folder leaves them in memory.

    The files are mapped, so the system caches as much of them as there is spare memory for. They
    have no names, and each is freed with the last of its segments, or when the process ends.
    """

    def __init__(self, folder: str | None = None) -> None:
        self._folder = None if folder is None else Path(folder).expanduser()
        self._file: IO[bytes] | None = None
        self._mapped, self._used = np.zeros(0, np.uint8), 0
        if self._folder:
            # A folder that cannot be used is refused now, and not once replay has grown.
            self.keep(Segment.joining([]))

    def keep(self, segment: Segment) -> Segment:
        """The same segment, in the place where it is to stay."""
        if self._folder is None:
            return segment
        size = segment.data.nbytes
        try:
            if self._file is None or self._used + size > len(self._mapped):
                self._file = self._next_file(self._folder, size)
            # Writing through the map would turn a full disk into a crash.
            self._file.write(segment.data.data)
            self._file.flush()
        except OSError as error:
            raise InputError(
                f"Cannot spill replay to {self._folder}: {error.strerror or error}. Free some "
                "space there, or train with another spill_to or a lower buffer_size."
            ) from error
        self._used += size
        return segment._replace(data=self._mapped[self._used - size : self._used])

    def close(self) -> None:
        """The segments stay readable, since a map has a descriptor of its own."""
        if self._file:
            self._file.close()
            self._file = None

    def _next_file(self, folder: Path, least: int) -> IO[bytes]:
        self.close()
        grown = min(int(_GROWTH * len(self._mapped)), _LARGEST_FILE_BYTES)
        size = max(least, _FIRST_FILE_BYTES, grown)
        folder.mkdir(parents=True, exist_ok=True)
        file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        file.truncate(size)
        mapped = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ)
        self._mapped, self._used = np.frombuffer(mapped, np.uint8), 0
        return file
