"""Turns JSON objects into Arrow columns."""

import json
from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa

from fulltilt.data.io import limits
from fulltilt.system.json_values import Json


def leaves(record: dict[str, Json], prefix: str = "") -> Iterator[tuple[str, Json]]:
    """An object's values, with nested ones named like `parent.key`."""
    for name, value in record.items():
        if isinstance(value, dict):
            yield from leaves(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def columns(objects: Iterable[dict[str, Json]], names: Sequence[str]) -> dict[str, pa.Array]:
    """These columns of the objects, or every column if none is named."""
    rows = [dict(leaves(record)) for record in objects]
    names = names or list(dict.fromkeys(name for row in rows for name in row))
    limits.require(len(names), limits.COLUMNS, "columns", "Put vectors in lists.")
    return {name: column([row.get(name) for row in rows]) for name in names}


def column(values: list[Json]) -> pa.Array:
    """Values as an Arrow array. Mixed types become text, which is later parsed cell by cell."""
    try:
        return pa.array(values)
    except (pa.ArrowException, OverflowError, UnicodeError):
        return pa.array(
            [None if x is None else json.dumps(x).strip('"') for x in values], pa.string()
        )
