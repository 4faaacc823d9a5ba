"""A text file, perhaps compressed, read in chunks that end where a row does."""

import io
from collections.abc import Callable, Iterator
from typing import Any

import chardet

from fulltilt.core.errors import InputError
from fulltilt.data.io import limits

_HEAD_BYTES, _CHUNK_CHARACTERS = 2_000_000, 8_000_000
# A table has too few words to tell other code pages from the one of Western spreadsheets.
_ENCODINGS = (
    *("utf-8", "utf-8-sig", "cp1252"),
    *("utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
)


class Text:
    """The text that `opener` gives as bytes. `head` is its start, or all of it if `is_short`."""

    def __init__(self, opener: Callable[[], Any], stored_bytes: int) -> None:
        self._open = opener
        self._max_bytes = max(limits.EXPANSION * stored_bytes, limits.EXPANSION_FLOOR)
        with opener() as file:
            raw = file.read(_HEAD_BYTES)
        detected = chardet.detect(raw, max_bytes=_HEAD_BYTES, include_encodings=_ENCODINGS)
        self._encoding = detected["encoding"] or "utf-8"
        self.head, self.is_short = raw.decode(self._encoding, "replace"), len(raw) < _HEAD_BYTES
        if not self.head.strip():
            raise InputError("the file is empty. Save or download it again.")
        if "\0" in self.head[:4096] or raw.startswith((b"\x80", b"\x93NUMPY")):
            raise InputError(
                "this is not a format that fulltilt reads, and a pickle is never opened. Save it "
                "as CSV, Parquet or .npz, or give its arrays to Dataset.from_arrays."
            )

    def chunks(self, max_row: int, *, start: int = 0, quoted: bool = False) -> Iterator[str]:
        """Whole rows from character `start` on. If `quoted`, an open quote continues a row."""
        with io.TextIOWrapper(self._open(), self._encoding, "replace", newline="") as file:
            file.read(start)
            while chunk := file.read(_CHUNK_CHARACTERS):
                in_quotes = quoted and '"' in chunk and chunk.count('"') % 2 == 1
                lines, added = [chunk], 0
                # A quote that never closes, as in 5" pipe, is given up on after `max_row`.
                while added < max_row and (line := file.readline(max_row + 1)):
                    limits.require(len(line), max_row, "bytes in one row", "Write shorter rows.")
                    lines.append(line)
                    added += len(line)
                    in_quotes ^= quoted and line.count('"') % 2 == 1
                    if not in_quotes:
                        break
                unpacked = file.buffer.tell()
                limits.require(unpacked, self._max_bytes, "bytes once unpacked", "Unpack it first.")
                yield "".join(lines)
