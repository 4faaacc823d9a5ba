"""Telling the user that a fast path is not taken, from code that has no run's display at hand."""

import contextlib
import sys
import threading

_lock = threading.Lock()
_reported: set[str] = set()


def report(message: str) -> None:
    """Print `message` on standard error, once per process, even in a quiet run."""
    with _lock:
        if message in _reported:
            return
        _reported.add(message)
    # A closed pipe must not turn a slower run into a failed one.
    with contextlib.suppress(OSError):
        print(message, file=sys.stderr, flush=True)
