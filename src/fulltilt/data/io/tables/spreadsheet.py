"""A sheet of an Excel workbook, as the CSV text that it would be saved as."""

import csv
import io
import itertools
import warnings
import zipfile
from pathlib import Path
from typing import Any

from fulltilt.core.errors import InputError
from fulltilt.data.column_mapping import listed
from fulltilt.data.io import limits
from fulltilt.data.io.options import ReadOptions

_MOST_ROWS = 1_048_576


def as_csv(path: Path, archive: zipfile.ZipFile, reading: ReadOptions) -> bytes:
    """A formula gives the value that was saved with it, and is never run."""
    import openpyxl

    size = sum(item.file_size for item in archive.infolist())
    most = max(limits.EXPANSION_FLOOR, limits.EXPANSION * path.stat().st_size)
    limits.require(size, most, "bytes once unpacked", "Save the sheet as CSV.")
    rows, cells = list[list[object]](), 0
    # The library warns of styles and extensions that it drops, none of which hold values.
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        try:
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            for row in _rows(_chosen(book.worksheets, reading.sheet)):
                rows.append(list(row))
                cells += len(row) + sum(len(cell) for cell in row if isinstance(cell, str))
                limits.require(len(rows), _MOST_ROWS, "rows", "Save the data as CSV.")
                limits.require(cells, most, "cells and characters", "Save the data as CSV.")
        except InputError:
            raise
        except (LookupError, SyntaxError, TypeError, ValueError) as error:
            raise InputError(f"the workbook is damaged ({error!s:.200}). Save it again.") from error
    # Empty cells at the end of a row are not stored.
    width, text = max(map(len, rows), default=0), io.StringIO()
    limits.require(width * len(rows), most, "cells", "Delete the cells outside the table.")
    csv.writer(text).writerows(row + [None] * (width - len(row)) for row in rows)
    return text.getvalue().encode()


def _rows(sheet: Any) -> Any:
    # Some writers record a wrong size for the sheet, which would cut it short.
    sheet.reset_dimensions()
    return sheet.iter_rows(values_only=True)


def _holds_a_table(sheet: Any) -> bool:
    """A log has an observation, an action and a reward. A sheet of notes has fewer columns."""
    rows = itertools.islice(_rows(sheet), 50)
    return sum(len(row) - row.count(None) >= 3 for row in rows) > 1


def _chosen(sheets: list[Any], name: str | None) -> Any:
    if name is None:
        found = list(filter(_holds_a_table, sheets)) or sheets[:1]
    else:
        found = [x for x in sheets if x.title.casefold() == name.casefold()]
    if len(found) != 1:
        titles = listed([sheet.title for sheet in sheets])
        raise InputError(f"which sheet holds the log: {titles}? Name it with --sheet.")
    return found[0]
