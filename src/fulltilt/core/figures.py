"""Printing returns and other quantities whose scale is the user's."""

import math

# Outside this range, a power of ten is easier to read than a row of zeros.
_SMALLEST_PLAIN, _LARGEST_PLAIN = 1e-6, 1e15


def figure(value: float, *, digits: int = 4, signed: bool = False) -> str:
    """`value` with `digits` significant digits, or more if its whole part and a decimal need them.

    For example 0.04, 9.5, 23.46, -1,234.6 and 2.5e-09. `signed` puts a plus before a gain.
    """
    # Adding zero turns -0.0 into 0.0.
    value, sign = float(value) + 0.0, "+" if signed else ""
    if value == 0:
        return f"{value:{sign}.1f}"
    if not _SMALLEST_PLAIN <= abs(value) < _LARGEST_PLAIN:
        return f"{value:{sign}.{digits}g}"
    decimals = max(1, digits - 1 - math.floor(math.log10(abs(value))))
    whole, fraction = f"{value:{sign},.{decimals}f}".split(".")
    return f"{whole}.{fraction.rstrip('0') or '0'}"
