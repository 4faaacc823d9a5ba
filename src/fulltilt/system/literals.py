"""The values of a user's keywords, as they are typed in a command and as files record them."""

import ast
import contextlib
from collections.abc import Iterable

import numpy as np

from fulltilt.core.errors import MALFORMED, InputError
from fulltilt.system.json_values import Json

# JSON and TOML lack some of Python's values, such as tuples. One of those is recorded as
# {"python": its literal}. One that has no literal is recorded as {"object": its type's name}.
LITERAL, OBJECT = "python", "object"

_WORDS = {"true": True, "false": False, "none": None, "null": None}


def parsed(text: str) -> object:
    """A number, true, false, none or any Python literal. Anything else is the text itself."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if text in ("inf", "-inf"):
        return float(text)
    with contextlib.suppress(SyntaxError, *MALFORMED):
        # Python would read 0x4, the size of a grid, as hexadecimal, and drop all after a #.
        if not text.lower().startswith("0x") and ("#" not in text or text[0] in "'\"[({"):
            return ast.literal_eval(text)
    return text


def keywords(words: Iterable[str]) -> dict[str, object]:
    """Keywords from words such as capacity=50. A later one wins, as with flags."""
    found = {}
    for word in words:
        name, equals, value = word.partition("=")
        name = name.strip().replace("-", "_")
        if not equals or not name.isidentifier():
            raise InputError(
                f"Cannot read {word!r} as a keyword. Write NAME=VALUE, as in capacity=50, and give "
                "the source before --env-kwargs."
            )
        found[name] = parsed(value)
    return found


def typed(value: object) -> str:
    """The text that `parsed` reads as this value."""
    return value if isinstance(value, str) and parsed(value) == value else repr(value)


def has_literal(value: object) -> bool:
    if isinstance(value, dict):
        return type(value) is dict and all(map(has_literal, [*value, *value.values()]))
    if type(value) in (list, tuple):
        assert isinstance(value, list | tuple)
        return all(map(has_literal, value))
    is_finite = type(value) is float and bool(np.isfinite(value))
    return is_finite or type(value) in (bool, int, str, type(None))


def encoded(value: object) -> Json:
    """A value as both JSON and TOML can hold it, so that `decoded` gives it back exactly."""
    if isinstance(value, np.integer | np.floating | np.bool_ | np.str_):
        value = value.item()
    if isinstance(value, float) and np.isinf(value):
        return {LITERAL: repr(value)}
    if not has_literal(value):
        return {OBJECT: getattr(value, "__name__", type(value).__name__)}
    plain: Json = value  # type: ignore[assignment]
    return plain if _is_plain(value) and not _is_encoded(value) else {LITERAL: repr(value)}


def decoded(value: object) -> object:
    """The inverse of `encoded`, for a value that `is_object` does not hold for."""
    if isinstance(value, dict) and value.keys() == {LITERAL}:
        return parsed(str(value[LITERAL]))
    return value


def is_object(value: object) -> bool:
    """Whether a recorded value stands for a Python object, of which only the name was kept."""
    return isinstance(value, dict) and value.keys() == {OBJECT}


def _is_encoded(value: object) -> bool:
    return isinstance(value, dict) and value.keys() in ({LITERAL}, {OBJECT})


def _is_plain(value: object) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_plain(item) for key, item in value.items())
    if isinstance(value, list):
        return all(map(_is_plain, value))
    return isinstance(value, bool | int | float | str)
