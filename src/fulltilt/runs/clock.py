"""Where the wall time goes."""

import contextlib
import time
from collections.abc import Iterator, Mapping

PHASES = (
    "compile",
    "environment",
    "inference",
    "replay",
    "transfer",
    "learner",
    "evaluation",
    "checkpoint",
)


class Clock:
    """The main thread's time, by phase. What no phase claims is overhead.

    When learning overlaps acting, `learner` is only the time spent waiting for it.
    """

    def __init__(self) -> None:
        self.seconds = dict.fromkeys(PHASES, 0.0)
        self._started = time.perf_counter()
        self._earlier = 0.0

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[name] += time.perf_counter() - start

    def add_earlier(self, phases: Mapping[str, float]) -> None:
        """Count the time that a resumed run took before."""
        self._earlier += sum(phases.values())
        for name in PHASES:
            self.seconds[name] += phases[name]

    def since_start(self) -> float:
        return time.perf_counter() - self._started

    def wall(self) -> float:
        return self._earlier + self.since_start()

    def training(self) -> float:
        """The time that rates are taken over."""
        return self.wall() - self.seconds["compile"] - self.seconds["evaluation"]

    def phases(self) -> dict[str, float]:
        return {**self.seconds, "overhead": self.wall() - sum(self.seconds.values())}
