"""JSON with an object on each line, or one list of objects. An object is a step, or a batch."""

import itertools
import json
import re
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from fulltilt.core.errors import InputError
from fulltilt.data.io import limits
from fulltilt.data.io.tables import records, rllib
from fulltilt.data.io.tables.table import SAMPLE_ROWS, RowBatch
from fulltilt.data.io.tables.text import Text
from fulltilt.system.json_values import Json

_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


class JsonTable:
    """The `Table` of a JSON file."""

    format = "JSON"
    decimal: str | None = None

    def __init__(self, text: Text) -> None:
        self._text, self.notes = text, list[str]()
        first = next(self.batches((), ()), None)
        self.sample: dict[str, pa.Array] = dict(first.columns) if first else {}
        self.names = list(self.sample)

    def batches(self, names: Sequence[str], numeric: Sequence[str]) -> Iterator[RowBatch]:
        """Batches of these columns, or of every column if none is named."""
        for batched, group in itertools.groupby(self._records(), lambda x: rllib.is_batch(x[1])):
            if batched:
                yield from (rllib.batch(record, place, names) for place, record in group)
            while rows := list(itertools.islice(group, SAMPLE_ROWS)):
                places, objects = zip(*rows, strict=True)
                yield RowBatch(records.columns(objects, names), places.__getitem__)

    def _records(self) -> Iterator[tuple[str, dict[str, Json]]]:
        """Each object, with its place in the file in words."""
        chunks = map(str.encode, self._text.chunks(limits.JSON_LINE_BYTES))
        if re.match(r"\s*(\[|\{\s*[\r\n])", self._text.head):
            whole = bytearray()
            for chunk in chunks:
                whole += chunk
                remedy = "Write one object on each line."
                limits.require(len(whole), limits.JSON_LINE_BYTES, "bytes in one value", remedy)
            value = _parsed(bytes(whole), 1)
            items = enumerate(value if isinstance(value, list) else [value], 1)
            found = ((f"item {number}", item) for number, item in items)
        else:
            lines = enumerate((line for chunk in chunks for line in chunk.splitlines()), 1)
            found = ((f"row {n}", _parsed(line, n)) for n, line in lines if line.strip())
        for place, record in found:
            if not isinstance(record, dict):
                raise InputError(f"{place} is not a JSON object. Give one for each step.")
            yield place, record


def _parsed(data: bytes, first_line: int) -> Json:
    """Parses JSON, after checking that it is not nested too deeply."""
    if data.count(b"[") + data.count(b"{") > limits.NESTING:
        brackets = re.sub(rb'"(?:[^"\\]++|\\.)*+"', b"", data).translate(None, _NOT_BRACKETS)
        opens = np.isin(np.frombuffer(brackets, np.uint8), list(b"[{"))
        limits.require_shallow(int(np.cumsum(2 * opens - 1).max(initial=0)))
    try:
        return json.loads(data.decode())
    except ValueError as error:
        line, column = getattr(error, "lineno", 1), getattr(error, "colno", 1)
        raise InputError(
            f"row {first_line + line - 1}, column {column} is not valid JSON "
            f"({getattr(error, 'msg', error)}). Correct that line."
        ) from error
