"""Refusing a keyword that an algorithm or a function does not take, with advice."""

import functools
import inspect
from collections.abc import Callable, Collection, Iterable
from typing import Any, ParamSpec, TypeVar

from fulltilt.core.errors import KeywordError
from fulltilt.core.vocabulary import hint

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# Other libraries take these, or their own names for them, beside an algorithm's settings.
_OF_TRAIN = ("steps", "seed", "env", "out", "device", "quiet", "callback", "eval_every")


def require_settings(algorithm: type, positional: tuple[Any, ...], given: Iterable[str]) -> None:
    """Check the arguments with which an algorithm is being made."""
    label, parameters = algorithm.__name__, _parameters(algorithm)
    if positional and all(x.kind is x.KEYWORD_ONLY for x in parameters):
        raise KeywordError(
            f"{label} takes only settings, each by its name. The environment goes to train, as in "
            f'ft.train(ft.{label}(), "Pendulum-v1"), and the network follows from its observations.'
        )
    if any(x.kind is x.VAR_KEYWORD for x in parameters):
        return
    known = [x.name for x in parameters]
    for name in given:
        if name not in known:
            advice = _advice(name, known, _OF_TRAIN, "It goes to ft.train")
            listing = f" Its settings are {', '.join(known)}."
            raise KeywordError(f"{label} has no setting {name!r}.{advice or listing}")


def require_options(given: Iterable[str], known: Collection[str], algo: object = None) -> None:
    """Check the keywords of a function, which may have been meant for its `algo`."""
    for name in given:
        if name not in known:
            settings = getattr(algo, "__dataclass_fields__", ())
            place = f"It goes in the brackets of {getattr(algo, '__name__', type(algo).__name__)}()"
            advice = _advice(name, known, settings, place)
            listing = f" The choices are {', '.join(known)}."
            raise KeywordError(f"There is no option {name!r}.{advice or listing}")


def with_advice(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Make a function answer an unknown keyword as `require_options` does."""
    known = list(inspect.signature(function).parameters)

    @functools.wraps(function)
    def checked(*positional: Arguments.args, **given: Arguments.kwargs) -> Result:
        require_options(given, known, positional[0] if positional else given.get("algo"))
        return function(*positional, **given)

    return checked


def _advice(name: str, here: Collection[str], elsewhere: Collection[str], place: str) -> str:
    """What to use here, or else what to use elsewhere, and where that is."""
    if name in elsewhere:
        return f" {place}."
    advice = hint(name, [*here, *elsewhere])
    return advice if advice == hint(name, here) else f"{advice} {place}."


@functools.cache
def _parameters(algorithm: Any) -> list[inspect.Parameter]:
    return list(inspect.signature(algorithm.__init__).parameters.values())[1:]
