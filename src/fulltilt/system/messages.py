"""The library's notes and warnings, which go to the logger "fulltilt".

They are also printed on standard error, unless a logging handler already shows them. So they
appear once, whether or not the program has configured logging.
"""

import logging
import sys
from collections.abc import Callable, Iterator

from fulltilt.system import streams

logger = logging.getLogger("fulltilt")


def print_line(text: str) -> None:
    print(text, file=streams.standard_error(), flush=True)


def log(level: int, text: str, show: Callable[[str], None] = print_line) -> None:
    """Logs `text`, and passes it to `show` if it is at least a note and no handler shows it.

    A level that is set on the logger itself holds for both.
    """
    handlers = [x for x in _handlers() if logger.isEnabledFor(level) and level >= x.level]
    if handlers:
        logger.log(level, "%s", text)
    if level >= max(logging.INFO, logger.level) and not any(map(_is_console, handlers)):
        show(text)


def warn(text: str) -> None:
    log(logging.WARNING, text)


def _handlers() -> Iterator[logging.Handler]:
    yield from logger.handlers
    if logger.propagate:
        yield from logging.getLogger().handlers


def _is_console(handler: logging.Handler) -> bool:
    """Any handler may be a console, as Rich's is, unless it writes to a file or to nowhere."""
    if not isinstance(handler, logging.StreamHandler):
        return not isinstance(handler, logging.NullHandler)
    consoles = (sys.stderr, sys.stdout, sys.__stderr__, sys.__stdout__)
    return handler.stream is not None and handler.stream in consoles
