"""Warning that a fast path is not taken, from code that has no run's display at hand."""

import threading

from fulltilt.system import messages

_lock = threading.Lock()
_reported: set[str] = set()


def report(message: str) -> None:
    """Logs `message` as a warning, once per process, even in a quiet run."""
    with _lock:
        if message in _reported:
            return
        _reported.add(message)
    messages.warn(message)
