"""CSV as people save it. Arrow parses each slab, and Python's own reader any that Arrow cannot."""

import contextlib
import csv
import io
import itertools
import re
from collections.abc import Iterator, Sequence

import pyarrow as pa
from pyarrow import csv as arrow_csv

from fulltilt.core.errors import InputError
from fulltilt.data import limits, roles
from fulltilt.data.reading import Reading
from fulltilt.data.tables import cells
from fulltilt.data.tables.table import SAMPLE_ROWS, Batch, counted_from
from fulltilt.data.tables.text import Text

_SEPARATORS = ",;\t|"
_HEADER_WITHIN = 50


class CsvTable:
    format = "CSV"

    def __init__(self, text: Text, reading: Reading) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), limits.ROW_BYTES))
        self._text, self.notes = text, list[str]()
        self._separator, header = _find_header(text.head, reading)
        rows = list(itertools.islice(_rows(text.head, self._separator), header + SAMPLE_ROWS))
        names = [name.strip() for name in rows[header]]
        limits.require(len(names), limits.COLUMNS, "columns", "Put vectors in cells, as lists.")
        if not any(re.search(r"[^\W\deE]", name) for name in names):
            raise InputError("it has no header. Add a first row that names the columns.")
        if self._separator == " " and names[0] == "#":
            # NumPy's savetxt writes the header as a comment.
            del names[0]
        self.names, self._header = names, rows[header]
        if any(map(_filled, rows[:header])):
            self.notes.append(f"Took row {header + 1} for the header, and skipped those above.")
        self._skipped, body = header + 1, rows[header + 1 : None if text.is_short else -1]
        if any(map(_has_number, body[1:])) and _filled(body[0]) and not _has_number(body[0]):
            self.notes.append(f"Skipped row {header + 2}, which has no numbers, as units.")
            self._skipped, body = header + 2, body[1:]
        whole = [row for row in body if len(row) >= self._width and row != self._header]
        self.sample = self._as_text(whole, names)
        self.decimal = cells.decimal_mark(self.sample.values(), reading, self._separator)

    def batches(self, names: Sequence[str], numeric: Sequence[str]) -> Iterator[Batch]:
        keys = {name: str(self.names.index(name)) for name in names}
        types = {
            key: pa.float64() if name in numeric else pa.string() for name, key in keys.items()
        }
        convert = arrow_csv.ConvertOptions(
            column_types=types,
            include_columns=list(types),
            decimal_point=self.decimal or ".",
            null_values=[""],
        )
        header = [str(i) for i in range(len(self.names))]
        first, skip = self._skipped + 1, self._skipped
        for slab in self._text.slabs(limits.ROW_BYTES, b'"'):
            if skip:
                slab, skip = self._after(slab, skip), 0
            parse = arrow_csv.ParseOptions(
                delimiter=self._separator,
                ignore_empty_lines=False,
                newlines_in_values=b'"' in slab.obj,  # type: ignore[operator]
            )
            try:
                read = arrow_csv.ReadOptions(column_names=header)
                table = arrow_csv.read_csv(pa.py_buffer(slab), read, parse, convert)
                columns = {name: table[key].combine_chunks() for name, key in keys.items()}
            except pa.ArrowInvalid:
                columns = self._as_text(self._even(slab, first), names)
            yield Batch(columns, counted_from(first))
            first += len(columns[names[0]])

    @property
    def _width(self) -> int:
        return max(i for i, name in enumerate(self.names) if name) + 1

    def _after(self, slab: memoryview, rows: int) -> memoryview:
        stream = io.StringIO(self._text.head, newline="")
        list(itertools.islice(_rows(stream, self._separator), rows))
        return slab[len(self._text.head[: stream.tell()].encode()) :]

    def _even(self, slab: memoryview, first: int) -> list[list[str]]:
        """Rows of the header's width. Comments and repeats of the header become blank."""
        rows, width = list(_rows(str(slab, "utf-8", "replace"), self._separator)), self._width
        for index, row in enumerate(rows):
            is_comment = len(row) < width and "".join(row).lstrip().startswith("#")
            if not _filled(row) or is_comment or row == self._header:
                rows[index] = [""] * width
            elif len(row) < width or _filled(row[len(self.names) :]):
                near = (
                    f"ends at column {self.names[len(row) - 1]!r}"
                    if len(row) < width
                    else (f"goes on past column {self.names[width - 1]!r}")
                )
                raise InputError(
                    f"row {first + index} has {len(row)} cells and {near}, but the header has "
                    f"{width}. Correct that row, and quote any cell that holds {self._separator!r}."
                )
        return rows

    def _as_text(self, rows: list[list[str]], names: Sequence[str]) -> dict[str, pa.Array]:
        places = {name: self.names.index(name) for name in names if name or not self.names[0]}
        return {name: pa.array([row[i] for row in rows], pa.string()) for name, i in places.items()}


def _rows(text: str | io.StringIO, separator: str) -> Iterator[list[str]]:
    stream = io.StringIO(text, newline="") if isinstance(text, str) else text
    try:
        yield from csv.reader(stream, delimiter=separator, skipinitialspace=True)
    except csv.Error as error:
        raise InputError(f"it cannot be read as CSV ({error}). Look for an open quote.") from error


def _filled(row: list[str]) -> bool:
    return any(cell.strip() for cell in row)


def _has_number(row: list[str]) -> bool:
    return any(re.match(r"[\s\[(+\-\u2212.,]*\d+(?![\d\s]*/)", cell) for cell in row)


def _first_rows(head: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    return enumerate(itertools.islice(_rows(head, separator), _HEADER_WITHIN))


def _spaced(head: str) -> Iterator[tuple[int, list[str]]]:
    """The rows that could head a table with only spaces between its columns.

    Titles have spaces too, so the next row must have about as many cells, and mostly numbers.
    """
    # Quotes that are sound between commas may never close between spaces.
    with contextlib.suppress(InputError):
        for (index, row), (_, below) in itertools.pairwise(_first_rows(head, " ")):
            names, values = ([x for x in line if x not in ("", "#")] for line in (row, below))
            separated = set("".join(names + values)) & set(_SEPARATORS)
            numbers = sum(_has_number([value]) for value in values)
            # A header that is a little off is still one, so that the error names the real cause.
            fits = abs(len(names) - len(values)) <= (len(values) // 2 if numbers > 3 else 0)
            if not separated and fits and len(values) <= 2 * numbers:
                yield index, row


def _find_header(head: str, reading: Reading) -> tuple[str, int]:
    """The separator and the row that give the most familiar names or, failing that, cells."""
    best = (0, 0, 0, "")
    for separator in _SEPARATORS + " ":
        for index, row in _spaced(head) if separator == " " else _first_rows(head, separator):
            names = [cell.strip() for cell in row[: limits.COLUMNS] if cell.strip()]
            words = [name for name in names if not _has_number([name])]
            if len(names) > 1:
                known = roles.familiarity(words, reading) if 2 * len(words) >= len(names) else 0
                best = max(best, (known + len(words), len(names), -index, separator))
    if not best[3]:
        raise InputError(
            f"its first {_HEADER_WITHIN} rows hold no header, so it is not a format that fulltilt "
            "reads. Separate a table's columns with commas, semicolons, tabs, bars or spaces, "
            "under a row of names."
        )
    return best[3], -best[2]
