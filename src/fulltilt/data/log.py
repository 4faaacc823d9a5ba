"""What a reader returns."""

from typing import Any, NamedTuple


class Log(NamedTuple):
    # The arguments of `Dataset.from_arrays`.
    arrays: dict[str, Any]
    notes: tuple[str, ...] = ()
