"""Standard output and error whose failure never ends the work that prints to them."""

import contextlib
import errno
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, TextIO


class Forgiving:
    """A text stream that drops what it cannot write, and remembers why in `error`.

    A pipe's reader may exit, a terminal may close, and a log's disk may fill.
    """

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream
        self.error: OSError | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._attempt(lambda stream: stream.write(text))
        return len(text)

    def flush(self) -> None:
        self._attempt(lambda stream: stream.flush())

    def isatty(self) -> bool:
        return self._stream is not None and self._stream.isatty()

    def discard(self) -> None:
        """Sends the stream to the null device, so that Python's flush at exit cannot fail."""
        if self._stream is None:
            return
        with contextlib.suppress(OSError, ValueError), open(os.devnull, "wb") as null:  # noqa: PTH123
            os.dup2(null.fileno(), self._stream.fileno())

    def _attempt(self, action: Callable[[TextIO], object]) -> None:
        # Python has None for a stream that was closed before it started.
        if self._stream is None:
            return
        try:
            action(self._stream)
        except OSError as error:
            self.error = error
            if error.errno in (errno.EPIPE, errno.EIO):
                self.discard()


def standard_error() -> Forgiving:
    return sys.stderr if isinstance(sys.stderr, Forgiving) else Forgiving(sys.stderr)


def lost_its_reader(stream: object) -> bool:
    """Whether `stream` is a `Forgiving` one that has found its pipe closed."""
    return isinstance(getattr(stream, "error", None), BrokenPipeError)


@contextlib.contextmanager
def forgiving() -> Iterator[Forgiving]:
    """Makes both standard streams `Forgiving`, in a process that is fulltilt's own.

    Yields standard output, whose `error` says afterwards whether a result was lost.
    """
    before, streams = (sys.stdout, sys.stderr), (Forgiving(sys.stdout), Forgiving(sys.stderr))
    sys.stdout, sys.stderr = streams
    try:
        yield streams[0]
    finally:
        for stream in streams:
            stream.flush()
            if stream.error:
                stream.discard()
        sys.stdout, sys.stderr = before
