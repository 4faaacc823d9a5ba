"""Switching remedies on and off while the script runs, and timing each combination.

A machine's speed wanders by as much as most remedies gain. Short turns within one process all see
the same machine, which separate runs do not.
"""

from __future__ import annotations

import itertools
import random
import sys
import time
import weakref
from collections.abc import Callable
from typing import Any

_TURN_SECONDS = 0.15


class Turns:
    """Times the intervals between events, which are steps of an environment or of an optimiser.

    A rollout's intervals differ from an update's, so each is filed under the events at its ends.
    """

    def __init__(self, remedies: dict[str, Any], record: Callable[..., None]) -> None:
        self._remedies, self._record = remedies, record
        self._optimisers: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        self._switches: dict[str, Callable[[bool], None]] = {}
        # The script's own random numbers must not be drawn from.
        self._random, self._queue = random.Random(0), list[tuple[str, ...]]()
        self._on: tuple[str, ...] = ()
        self._intervals: dict[str, list[float]] = {}
        self._event, self._event_time, self._turn_ends = "", 0.0, 0.0

    def after_event(self, optimiser: Any = None) -> None:
        now, event = time.monotonic(), "step"
        if optimiser is not None:
            event = self._optimisers.setdefault(optimiser, f"optimiser {len(self._optimisers)}")
        # By its first update, the script has made its own choice of all that is switched.
        if not self._optimisers:
            return
        if self._event:
            totals = self._intervals.setdefault(f"{self._event} to {event}", [0, 0.0])
            totals[0] += 1
            totals[1] += now - self._event_time
        if now >= self._turn_ends:
            self._next_turn()
            now = time.monotonic()
            self._turn_ends = now + _TURN_SECONDS
        self._event, self._event_time = event, now

    def _next_turn(self) -> None:
        self._record("turn", self._on, self._intervals)
        self._intervals = {}
        self._switches = self._switches or self._make_switches()
        if not self._queue:
            names = sorted(self._switches)
            sizes = range(len(names) + 1)
            self._queue = [x for size in sizes for x in itertools.combinations(names, size)]
            self._random.shuffle(self._queue)
        before, self._on = self._on, self._queue.pop()
        for name in set(before) ^ set(self._on):
            self._switches[name](name in self._on)

    def _make_switches(self) -> dict[str, Callable[[bool], None]]:
        torch, remedies = sys.modules["torch"], self._remedies
        threads = torch.get_num_threads()
        validate = torch.distributions.Distribution.set_default_validate_args
        switches: dict[str, Callable[[bool], None]] = {
            "threads": lambda on: torch.set_num_threads(remedies["threads"] if on else threads),
            "no_validation": lambda on: validate(not on),
            "fused_adam": self._fuse_adam,
        }
        return {name: switches[name] for name in remedies}

    def _fuse_adam(self, on: bool) -> None:
        optim = sys.modules["torch"].optim
        for optimiser in self._optimisers:
            if isinstance(optimiser, (optim.Adam, optim.AdamW)):
                for group in optimiser.param_groups:
                    group["fused"] = on or None
                    # The fused kernel reads the count of steps where the weights are.
                    for weights in filter(optimiser.state.__contains__, group["params"]):
                        state = optimiser.state[weights]
                        is_there = on or group.get("capturable")
                        state["step"] = state["step"].to(weights.device if is_there else "cpu")
