"""Ctrl-C, SIGTERM and SIGHUP, put off until the run is at a point that can be saved."""

import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Self

# Windows has no SIGHUP.
_HANGUP = getattr(signal, "SIGHUP", None)


class Interrupts:
    """Signal handlers that let a run save before it stops.

    The first signal sets `received`. A second Ctrl-C or SIGTERM raises KeyboardInterrupt.
    A hangup never counts as one of those two, since a closing terminal often sends it twice.
    """

    def __init__(self) -> None:
        self.received = False
        self._requests = 0
        self._previous: dict[
            signal.Signals, Callable[[int, FrameType | None], object] | int | None
        ] = {}

    @property
    def insisted(self) -> bool:
        """Whether the user has asked to stop without waiting for a save."""
        return self._requests > 1

    def __enter__(self) -> Self:
        # Python lets only the main thread handle signals.
        if threading.current_thread() is threading.main_thread():
            numbers = [signal.SIGINT, signal.SIGTERM]
            # Under nohup, or a handler of the user's, a hangup does not end the process.
            if _HANGUP and signal.getsignal(_HANGUP) == signal.SIG_DFL:
                numbers.append(_HANGUP)
            for number in numbers:
                self._previous[number] = signal.signal(number, self._handle) or signal.SIG_DFL
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self.received = True
        if number != _HANGUP:
            self._requests += 1
            if self.insisted:
                raise KeyboardInterrupt
