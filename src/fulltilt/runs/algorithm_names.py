"""From an algorithm's name, as a command or an experiment gives it, to its class."""

from typing import TYPE_CHECKING

from fulltilt import algos
from fulltilt.core.errors import InputError
from fulltilt.system import references

if TYPE_CHECKING:
    from fulltilt.core.algorithm import Algorithm

AUTO = "auto"


def algorithm_named(name: str) -> "type[Algorithm]":
    """The class for a built-in algorithm's name, or for `file.py:Class` or `module:Class`."""
    if name.endswith(".toml"):
        raise InputError(f"{name} is an experiment, not an algorithm. Give it with --config.")
    if name.lower() == AUTO:
        from fulltilt.runs.auto.name import Auto

        return Auto
    place, own = references.split(name)
    if not place:
        return algos.named(name)
    from fulltilt.core.algorithm import Algorithm

    found = getattr(references.module_at(place), own, None)
    if not (isinstance(found, type) and issubclass(found, Algorithm)):
        raise InputError(
            f"{place} has no algorithm {own!r}. Name a class that derives from "
            "fulltilt.extend.Algorithm."
        )
    return found
