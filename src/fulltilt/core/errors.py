"""Errors that are meant for the user."""

import difflib
from collections.abc import Iterable

# What Python raises when a value from a file has another type, size or shape than it should.
MALFORMED = (
    *(ValueError, LookupError, TypeError, AttributeError),
    *(ArithmeticError, AssertionError, RecursionError, MemoryError),
)


class InputError(ValueError):
    """Bad input. The message names the cause and the remedy."""


class WorkerError(RuntimeError):
    """A worker failed more often than it may be restarted."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C or SIGTERM stopped a run at a point from which it can go on."""


def nearest(name: str, known: Iterable[str], shown: str = "{}") -> str:
    """A sentence that offers the known names closest to a mistyped one, if any is close."""
    spelling = {candidate.lower(): candidate for candidate in known}
    matches = difflib.get_close_matches(name.lower(), spelling, n=2)
    offered = " or ".join(shown.format(spelling[match]) for match in matches)
    return f" Did you mean {offered}?" if matches else ""


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def non_finite_environment(name: str, index: int, step: int, field: str) -> InputError:
    return InputError(
        f"{name} (environment {index}) returned NaN, infinity or a value outside its space as the "
        f"{field} at step {step:,}. Fix the environment, or wrap it to clean its output."
    )


def diverged(what: str, step: int) -> InputError:
    return InputError(
        f"Training diverged: {what} is not finite by step {step:,}. Lower learning_rate, or scale "
        "very large rewards and observations down. The last checkpoint is from before this."
    )
