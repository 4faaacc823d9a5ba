"""The names by which a setting is accepted: its own, its aliases, and their American spellings."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from fulltilt.core.errors import KeywordError

# From each accepted name to the name that the code and config.json use.
Spellings = Mapping[str, str]

_BRITISH_TO_AMERICAN = (
    # normalise, prioritised, optimiser, but not noise
    (r"(?<=[^aeiouw_])is(?=(e|ed|er|ing|ation)s?(_|$))", "iz"),
    # behaviour, neighbours, colour
    (r"(?<=[a-z]{3})our(?=s?(_|$))", "or"),
    # duelling, labelled
    (r"(?<=[a-z]{2})ell(?=(ing|ed)(_|$))", "el"),
    (r"centre(?=s?(_|$))", "center"),
    (r"grey", "gray"),
)


def american(name: str) -> str:
    """The American spelling of a name whose words are joined by underscores."""
    for british, replacement in _BRITISH_TO_AMERICAN:
        name = re.sub(british, replacement, name)
    return name


def spellings(aliases: Mapping[str, Iterable[str]]) -> dict[str, str]:
    """Every accepted spelling of some names, given the aliases of each.

    A name always means itself, even if it is also the alias of another.
    """
    found = {name: name for name in aliases}
    for name, others in aliases.items():
        for other in others:
            found.setdefault(other, name)
    for spelling, name in list(found.items()):
        found.setdefault(american(spelling), name)
    return found


def respelled(given: Mapping[str, Any], accepted: Spellings) -> dict[str, Any]:
    """Keywords under their own names. Unknown keywords are left as they are."""
    written_as: dict[str, str] = {}
    for written in given:
        name = accepted.get(written, written)
        if name in written_as:
            raise KeywordError(given_twice(written_as[name], written))
        written_as[name] = written
    return {name: given[written] for name, written in written_as.items()}


def given_twice(first: str, second: str) -> str:
    return f"{first} and {second} are two names for one setting. Give only one of them."


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def as_flags(keywords: Mapping[str, Any]) -> list[str]:
    """The words of a command line that give these keywords."""
    words = []
    for name, value in keywords.items():
        if isinstance(value, bool):
            words.append(flag_of(name if value else f"no_{name}"))
        else:
            words += [flag_of(name), *map(str, value if isinstance(value, tuple) else [value])]
    return words
