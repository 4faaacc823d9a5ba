"""A text file, perhaps compressed, as slabs of UTF-8 that end where a row does."""

import codecs
import json
from collections.abc import Callable, Iterator
from typing import Any

from fulltilt.core.errors import InputError
from fulltilt.data import limits

_HEAD_BYTES, _SLAB_BYTES = 2_000_000, 8_000_000


class Text:
    def __init__(self, opener: Callable[[], Any], stored_bytes: int) -> None:
        self._open = opener
        self._most_bytes = max(limits.EXPANSION * stored_bytes, limits.EXPANSION_FLOOR)
        with opener() as file:
            raw = file.read(_HEAD_BYTES)
        self.is_short, self._encoding = len(raw) < _HEAD_BYTES, str(json.detect_encoding(raw))
        try:
            self.head = codecs.getincrementaldecoder(self._encoding)().decode(raw)
        except UnicodeDecodeError:
            # What spreadsheets on Windows write unless told otherwise.
            self._encoding, self.head = "cp1252", raw.decode("cp1252", "replace")
        if not self.head.strip():
            raise InputError("the file is empty. Save or download it again.")
        if "\0" in self.head[:4096] or raw.startswith((b"\x80", b"\x93NUMPY")):
            raise InputError(
                "this is not a format that fulltilt reads, and a pickle is never opened. Save it "
                "as CSV, Parquet or .npz, or give its arrays to Dataset.from_arrays."
            )

    def slabs(self, longest_row: int, quote: bytes | None) -> Iterator[memoryview]:
        """A line break between two of `quote` is inside a cell."""
        decoder = codecs.getincrementaldecoder(self._encoding)("replace")
        rest, total = bytearray(), 0
        with self._open() as file:
            while True:
                # Read straight to the place behind what was left over, which saves a copy.
                slab = bytearray(len(rest) + max(_SLAB_BYTES, len(rest)))
                slab[: len(rest)] = rest
                if not (size := file.readinto(memoryview(slab)[len(rest) :])):
                    break
                del slab[len(rest) + size :]
                total += size
                limits.require(total, self._most_bytes, "bytes once unpacked", "Unpack it first.")
                if self._encoding != "utf-8":
                    slab[len(rest) :] = decoder.decode(slab[len(rest) :]).encode()
                end = _last_row_end(slab, quote)
                rest = slab[end:]
                limits.require(len(rest), longest_row, "bytes in one row", "Write shorter rows.")
                if end:
                    yield memoryview(slab)[:end]
        if rest:
            yield memoryview(rest)


def _last_row_end(slab: bytearray, quote: bytes | None) -> int:
    newline = b"\n" if b"\n" in slab else b"\r"
    last = end = slab.rfind(newline) + 1
    if quote and quote in slab:
        inside = slab.count(quote, 0, end) % 2
        while inside and end and last - end < _SLAB_BYTES // 8:
            before = slab.rfind(newline, 0, end - 1) + 1
            inside, end = (inside + slab.count(quote, before, end)) % 2, before
        # A quote that never closes is part of some cell's text, as in 5" pipe.
        return last if inside else end
    return end
