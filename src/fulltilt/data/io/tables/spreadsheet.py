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
    text = io.StringIO()
    # The library warns of styles and extensions that it drops, none of which hold values.
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        try:
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            rows = _rows(_chosen(book.worksheets, reading.sheet))
            writer = csv.writer(text)
            for count, row in enumerate(rows, 1):
                limits.require(count, _MOST_ROWS, "rows", "Save the data as CSV.")
                limits.require(text.tell(), most, "bytes of cells", "Save the data as CSV.")
                if count == 1 or any(cell is not None for cell in row):
                    writer.writerow(row)
                else:
                    text.write("\r\n")
        except InputError:
            raise
        except (LookupError, SyntaxError, TypeError, ValueError) as error:
            raise InputError(f"the workbook is damaged ({error!s:.200}). Save it again.") from error
    # Empty cells at the end of a row are not stored.
    lines = list(csv.reader(io.StringIO(text.getvalue(), newline="")))
    width, padded = max(map(len, lines), default=0), io.StringIO()
    limits.require(width * len(lines), most, "cells", "Delete the cells outside the table.")
    csv.writer(padded).writerows(line + [""] * (width - len(line)) for line in lines)
    return padded.getvalue().encode()


def _rows(sheet: Any) -> Any:
    # Some writers record a wrong size for the sheet, which would cut it short.
    sheet.reset_dimensions()
    return sheet.iter_rows(values_only=True)


def _chosen(sheets: list[Any], name: str | None) -> Any:
    if name is None:
        found = [x for x in sheets if any(map(any, itertools.islice(_rows(x), 50)))] or sheets[:1]
    else:
        found = [x for x in sheets if x.title.casefold() == name.casefold()]
    if len(found) != 1:
        titles = listed([sheet.title for sheet in sheets])
        raise InputError(f"which sheet holds the log: {titles}? Name it with --sheet.")
    return found[0]
