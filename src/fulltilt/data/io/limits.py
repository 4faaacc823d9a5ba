"""Limits on what a file may hold. Each is checked before the work that it guards."""

from fulltilt.core.errors import InputError

ROWS = 2**31 - 1
COLUMNS = 10_000
CATEGORIES = 1_000
ROW_BYTES = 8_000_000
# A line of JSON may hold a whole batch of steps.
JSON_LINE_BYTES = 256_000_000
NESTING = 16
# Compressed text may grow to this many times its size, once it is past the floor.
EXPANSION, EXPANSION_FLOOR = 200, 64_000_000
# The same for an array. This is twice what gzip can reach.
ARRAY_EXPANSION = 2_000


def require(amount: int, limit: int, what: str, remedy: str) -> None:
    """Raises an InputError if there are more than `limit` of `what`."""
    if amount > limit:
        raise InputError(f"it has more than {limit:,} {what}, which is the limit. {remedy}")


def require_shallow(depth: int) -> None:
    require(depth, NESTING, "levels of nesting", "Store flat lists of numbers.")
