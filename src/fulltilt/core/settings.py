"""Settings: dataclass fields that carry their help text and their valid range."""

import dataclasses
import functools
import math
import numbers
import sys
import types
import typing
from collections.abc import Iterable
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

from fulltilt.core.errors import InputError
from fulltilt.core.keywords import require_options

DEFAULT_STEPS = 100_000
# Compiled code counts in int32.
LARGEST_COUNT = 2**31 - 1

Owner = TypeVar("Owner")


@dataclasses.dataclass(frozen=True)
class Setting:
    """A setting's help text and valid range, attached to a dataclass field with `Annotated`.

    Args:
        help: What the setting is. The command shows this beside its flag.
        low: The smallest value allowed.
        high: The largest value allowed.
        aliases: Other names that are accepted for it, as keywords and as flags.
        cost: What takes time in proportion to it, so that the doctor may try a lower value:
            "acting" for each choice of an action, or "updates" for each round of learning.

    Example:
        >>> tau: Annotated[float, Setting("Polyak averaging coefficient.", high=1)] = 0.005
    """

    help: str
    low: float = 0
    high: float = math.inf
    _: dataclasses.KW_ONLY
    aliases: tuple[str, ...] = ()
    cost: Literal["acting", "updates"] | None = None


@dataclasses.dataclass(frozen=True)
class Count(Setting):
    """A whole number that compiled code holds, or that is the size of an array."""

    high: float = LARGEST_COUNT


class Field(NamedTuple):
    name: str
    kind: Any
    optional: bool
    default: Any
    setting: Setting


@functools.cache
def fields(owner: type) -> tuple[Field, ...]:
    """The fields of a dataclass that are annotated with a `Setting`."""
    hints = typing.get_type_hints(owner, include_extras=True)
    found = []
    for field in dataclasses.fields(owner):
        if typing.get_origin(hints[field.name]) is Annotated:
            kind, setting = typing.get_args(hints[field.name])[:2]
            optional = isinstance(kind, types.UnionType)
            kind = typing.get_args(kind)[0] if optional else kind
            found.append(Field(field.name, kind, optional, field.default, setting))
    return tuple(found)


def from_keywords(owner: type[Owner], given: dict[str, Any]) -> Owner:
    require_options(given, [field.name for field in fields(typing.cast(type, owner))])
    return owner(**given)


def validate(settings: Any) -> None:
    """Check each field of a frozen dataclass, and store it as its declared type."""
    for field in fields(settings.__class__):
        value = getattr(settings, field.name)
        if value is not None or not field.optional:
            object.__setattr__(
                settings, field.name, checked(field.name, value, field.kind, field.setting)
            )


def checked(name: str, value: Any, kind: Any, setting: Setting) -> Any:
    """`value` as a `kind`, or an error that says what the setting takes."""
    if typing.get_origin(kind) is tuple:
        if isinstance(value, str) and typing.get_args(kind)[0] is str:
            return (value,)
        if isinstance(value, str) or not isinstance(value, Iterable):
            raise InputError(f"{name} is {value!r}, but takes a list, such as (256, 256).")
        return tuple(checked(name, item, typing.get_args(kind)[0], setting) for item in value)
    if typing.get_origin(kind) is Literal or kind is bool:
        choices = typing.get_args(kind) or (True, False)
        if value not in choices:
            raise InputError(f"{name} is {value!r}. Use one of: {', '.join(map(str, choices))}.")
        return choices[choices.index(value)]
    if kind not in (int, float):
        return str(value) if kind is str else value
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if is_number and isinstance(value, int) and abs(value) > sys.float_info.max:
        # No float holds it, and Python may refuse even to print it.
        value = math.inf if value > 0 else -math.inf
    in_range = is_number and -math.inf < value < math.inf and setting.low <= value <= setting.high
    if in_range and (kind is float or value == int(value)):
        return kind(value)
    too_high = is_number and value > setting.high
    raise InputError(f"{name} is {value!r}. Use {_describe(kind, setting, too_high=too_high)}.")


def _describe(kind: type, setting: Setting, *, too_high: bool) -> str:
    """A bound that only the machine sets is left out, unless it is the one that was passed."""
    noun = "a whole number" if kind is int else "a finite number"
    if setting.high < LARGEST_COUNT or too_high:
        return f"{noun} from {setting.low:,} to {setting.high:,}"
    return f"{noun} of at least {setting.low:,}" if setting.low > -math.inf else noun
